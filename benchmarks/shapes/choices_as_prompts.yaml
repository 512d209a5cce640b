include: _choices.yaml
task: shape_choices_as_prompts
doc_to_text: !function shape_data.first_is_right
doc_to_target: question
