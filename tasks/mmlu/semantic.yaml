task: deconiep_mmlu_semantic
class: !function deconiep_lm_eval.SplitTask
benchmark: mmlu
