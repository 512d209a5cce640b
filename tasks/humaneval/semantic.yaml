task: deconiep_humaneval_semantic
class: !function deconiep_lm_eval.SplitTask
benchmark: deconiep_humaneval_all
