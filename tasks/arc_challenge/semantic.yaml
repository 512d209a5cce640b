task: deconiep_arc_challenge_semantic
class: !function deconiep_lm_eval.SplitTask
benchmark: arc_challenge
