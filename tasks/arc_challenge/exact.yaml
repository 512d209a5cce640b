task: deconiep_arc_challenge_exact
class: !function deconiep_lm_eval.SplitTask
benchmark: arc_challenge
