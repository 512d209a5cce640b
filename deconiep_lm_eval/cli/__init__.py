"""Arguments, tables and exit codes."""
