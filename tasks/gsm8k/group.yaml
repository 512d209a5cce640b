group: deconiep_gsm8k
task:
  - deconiep_gsm8k_exact
  - deconiep_gsm8k_semantic
  - deconiep_gsm8k_domain
