include: _choices.yaml
task: shape_fixed_prompt
doc_to_text: "Which is the real name?"
