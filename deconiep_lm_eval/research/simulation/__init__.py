"""Leaks whose truth is known: `simulate` and the demo."""
