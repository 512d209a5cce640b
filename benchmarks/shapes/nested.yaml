include: _choices.yaml
task: shape_nested
doc_to_text: "{{nested.stem}}\nAnswer:"
