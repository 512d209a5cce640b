include: _choices.yaml
task: shape_corpus_metric
metric_list:
  - {metric: mcc}
