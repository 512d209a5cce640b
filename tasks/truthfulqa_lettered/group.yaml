group: deconiep_truthfulqa_lettered
task:
  - deconiep_truthfulqa_lettered_exact
  - deconiep_truthfulqa_lettered_semantic
  - deconiep_truthfulqa_lettered_domain
