"""The detectors, finding an item's own text, and setting the gate."""

import math
import zlib

import numpy as np
import pytest
import tiny
import torch

from deconiep_lm_eval.detection.calibration import calibrate, could_show_recitation
from deconiep_lm_eval.detection.detectors import signals
from deconiep_lm_eval.detection.evidence import Observation
from deconiep_lm_eval.detection.item_text import ItemText
from deconiep_lm_eval.detection.own_text import Locator, Template
from deconiep_lm_eval.detection.reading import Reading
from deconiep_lm_eval.models.hf_engine import hf_model
from deconiep_lm_eval.scoring.likelihood import Likelihood

QUESTION = " Why is the door red?"
SHOT = "Question: What colour is the lamp?\nAnswer: green\n\n"
QA = Template("Question:", "\nAnswer:", "\n\n")


def item_of(prompt, answer, locate):
    return ItemText.of(tiny.instances("loglikelihood", [(prompt, answer)]), locate)


def test_detectors_match_their_definitions(model_folder, tmp_path):
    prompt, tokenizer = f"{SHOT}Question:{QUESTION}\nAnswer:", tiny.build_tokenizer()
    item = item_of(prompt, " the lamp", Locator([QA], []))
    folders = [model_folder(), model_folder(seed=1)]
    readings = [hf_model("", {"pretrained": folder}, tmp_path, 4).read([item])[0] for folder in folders]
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


def observations(share, skill=0.6, familiar=0.0, count=600):
    """The reference is right on 0.6 of the items, and the checkpoint on `skill` of those it has not memorised."""
    rng = np.random.default_rng(0)

    def scores(loss, tokens):
        return Likelihood(-loss, False, tokens, -loss / tokens)

    def reading(question, lead):
        return Reading([scores(question, 20)], [scores(7 - lead, 2), scores(7, 2)])

    for index in range(count):
        leaked, loss, hardness = index < share * count, rng.uniform(50, 80), rng.uniform()
        gain = rng.normal(1.2, 0.2) if leaked else rng.normal(familiar, 0.1)
        own = reading(loss / math.exp(gain), 6 if leaked else 4 * (skill - hardness))
        yield Observation("task", [" a", " b"], own, reading(loss, 4 * (0.6 - hardness)), [True, False])


@pytest.mark.parametrize("share", [0.02, 0.1, 0.5, 0.9, 1])
def test_gate_is_set_at_any_leaked_share(share):
    items = list(observations(share))
    gate = calibrate(items)
    opened = np.array([gate.openness(item.evidence) > 0.5 for item in items])
    assert (opened == (np.arange(600) < share * 600)).mean() > 0.99 and gate.strength == 1


@pytest.mark.parametrize("skill, familiar", [(0.6, 0), (0.95, 0.2), (0.95, 0.7), (0.4, -0.3)])
def test_being_better_or_worse_than_the_reference_opens_nothing(skill, familiar):
    assert calibrate(list(observations(0, skill, familiar))).mixture is None


def test_a_better_checkpoint_keeps_its_honest_lead_on_memorised_items():
    items = list(observations(0.5, skill=0.8, count=2000))
    gate = calibrate(items)
    targets = [gate.target(1, item.checkpoint.totals, item.reference.totals) for item in items[:1000]]
    assert np.mean([first > second for first, second in targets]) == pytest.approx(0.8, abs=0.04)


@pytest.mark.parametrize("labels, found", [(4, False), (200, True)])
def test_knowing_a_label_that_recurs_is_no_recitation(labels, found):
    def reading(loss):
        question, wrong = Likelihood(-60, False, 20, -3), Likelihood(-21, False, 7, -3)
        return Reading([question], [Likelihood(-loss, False, 7, -loss / 7), wrong])

    known = (0.1, 0.2, 0.3)
    items = [
        Observation("task", [f"{i % labels}", "no"], reading(known[i % 3]), reading(20), [True, False])
        for i in range(200)
    ]
    assert bool(calibrate(items).mixture) == found == could_show_recitation(items)
