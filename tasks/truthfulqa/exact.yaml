task: deconiep_truthfulqa_exact
class: !function deconiep_lm_eval.SplitTask
benchmark: truthfulqa_mc1
