include: _choices.yaml
task: shape_paragraphs
doc_to_text: "{{title}}\n\n{{passage}}\n\nRead the text above with care, and then reply.\n\n{{question}}\n\nAnswer:"
