# The six tasks of the original Open LLM Leaderboard, with its shots and metrics.
tasks:
  - {task: arc_challenge, num_fewshot: 25, metric: acc_norm}
  - {task: hellaswag, num_fewshot: 10, metric: acc_norm}
  - {task: mmlu, num_fewshot: 5, metric: acc}
  - {task: truthfulqa_mc2, num_fewshot: 0, metric: acc}
  - {task: winogrande, num_fewshot: 5, metric: acc}
  - {task: gsm8k, num_fewshot: 5, metric: "exact_match,strict-match"}
