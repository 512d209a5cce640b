include: _choices.yaml
task: shape_empty_prompt
doc_to_text: ""
target_delimiter: ""
num_fewshot: 0
