task: deconiep_file_domain
class: !function deconiep_lm_eval.SplitTask
benchmark: deconiep_file
