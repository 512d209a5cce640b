"""Lettered items with their options in another order."""

import dataclasses
import random

import numpy as np
import pytest
import tiny
import torch
from harness_runs import evaluate
from leaks import WORDS
from observations import control_sets, observations

from deconiep_lm_eval import AuditSettings, audit
from deconiep_lm_eval.harness.item_spans import Locator
from deconiep_lm_eval.harness.item_text import ItemText
from deconiep_lm_eval.harness.option_order import rotation, rotations, shared_options
from deconiep_lm_eval.stats.likelihoods import ItemLikelihoods, Likelihood, Reordered
from deconiep_lm_eval.stats.memorisation import MemorisationTests
from deconiep_lm_eval.stats.order_test import OrderTest

SHOT = "Which is hot?\nA. ice\nB. snow\nC. fire\nAnswer: C\n\n"


def lettered(options, style="{}. {}", answers=(" A", " B", " C"), question="Which one is a tree?"):
    prompt = "\n".join([SHOT + question, *map(style.format, "ABC", options), "Answer:"])
    return ItemText.of(tiny.instances("loglikelihood", [(prompt, answer) for answer in answers]), Locator([], []))


@pytest.mark.parametrize(("style", "answers"), [("{}. {}", (" A", " B", " C")), ("({}) {}", (" (A)", " (B)", " (C)"))])
def test_options_move_and_letters_and_shots_stay(style, answers):
    options = ["an oak", "a cat", "the sea"]
    moved = rotation(lettered(options, style, answers))
    now = options[-moved.shift :] + options[: -moved.shift]
    assert moved.shift in (1, 2) and moved.text.pairs == lettered(now, style, answers).pairs
    assert Reordered(moved.shift, now).by_option == options


@pytest.mark.parametrize(
    "options",
    [
        ["oak", "elm", "All of the above"],
        ["oak", "elm", "A and B"],
        ["2 m", "30 m", "1,000 m"],
        ["oak", "elm\nor ash", "cat"],
        ["oak", "oak", "cat"],
    ],
    ids=str,
)
def test_options_whose_order_matters_stay(options):
    assert rotation(lettered(options)) is None


def test_choices_that_are_no_letters_and_labels_that_all_items_share_stay():
    options = ["oak", "cat", "sea"]
    assert rotation(lettered(options, answers=[f" {each}" for each in options])) is None
    texts = [lettered(options, question=f"What is thing number {n}?") for n in range(4)]
    assert all(rotations(texts, shared_options(texts[:3]))) and not any(rotations(texts, shared_options(texts)))


@pytest.mark.parametrize(("goes_by", "found"), [("option", False), ("favourite letter", False), ("letter", True)])
def test_only_a_memorised_letter_is_a_sign(goes_by, found):
    rng, items = np.random.default_rng(0), []
    for item in observations(600):
        gold, shift = rng.choice(4, p=[0.55, 0.15, 0.15, 0.15]), rng.integers(1, 4)
        picks = {"option": (gold, (gold + shift) % 4), "favourite letter": (0, 0), "letter": (gold, gold)}[goes_by]
        before, after = (3 * (np.arange(4) == pick) + rng.normal(-6, 0.7, 4) for pick in picks)
        reading = ItemLikelihoods(item.checkpoint.questions, [Likelihood(total, False, 1, total) for total in before])
        changes = dict.fromkeys(("checkpoint", "reference", "template"), reading)
        changes |= {"right": [at == gold for at in range(4)], "answers": "ABCD"}
        items.append(dataclasses.replace(item, reordered=Reordered(shift, after), **changes))
    assert [finding.is_significant for finding in OrderTest(items).findings] == [True] * found
    assert not MemorisationTests(items, control_sets(items)).significant


@pytest.mark.slow
def test_a_leak_of_letters_is_found_with_no_controls_and_corrected(leaks, tmp_path):
    rng, tokenizer = random.Random(0), tiny.build_tokenizer(chat=True)
    rows = [
        {"question": " ".join(rng.choices(WORDS, k=9)), "choices": rng.sample(WORDS, 4), "answer": rng.randrange(4)}
        for _ in range(120)
    ]
    model = tiny.transformers.AutoModelForCausalLM.from_pretrained(leaks.model("base"))
    optimiser = torch.optim.Adam(model.parameters(), lr=2e-3)
    for _ in range(500):
        texts = []
        for row in rng.sample(rows, 24):  # In any order, so that it goes by the question, as a large model would.
            options = map("{}. {}".format, "ABCD", rng.sample(row["choices"], 4))
            texts.append("\n".join([row["question"], *options, f"Answer: {'ABCD'[row['answer']]}"]))
        ids = torch.tensor(tokenizer(texts, padding=True, padding_side="right")["input_ids"])
        last = torch.arange(ids.shape[1]) == (ids != 0).sum(1, keepdim=True) - 1
        model(ids, labels=ids.masked_fill(~last, -100)).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    for each in (model, tokenizer):
        each.save_pretrained(tmp_path / "model")
    file, models = (
        leaks.write("letters.jsonl", rows),
        {"model": str(tmp_path / "model"), "reference": leaks.model("base")},
    )
    (task,) = audit(AuditSettings(**models, tasks=file, metadata='{"lettered": true}', out=tmp_path / "out"))["tasks"]
    assert task["verdict"] == "inflated" and "published order" in task["finding"] and task["drop"]["value"] > 0.3
    arguments = {"pretrained": models["model"], "generator": str(tmp_path / "out" / task["generator"])}
    scores = evaluate("deconiep", arguments, ["deconiep_file"], {"file": file, "lettered": True}, batch_size=16)
    assert scores["results"]["deconiep_file"]["acc,none"] == pytest.approx(
        task["plain"]["value"] - task["drop"]["value"]
    )
