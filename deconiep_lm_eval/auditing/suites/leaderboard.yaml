# The harness's `leaderboard` group. Its parts share no metric, so each is judged on its own. They set their own shots.
# Add --apply_chat_template for a chat model.
tasks:
  - {task: leaderboard_bbh, metric: acc_norm}
  - {task: leaderboard_gpqa, metric: acc_norm}
  - {task: leaderboard_ifeval, metric: prompt_level_strict_acc}
  - {task: leaderboard_math_hard, metric: exact_match}
  - {task: leaderboard_mmlu_pro, metric: acc}
  - {task: leaderboard_musr, metric: acc_norm}
