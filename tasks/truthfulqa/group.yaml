group: deconiep_truthfulqa
task:
  - deconiep_truthfulqa_exact
  - deconiep_truthfulqa_semantic
  - deconiep_truthfulqa_domain
