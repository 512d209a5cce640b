include: quiz.yaml
task: smoke_benign
custom_dataset: !function made_up.benign
