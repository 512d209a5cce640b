include: _choices.yaml
task: shape_several_right
doc_to_target: rights
num_fewshot: 0
