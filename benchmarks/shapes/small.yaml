include: _choices.yaml
task: shape_small
process_docs: !function shape_data.fewer
num_fewshot: 0
