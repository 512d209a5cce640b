task: deconiep_arc_easy_domain
class: !function deconiep_lm_eval.SplitTask
benchmark: arc_easy
