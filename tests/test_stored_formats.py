"""What a release wrote opens in every later one. The files in stored/ must never be regenerated."""

import json
from pathlib import Path

import pytest
import torch
from harness_runs import manager

from deconiep_lm_eval.perturbation.saved import load_generator

STORED = Path(__file__).with_name("stored") / "v1"
EXPECTED = json.loads((STORED / "expected.json").read_text())


def test_generator_gives_the_same_delta():
    saved = load_generator(str(STORED / "generator"))
    delta = saved.provenance.zeta * saved.generator(torch.arange(96.0).view(3, 32).sin())
    torch.testing.assert_close(delta[:, :4], torch.tensor(EXPECTED["delta"]), atol=1e-6, rtol=0)
    assert (saved.provenance.reference, len(saved.provenance.trained_items)) == ("base", 10)


@pytest.mark.parametrize("split", ["exact", "semantic", "domain"])
@pytest.mark.parametrize("splits", ["splits.json", None])
def test_splits_and_paraphrases_give_the_same_items(split, splits):
    metadata = {
        "file": STORED / "quiz.csv",
        "splits": splits and STORED / splits,
        "paraphrases": STORED / "paraphrases.jsonl",
    }
    (task,) = manager(metadata).load([f"deconiep_file_{split}"])["tasks"].values()
    assert [doc["question"] for doc in task.eval_docs] == EXPECTED[f"{split} of {splits}"]
