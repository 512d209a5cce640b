group: deconiep_arc_challenge
task:
  - deconiep_arc_challenge_exact
  - deconiep_arc_challenge_semantic
  - deconiep_arc_challenge_domain
