include: _arc.yaml
task: arc_tuning
test_split: train
process_docs: !function subsets.first_600
