"""What lm-evaluation-harness calls: the model and the task classes."""
