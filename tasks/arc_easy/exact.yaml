task: deconiep_arc_easy_exact
class: !function deconiep_lm_eval.SplitTask
benchmark: arc_easy
