tasks:
- {task: words.jsonl, name: words, limit: 24, controls: none, tolerance: 0.05}
