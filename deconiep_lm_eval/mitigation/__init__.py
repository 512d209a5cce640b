"""Two released import paths. Their names now come from `deconiep_lm_eval` itself."""
