task: deconiep_truthfulqa_domain
class: !function deconiep_lm_eval.SplitTask
benchmark: truthfulqa_mc1
