include: _written.yaml
task: shape_several_answers
doc_to_target: accepted
