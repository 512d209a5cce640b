include: _choices.yaml
task: shape_listed_choices
doc_to_text: "Options:\n{{choices | join('\n')}}\n\n{{question}}\nAnswer:"
