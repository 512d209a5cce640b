include: _arc.yaml
task: arc_report
test_split: test
process_docs: !function subsets.first_2000
