"""The gate and δ together: scoring and writing with a generator."""
