"""An audit's result, its wording and its pages."""
