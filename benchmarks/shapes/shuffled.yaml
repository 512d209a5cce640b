include: _choices.yaml
task: shape_shuffled
doc_to_text: !function shape_data.shuffled
