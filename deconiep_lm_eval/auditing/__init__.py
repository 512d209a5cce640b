"""An audit: its plan, from suites and lineage, and its four steps in order."""
