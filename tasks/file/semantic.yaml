task: deconiep_file_semantic
class: !function deconiep_lm_eval.SplitTask
benchmark: deconiep_file
