task: deconiep_arc_challenge_domain
class: !function deconiep_lm_eval.SplitTask
benchmark: arc_challenge
