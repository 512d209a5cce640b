task: arc_written
dataset_path: allenai/ai2_arc
dataset_name: ARC-Easy
test_split: test
process_docs: !function subsets.short_answers
output_type: generate_until
description: "Question: Which star does the Earth orbit?\nAnswer: the Sun\n\nQuestion: Frozen water is called\nAnswer: ice\n\n"
doc_to_text: "Question: {{question}}\nAnswer:"
doc_to_target: "{{choices.text[choices.label.index(answerKey)]}}"
generation_kwargs: {until: ["\n"], do_sample: false, max_gen_toks: 6}
metric_list:
  - metric: exact_match
    aggregation: mean
    higher_is_better: true
    ignore_case: true
    ignore_punctuation: true
    regexes_to_ignore: ['^\s*((?i:the|an?)\s+)?', '\s+$']
