task: deconiep_file_exact
class: !function deconiep_lm_eval.SplitTask
benchmark: deconiep_file
