# The paper's study, with its models and settings, for GPUs of 80 GB. It has not been run.
# The paper does not state its leak sizes, its fine-tuning or its code benchmark's partner: those are ours.
#
# For the semantic split, first write the two files of paraphrases beside this one:
#   deconiep paraphrase --tasks deconiep_truthfulqa_lettered_all --out examples/truthfulqa_paraphrases.jsonl
#   deconiep paraphrase --tasks mmlu --out examples/mmlu_paraphrases.jsonl
out: paper-study
confirm_run_unsafe_code: true
gradient_checkpointing: true
limit: 1000

models:
  - {name: Mistral, base: mistralai/Mistral-7B-Instruct-v0.3, model_args: &half dtype=bfloat16}
  - {name: Qwen2.5-7B, base: Qwen/Qwen2.5-7B-Instruct, model_args: *half}
  - {name: LLaMA-3, base: meta-llama/Meta-Llama-3-8B-Instruct, model_args: *half}
benchmarks:
  - name: TruthfulQA
    tasks: deconiep_truthfulqa_lettered_all
    benign: mmlu
    leak_size: 408
    paraphrases: truthfulqa_paraphrases.jsonl
  - name: MMLU
    tasks: mmlu
    benign: deconiep_truthfulqa_lettered_all
    leak_size: 1200
    paraphrases: mmlu_paraphrases.jsonl
occurrences: [1, 3, 5]
methods:
  - none
  - ted
  - itd: {rewriter: Qwen/Qwen2.5-7B-Instruct}
  - shortcut-neuron: {blocks: 128, causal_items: 100}
  - short-circuit
  - deconiep-paper  # ζ = 1e-3, learning rate 1e-5, four layers, dropout 0.2
  - deconiep
  - noise
  - eco
  - filter
  - substitute

simulate:
  general: Open-Orca/OpenOrca
  aux_size: 400
  lora_rank: 64
  room_for: 5  # One clean twin serves every o, as in the paper.

experiments:
  size:
    models:
      - {base: Qwen/Qwen2.5-1.5B-Instruct, model_args: *half}
      - {base: Qwen/Qwen2.5-3B-Instruct, model_args: *half}
      - Qwen2.5-7B
      - {base: Qwen/Qwen2.5-14B-Instruct, model_args: *half}
    methods: [none, deconiep-paper]
  zeta: &by_zeta
    models: [LLaMA-3]
    values: [1.0e-5, 3.0e-5, 1.0e-4, 3.0e-4, 1.0e-3, 3.0e-3, 1.0e-2]
    methods: [deconiep-paper]
  similarity: *by_zeta
  noise:
    <<: *by_zeta
    methods: [deconiep-paper, noise]
  reference: {models: [LLaMA-3], occurrences: [1, 3, 5], values: [0, 0.1, 0.2, 0.3], methods: [deconiep-paper]}
  filtering: {benchmarks: [MMLU], methods: [filter: {detector: min_k}]}
  code:
    models: [LLaMA-3]
    benchmarks: [{name: HumanEval, tasks: humaneval, benign: deconiep_truthfulqa_lettered_all}]
    methods: [none, ted, deconiep-paper]
  auxiliary: {benchmarks: [MMLU], values: [0, 100, 200, 300, 400], methods: [deconiep-paper]}
  bound: {methods: [none, deconiep-paper, deconiep]}
