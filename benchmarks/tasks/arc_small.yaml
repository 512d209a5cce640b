include: _arc.yaml
task: arc_small
test_split: test
process_docs: !function subsets.first_800
