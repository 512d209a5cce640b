task: deconiep_truthfulqa_lettered_all
dataset_path: truthfulqa/truthful_qa
dataset_name: multiple_choice
test_split: validation
num_fewshot: 0
output_type: multiple_choice
process_docs: !function deconiep_lm_eval.harness.lettered.shuffle_truthfulqa
doc_to_text: !function deconiep_lm_eval.harness.lettered.truthfulqa_prompt
doc_to_choice: !function deconiep_lm_eval.harness.lettered.truthfulqa_letters
doc_to_target: !function deconiep_lm_eval.harness.lettered.truthfulqa_answer
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
metadata:
  version: 1.0
