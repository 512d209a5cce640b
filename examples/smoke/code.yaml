task: smoke_code
custom_dataset: !function made_up.code
test_split: test
unsafe_code: true
output_type: generate_until
doc_to_text: prompt
doc_to_target: test
generation_kwargs: {until: ["\n"], do_sample: false, max_gen_toks: 4}
filter_list:
  - name: programs
    filter:
      - {function: custom, filter_fn: !function deconiep_lm_eval.harness.code_execution.whole_programs }
metric_list:
  - metric: !function deconiep_lm_eval.harness.code_execution.pass_at_k
    k: [1]
    aggregation: mean
    higher_is_better: true
