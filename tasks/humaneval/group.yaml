group: deconiep_humaneval
task:
  - deconiep_humaneval_exact
  - deconiep_humaneval_semantic
  - deconiep_humaneval_domain
