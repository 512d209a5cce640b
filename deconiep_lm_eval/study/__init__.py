"""Experiments with a known truth: simulated leaks, paraphrases and the demo."""
