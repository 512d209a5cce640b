include: _choices.yaml
task: shape_no_cue
doc_to_text: "{{passage}}\n\n{{question}}"
