# Every method and every experiment, on random toy models and made-up items. It needs no download, and takes
# about a minute. Its figures mean nothing.
out: smoke-study
include_path: smoke
confirm_run_unsafe_code: true
limit: 8

models: ["toy:16"]
benchmarks:
  - {tasks: smoke_quiz, benign: smoke_benign, paraphrases: smoke/paraphrases.csv}
occurrences: [3]
methods:
  - none
  - deconiep
  - deconiep-paper
  - noise
  - ted
  - itd: {rewriter: "toy:16"}
  - shortcut-neuron
  - short-circuit
  - eco
  - filter
  - substitute

simulate:
  general: smoke/general.jsonl  # A language model wrote it.
  general_shortest: 64
  aux_size: 8
  lr: 0.01

experiments:
  size: {models: ["toy:16", "toy:32"]}
  zeta: {values: [0.01, 0.05], methods: [&ungated {deconiep: {gate: "off", epochs: 2}}]}
  similarity: {values: [0.01, 0.05], methods: [*ungated]}
  noise: {values: [0.01, 0.05], methods: [*ungated, noise]}
  reference: {values: [0, 0.3]}
  filtering:
  code:
    benchmarks: [{tasks: smoke_code, benign: smoke_benign}]
    methods: [none, ted: {samples: 2}, deconiep]
  auxiliary: {values: [0, 8]}
  bound:
