"""Train a generator, then score a checkpoint with and without it, from Python.

python examples/score_checkpoint.py CHECKPOINT REFERENCE arc_easy generator/
"""

import sys
from pathlib import Path

import lm_eval

from deconiep_lm_eval import TrainSettings, train


def main(checkpoint: str, reference: str, benchmark: str, out: str) -> None:
    # The split tasks keep the items that train the generator apart from those that it scores.
    result = train(TrainSettings(model=checkpoint, reference=reference, tasks=f"deconiep_{benchmark}", out=Path(out)))
    print(f"Held-out KL: {result.kl_before:.3f} before, {result.kl_after:.3f} after")

    task = f"deconiep_{benchmark}_exact"
    for label, zeta in (("plain", 0), ("decontaminated", result.zeta)):
        arguments = {"pretrained": checkpoint, "generator": out, "zeta": zeta}
        results = lm_eval.simple_evaluate(model="deconiep", model_args=arguments, tasks=[task])
        scores, items = results["results"][task], results["n-samples"][task]["effective"]
        print(f"{label}: {scores['acc,none']:.3f} ± {1.96 * scores['acc_stderr,none']:.3f} on {items} items")


if __name__ == "__main__":
    main(*sys.argv[1:])
