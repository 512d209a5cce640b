include: _written.yaml
task: shape_perplexity
output_type: loglikelihood_rolling
doc_to_text: ""
doc_to_target: passage
generation_kwargs: null
metric_list:
  - {metric: word_perplexity}
