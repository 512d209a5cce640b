group: shape_group_by_task
task: [shape_small, shape_nested]
aggregate_metric_list:
  - {metric: acc, weight_by_size: false}
