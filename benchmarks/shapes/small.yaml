include: _choices.yaml
task: shape_small
process_docs: !function made_up.fewer
num_fewshot: 0
