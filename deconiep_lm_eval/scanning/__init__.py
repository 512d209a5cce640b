"""Finding a benchmark's items in training data."""
