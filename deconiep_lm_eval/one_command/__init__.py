"""`lm_eval --model deconiep`: the harness's run, with an audit of the same tasks."""
