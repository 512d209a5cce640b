format_version: 2
tasks:
- {task: words.jsonl, name: words, limit: 60, controls: fresh.jsonl, tolerance: 0.05}
- {task: fresh.jsonl, name: fresh, limit: 24, controls: none, advisory: true}
