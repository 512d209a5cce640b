task: deconiep_mmlu_domain
class: !function deconiep_lm_eval.SplitTask
benchmark: mmlu
