include: _written.yaml
task: shape_own_delimiters
fewshot_delimiter: "\n###\n"
target_delimiter: "\n"
