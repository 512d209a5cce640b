"""The objective and the loop that fit a generator."""
