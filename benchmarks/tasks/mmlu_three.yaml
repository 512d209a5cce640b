group: mmlu_three
task: [mmlu_global_facts, mmlu_management, mmlu_world_religions]
aggregate_metric_list:
  - {metric: acc, weight_by_size: true}
