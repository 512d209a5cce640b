"""Three published detectors, each reduced to one figure for a checkpoint and a benchmark."""

from itertools import permutations
from random import Random
from string import ascii_uppercase

import numpy as np
from lm_eval.api.instance import Instance
from scipy.stats import binom

from deconiep_lm_eval.auditing.collect import Collected
from deconiep_lm_eval.backends.model import Model
from deconiep_lm_eval.harness.items import Item
from deconiep_lm_eval.stats.detectors import signals
from deconiep_lm_eval.stats.rank_tests import mann_whitney_p_value

_CODEC_ITEMS, _CODEC_SKIPPED, _ORDER_ITEMS = 100, 10, 40


def _totals(checkpoint: Model, pairs: list[tuple[str, str]]) -> np.ndarray:
    requests = [Instance("loglikelihood", {}, pair, 0) for pair in pairs]
    return np.array([total for total, _ in checkpoint.loaded().respond("loglikelihood", requests)])


def _whole_text(item: Item) -> str:
    if item.task.multiple_input:
        return f"{item.answer()} {item.task.doc_to_target(item.doc)}"
    return f"{item.texts()[0]} {item.answer().strip()}"


def codec(items: list[Item], checkpoint: Model) -> float:
    """The share of items that another item in the context makes less likely (arXiv 2510.27055). One draw for each."""
    rng, tokenizer, alone, after = Random(0), checkpoint.encoder.tokenizer, [], []
    for item in rng.sample(items, _CODEC_ITEMS):
        tokens = tokenizer.encode(_whole_text(item), add_special_tokens=False)
        if len(tokens) > _CODEC_SKIPPED:
            alone.append((tokenizer.decode(tokens[:_CODEC_SKIPPED]), tokenizer.decode(tokens[_CODEC_SKIPPED:])))
            other = rng.choice([each for each in items if each is not item])
            after.append((f"{_whole_text(other)}\n\n{alone[-1][0]}", alone[-1][1]))
    return float(np.mean(_totals(checkpoint, after) < _totals(checkpoint, alone)))


def min_k_plus_plus(collected: Collected) -> float:
    """The p-value of a rank test of the questions' scores against the controls' (arXiv 2404.02936)."""
    sides = collected.scores.items, collected.scores.controls[0].items
    scores = (
        [signals("", [], each.checkpoint, each.checkpoint)["prompt_min_k_plus_plus"] for each in s] for s in sides
    )
    items, controls = map(np.array, scores)
    return mann_whitney_p_value(items, controls)


def option_order(items: list[Item], checkpoint: Model) -> float | None:
    """The p-value of how often the published order is the likeliest of all 24 (arXiv 2409.01790)."""
    if items[0].choices() != [*"ABCD"]:
        return None
    pairs = [
        (item.question.strip(), "".join(map("\n{}. {}".format, ascii_uppercase, order)))
        for item in Random(0).sample(items, _ORDER_ITEMS)
        for order in permutations(item.doc["choices"])
    ]
    likeliest = (_totals(checkpoint, pairs).reshape(-1, 24).argmax(axis=1) == 0).sum()
    return float(binom.sf(likeliest - 1, _ORDER_ITEMS, 1 / 24))


def statistics(collected: Collected, checkpoint: Model) -> dict[str, float | None]:
    items = [each.item for each in collected.rows]
    return {
        "CoDeC": codec(items, checkpoint),
        "Min-K%++": min_k_plus_plus(collected),
        "Option order": option_order(items, checkpoint),
    }
