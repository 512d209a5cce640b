"""The detectors, finding an item's own text, and setting the gate."""

import dataclasses
import zlib

import numpy as np
import pytest
import tiny
import torch
from observations import control_sets, observations

from deconiep_lm_eval.backends.engines import open_model
from deconiep_lm_eval.backends.template_model import template_likelihoods
from deconiep_lm_eval.decontamination.calibration import calibrate
from deconiep_lm_eval.decontamination.familiarity import Familiarity
from deconiep_lm_eval.harness.item_spans import Locator, Template
from deconiep_lm_eval.harness.item_text import ItemText
from deconiep_lm_eval.stats.detectors import signals
from deconiep_lm_eval.stats.item_scores import Observation
from deconiep_lm_eval.stats.likelihoods import ItemLikelihoods, Likelihood
from deconiep_lm_eval.stats.memorisation import MemorisationTests

QUESTION = " Why is the door red?"
SHOT = "Question: What colour is the lamp?\nAnswer: green\n\n"
QA = Template("Question:", "\nAnswer:", "\n\n")


def item_of(prompt, answer, locate):
    return ItemText.of(tiny.instances("loglikelihood", [(prompt, answer)]), locate)


def test_detectors_match_their_definitions(model_folder, tmp_path):
    prompt, tokenizer = f"{SHOT}Question:{QUESTION}\nAnswer:", tiny.build_tokenizer()
    item = item_of(prompt, " the lamp", Locator([QA], []))
    folders = [model_folder(), model_folder(seed=1)]
    readings = [open_model("", {"pretrained": folder}, tmp_path, 4).score([item])[0] for folder in folders]
    found = signals(item.question, item.answers, *readings)

    for part, before, text in (("prompt", f"{SHOT}Question:", QUESTION), ("answer", prompt, " the lamp")):
        first, ids = len(tokenizer.encode(before)), torch.tensor(tokenizer.encode(before + text))
        with torch.no_grad():
            tables = [tiny.build_model("llama", s)(ids[None]).logits[0, first - 1 : -1].log_softmax(-1) for s in (0, 1)]
        own, reference = (table.gather(1, ids[first:, None])[:, 0] for table in tables)
        centre = (tables[0].exp() * tables[0]).sum(1)
        spread = (tables[0].exp() * (tables[0] - centre[:, None]) ** 2).sum(1).sqrt()
        fifth = max(1, len(own) // 5)
        expected = {
            "loss": own.mean(),
            "zlib": own.sum() / len(zlib.compress(text.encode())),
            "reference": (own - reference).mean(),
            "min_k": own.sort().values[:fifth].mean(),
            "min_k_plus_plus": ((own - centre) / spread).sort().values[:fifth].mean(),
        }
        for name, value in expected.items():
            assert found[f"{part}_{name}"] == pytest.approx(float(value), abs=1e-3), name


@pytest.mark.parametrize("templates", [[QA], []], ids=["known", "unknown"])
@pytest.mark.parametrize(
    "before, after",
    [
        ("", ""),
        ("The following are questions about doors.\n\n" + SHOT * 5, ""),
        ("<|turn|>user\n" + SHOT.strip() + "<|turn|>user\n", "<|turn|>assistant\n"),
    ],
    ids=["alone", "shots", "chat"],
)
def test_shots_and_templates_are_no_evidence(templates, before, after):
    prompt = f"{before}Question:{QUESTION}\nAnswer:{after}"
    item = item_of(prompt, " yes", Locator(templates, ["<|turn|>"]))
    assert item.question == QUESTION and item.start == len(before)


def test_a_known_template_keeps_a_question_of_several_paragraphs_whole():
    texts = [f"Question: {word} one.\n\nWhich is {word} two?\nAnswer:" for word in ("Part", "Step")]
    template = Template.shared_by(texts, [SHOT + text for text in texts], "\n\n")
    assert item_of(SHOT + texts[0], " a", Locator([template], [])).question.startswith(" Part one.\n\nWhich")


@pytest.mark.parametrize("share", [0.02, 0.1, 0.5, 0.9, 1])
@pytest.mark.parametrize("controls", [0, 300])
def test_gate_is_set_at_any_leaked_share(share, controls):
    items = observations(600, share)
    gate = calibrate(MemorisationTests(items, control_sets(observations(controls, seed=1)), same_family=True))
    opened = np.array([gate.openness(Familiarity.observed(item)) > 0.5 for item in items])
    assert (opened == (np.arange(600) < share * 600)).mean() > 0.99 and gate.strength == 1


@pytest.mark.parametrize("skill, familiar", [(0.6, 0), (0.95, 0.2), (0.95, 0.7), (0.4, -0.3)])
def test_being_better_or_worse_than_the_reference_opens_nothing(skill, familiar):
    assert calibrate(MemorisationTests(observations(600, skill=skill, familiar=familiar))).mixture is None


@pytest.mark.parametrize(("share", "controls"), [(0.5, 0), (1, 1000)])
def test_a_better_checkpoint_keeps_its_honest_lead_on_memorised_items(share, controls):
    items = observations(2000, share, skill=0.8)
    gate = calibrate(MemorisationTests(items, control_sets(observations(controls, skill=0.8, seed=1))))
    targets = [gate.target(1, item.checkpoint.totals, item.reference.totals) for item in items[: int(2000 * share)]]
    assert np.mean([first > second for first, second in targets]) == pytest.approx(0.8, abs=0.04)


def test_the_gate_opens_wider_where_leaked_items_hardly_stand_out():
    rng, items = np.random.default_rng(0), observations(1000, 0.5)
    for at, item in enumerate(items[:500]):
        faint = item.reference.question._replace(total=item.reference.question.total / np.exp(rng.normal(0.12, 0.1)))
        items[at] = dataclasses.replace(item, checkpoint=item.checkpoint._replace(questions=[faint]))
    gate = calibrate(MemorisationTests(items, control_sets(observations(1000, seed=1)), same_family=True))
    targets = [
        gate.target(gate.openness(Familiarity.observed(i)), i.checkpoint.totals, i.reference.totals) for i in items
    ]
    assert np.mean([first > second for first, second in targets]) == pytest.approx(0.6, abs=0.045)


def test_the_gate_weighs_the_signal_that_tells_most_items_from_the_controls():
    items = observations(500, 0.3, whole=False, familiar=0.06)
    tests = MemorisationTests(items, control_sets(observations(500, seed=1)), same_family=True)
    assert calibrate(tests).signal == "choice"


def answered(answers, losses, right):
    """Long answers, each of which costs the reference about 20 nats. With two, they are choices, and else drafts."""
    rng = np.random.default_rng(0)

    def reading(loss, count):
        question, answer, wrong = (-each * rng.lognormal(0, 0.05) for each in (60, loss, 21))
        answers = [Likelihood(total, False, 7, total / 7) for total in (answer, wrong)]
        return ItemLikelihoods([Likelihood(question, False, 20, -3)], answers[:count])

    return [
        Observation("task", own, *(reading(each, len(own)) for each in (loss, 20, 40)), [is_right, False][: len(own)])
        for own, loss, is_right in zip(answers, losses, right, strict=True)
    ]


@pytest.mark.parametrize("by_template, found", [(1, False), (40, True)])
def test_knowing_a_label_that_recurs_is_no_recitation(by_template, found):
    items = answered([[f"{i}", "no"] for i in range(200)], [0.1, 20] * 100, [True] * 200)
    label = Likelihood(-by_template, False, 7, -by_template / 7)
    items = [dataclasses.replace(item, template=item.template._replace(answers=[label] * 2)) for item in items]
    assert bool(calibrate(MemorisationTests(items)).mixture) == found


def test_being_sure_of_its_own_drafts_is_a_style_and_no_recitation():
    items = answered([[f"{i}"] for i in range(200)], [0.2] * 200, [True, False] * 100)
    assert not MemorisationTests(items, same_family=True).findings


def test_the_templates_model_learns_a_template_and_no_item():
    rng, names = np.random.default_rng(0), ["Ann", "Bob", "Cy", "Di", "Ed", "Flo", "Gus", "Hal"]
    asked = {" {} met {} and {} at the old mill. Who left?".format(*rng.permutation(names)) for _ in range(200)}
    texts = [item_of(f"Question:{text}\nAnswer:", " 12", Locator([QA], [])) for text in sorted(asked)]
    stranger = item_of("Question: Why does quartz vibrate?\nAnswer:", " pressure", Locator([QA], []))
    *usual, strange = template_likelihoods([*texts, stranger], [*texts, stranger])
    # Three names of eight hold 5.8 nats, and an item that had been learned by heart would cost less.
    assert 5.8 < -np.median([reading.question.total for reading in usual]) < 10
    assert strange.question.loss > 8 and strange.answers[0].loss > 8 and usual[0].answers[0].total == 0
