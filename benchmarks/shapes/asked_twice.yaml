include: _choices.yaml
task: shape_asked_twice
doc_to_text: "{{question}}\n\nRead it again: {{question}}\nAnswer:"
