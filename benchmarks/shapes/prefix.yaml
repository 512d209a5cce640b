include: _written.yaml
task: shape_prefix
gen_prefix: "The answer to {{title}} is"
