include: _written.yaml
task: shape_instruction
doc_to_text: passage
doc_to_target: 0
num_fewshot: 0
process_results: !function shape_data.follows_instruction
metric_list:
  - {metric: followed, aggregation: mean, higher_is_better: true}
  - {metric: each, aggregation: !function shape_data.mean_of_lists, higher_is_better: true}
