"""Flags, what each command prints, and exit codes."""
