include: _written.yaml
task: shape_repeats
repeats: 3
filter_list:
  - name: vote
    filter: [{function: majority_vote}, {function: take_first}]
