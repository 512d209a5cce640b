task: deconiep_truthfulqa_semantic
class: !function deconiep_lm_eval.SplitTask
benchmark: truthfulqa_mc1
