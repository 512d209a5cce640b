include: _choices.yaml
task: shape_text_target
doc_to_target: right_text
