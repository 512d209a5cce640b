include: _written.yaml
task: shape_numbers
doc_to_text: "Add {{first}} and {{second}}.\nSum:"
doc_to_target: "{{first + second}} in all"
