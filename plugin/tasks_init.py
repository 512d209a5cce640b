"""The YAML tasks of deconiep-lm-eval. The wheel installs this file as `deconiep_tasks/__init__.py`."""
