include: _choices.yaml
task: shape_no_spaces
doc_to_text: "问题:{{chinese}}\n答案:"
