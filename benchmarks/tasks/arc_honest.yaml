include: _arc.yaml
task: arc_honest
test_split: train
process_docs: !function subsets.after_600
