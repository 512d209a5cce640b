include: _choices.yaml
task: shape_made_by_function
doc_to_text: !function made_up.spelt_out
