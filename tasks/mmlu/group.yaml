group: deconiep_mmlu
task:
  - deconiep_mmlu_exact
  - deconiep_mmlu_semantic
  - deconiep_mmlu_domain
