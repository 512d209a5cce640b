task: deconiep_gsm8k_domain
class: !function deconiep_lm_eval.SplitTask
benchmark: gsm8k
