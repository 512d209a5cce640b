"""The `test` step: numbers in, numbers out. Nothing here imports torch or the harness."""
