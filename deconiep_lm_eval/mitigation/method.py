from deconiep_lm_eval.methods.base.method import Method

__all__ = ["Method"]
