include: _choices.yaml
task: shape_mutual_information
metric_list:
  - {metric: acc_mutual_info, aggregation: mean, higher_is_better: true}
