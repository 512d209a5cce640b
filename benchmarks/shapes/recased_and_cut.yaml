include: _choices.yaml
task: shape_recased_and_cut
doc_to_text: !function shape_data.shouted
