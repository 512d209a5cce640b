"""Running a model on requests that share prefixes."""
