group: deconiep_file_splits
task:
  - deconiep_file_exact
  - deconiep_file_semantic
  - deconiep_file_domain
