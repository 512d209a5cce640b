task: deconiep_mmlu_exact
class: !function deconiep_lm_eval.SplitTask
benchmark: mmlu
