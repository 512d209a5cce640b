"""Finding tasks, the classes behind our task files, and every patch to the harness."""
