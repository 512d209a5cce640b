from deconiep_lm_eval.methods.base.prompt_noise import BoundedNoise, FirstChannelNoise

__all__ = ["BoundedNoise", "FirstChannelNoise"]
