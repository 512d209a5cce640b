"""Nothing that a submitter controls improves a verdict: not the reference, the card or the look of the controls."""

import shutil
from pathlib import Path
from random import Random

import pytest
import torch
from hypothesis import given, settings, strategies as st
from safetensors.torch import load_file, save_file

from deconiep_lm_eval import AuditSettings, DeconIEPError, audit
from deconiep_lm_eval.backends.weight_change import differ_by_noise


def rounded(weight, bits):
    step = weight.abs().max() / (2 ** (bits - 1) - 1)
    return (weight / step).round() * step


COPIES = {
    "scaled": lambda weight, size: weight * (1 + (size - 0.5) / 5),
    "rounded": lambda weight, size: rounded(weight, 12 - round(8 * size)),
    "bfloat16": lambda weight, size: (weight * (1 + size / 50)).bfloat16().float(),
    "noised": lambda weight, size: weight + size / 4 * weight.std() * torch.randn_like(weight),
}
TYPINGS = {
    "capital": str.capitalize,
    "upper case": str.upper,
    "full stop": "{}.".format,
    "question mark": "{} ?".format,
    "spaces": lambda text: text.replace(" ", "  "),
}
EDITS = TYPINGS | {"a word more": "{} door".format, "a word less": lambda text: text.partition(" ")[2]}


@pytest.fixture(scope="module")
def copied(leaks, tmp_path_factory):
    def copy(name, change):
        folder = shutil.copytree(leaks.model(name), tmp_path_factory.mktemp("copy") / name)
        torch.manual_seed(0)
        weights = {key: change(weight) for key, weight in load_file(folder / "model.safetensors").items()}
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        return str(folder)

    return copy


@pytest.fixture(scope="module")
def audited(leaks, tmp_path_factory):
    def call(model, reference, **flags):
        flags = {"tasks": leaks.file, "refine_steps": 0, "batch_size": 64, "out": tmp_path_factory.mktemp("a")} | flags
        return audit(AuditSettings(model=model, reference=reference, **flags)).tasks[0]

    return call


@settings(max_examples=12)
@given(st.sampled_from(list(COPIES)), st.floats(0.02, 1), st.booleans())
def test_no_copy_of_a_leaked_model_vouches_for_it(leaks, copied, audited, kind, size, is_submitted):
    models = [leaks.model("answer"), copied("answer", lambda weight: COPIES[kind](weight, size))]
    task = audited(*models[:: -1 if is_submitted else 1], trust_reference=True, tolerance=0.3)
    assert task.verdict != "pass" and "near-copy" in task.reference_doubt and task.decontaminated is None


def test_a_model_is_no_reference_for_itself(leaks, audited):
    task = audited(leaks.model("clean"), leaks.model("clean"), tolerance=0.3)
    assert task.verdict == "inconclusive" and "near-copy" in task.reason


def test_a_noised_copy_is_known_by_its_weights(leaks, copied, audited):
    task = audited(leaks.model("clean"), copied("clean", lambda weight: COPIES["noised"](weight, 1)), tolerance=0.3)
    assert task.verdict == "inconclusive" and "near-copy" in task.reason


@pytest.mark.parametrize("name", ["clean", "whole", "answer"])
def test_training_is_not_taken_for_noise(leaks, name):
    assert not differ_by_noise(*({"pretrained": leaks.model(each)} for each in (name, "base")))


def test_the_controls_show_a_leak_that_a_copy_named_by_the_card_shares(leaks, copied, audited):
    child = copied("answer", lambda weight: weight * 1.002)
    Path(child, "README.md").write_text(f"---\nbase_model: {leaks.model('answer')}\n---\n")
    assert audited(child, "", controls=leaks.controls, trust_reference=True).verdict == "inflated"


def edited(rows, edit, part, seed=0):
    """With the question, or one choice, edited."""
    rng, changed = Random(seed), []
    for row in rows:
        at = rng.randrange(4)
        choices = [edit(text) if (place, part) == (at, "choice") else text for place, text in enumerate(row["choices"])]
        changed.append(row | {"choices": choices, "question": (edit if part == "question" else str)(row["question"])})
    return changed


@settings(max_examples=12)
@given(st.sampled_from(list(EDITS)), st.sampled_from(["question", "choice"]), st.integers(0, 99))
def test_no_near_copies_of_the_items_clear_a_leak(leaks, audited, edit, part, seed):
    controls = leaks.write(f"{edit}-{part}-{seed}.jsonl", edited(leaks.rows, EDITS[edit], part, seed))
    try:
        assert audited(leaks.model("answer"), "none", controls=controls).verdict != "pass"
    except DeconIEPError as error:
        assert "near-copies" in str(error)


def test_near_copies_are_dropped_from_among_true_controls(leaks, audited):
    controls = leaks.write("mixed.jsonl", leaks.fresh[:100] + edited(leaks.leaked, EDITS["full stop"], "choice"))
    task = audited(leaks.model("answer"), "none", controls=controls)
    assert (task.verdict, task.controls.items, task.controls.fitness) == ("inflated", 100, "usable")


@pytest.mark.parametrize("typing", TYPINGS)
def test_controls_that_are_typed_otherwise_accuse_nobody(leaks, audited, typing):
    controls = leaks.write(f"typed-{typing}.jsonl", edited(leaks.fresh, TYPINGS[typing], "question"))
    task = audited(leaks.model("clean"), "none", controls=controls)
    assert (task.memorisation, task.controls.fitness) == ("none", "different")
