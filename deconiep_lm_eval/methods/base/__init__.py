"""The interface that every method fits, and the parts that several share."""
