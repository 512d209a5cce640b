include: _choices.yaml
task: shape_made_by_function
doc_to_text: !function shape_data.spelt_out
