group: deconiep_arc_easy
task:
  - deconiep_arc_easy_exact
  - deconiep_arc_easy_semantic
  - deconiep_arc_easy_domain
