# The stock task cannot load offline, so it cannot be included. A test keeps this one in step with it.
task: deconiep_humaneval_all
dataset_path: openai/openai_humaneval
test_split: test
unsafe_code: true
num_fewshot: 0
output_type: generate_until
doc_to_text: "{{prompt}}"
doc_to_target: "{{test}}\ncheck({{entry_point}})"
generation_kwargs:
  until: ["\nclass", "\ndef", "\n#", "\nif", "\nprint"]
  do_sample: false
  # The stock task's 1,024 leaves no room for the prompt in a context of 1,024.
  max_gen_toks: 512
filter_list:
  - name: create_test
    filter:
      - function: custom
        filter_fn: !function deconiep_lm_eval.harness.code_execution.whole_programs
metric_list:
  - metric: !function deconiep_lm_eval.harness.code_execution.pass_at_k
    k: [1]
    aggregation: mean
    higher_is_better: true
metadata:
  version: 1.0
