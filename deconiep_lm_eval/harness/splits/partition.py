"""Which items leaked, which train a generator, and which are untouched."""

import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from deconiep_lm_eval.harness.item_ids import question_hash
from deconiep_lm_eval.harness.items import Item, distinct
from deconiep_lm_eval.runtime.errors import DeconIEPError
from deconiep_lm_eval.runtime.keys import digest


@dataclass(frozen=True)
class Splits:
    """Sets of item ids. Auxiliary items may have leaked or not; no other two sets overlap."""

    leaked: frozenset[str]
    auxiliary: frozenset[str]
    untouched: frozenset[str]

    @property
    def exact(self) -> frozenset[str]:
        return self.leaked - self.auxiliary


def families(items: Sequence[Item]) -> dict[str, list[str]]:
    """Ids of the items that ask the same question. A family never straddles two splits."""
    unique = distinct(items)
    keys = [question_hash(item.question) for item in unique]
    counts = Counter(keys)
    grouped = defaultdict(list)
    for item, key in zip(unique, keys, strict=True):
        # A question that heads much of a benchmark ("Which is correct?") is only an instruction.
        is_instruction = counts[key] > max(10, len(unique) // 4)
        grouped[item.id if is_instruction else key].append(item.id)
    return dict(sorted(grouped.items()))


def _third(family: str) -> int:
    """0, 1 or 2, from the content alone, so that adding or reordering items moves no other."""
    return int(digest(["deconiep split", family]), 16) % 3


def fixed_splits(items: Sequence[Item]) -> Splits:
    """Thirds that carry no knowledge of a leak: auxiliary, exact and domain."""
    thirds: list[set[str]] = [set(), set(), set()]
    for family, ids in families(items).items():
        thirds[_third(family)].update(ids)
    return Splits(frozenset(thirds[1]), frozenset(thirds[0]), frozenset(thirds[2]))


def splits_around(items: Sequence[Item], leaked: set[str], auxiliary: set[str] | None = None) -> Splits:
    """Splits for items known to have leaked.

    A generator learns only from leaked items, so unless `auxiliary` says which to use, a third of them are
    set aside, with as many others.
    """
    grouped = families(items)
    hit = [ids for ids in grouped.values() if leaked.intersection(ids)]
    others = [ids for ids in grouped.values() if not leaked.intersection(ids)]
    if auxiliary is None:
        count = len(hit) // 3
        auxiliary = {id_ for ids in hit[:count] + others[: min(count, len(others) // 3)] for id_ in ids}
    set_aside = {id_ for ids in grouped.values() if auxiliary.intersection(ids) for id_ in ids}
    untouched = {id_ for ids in others for id_ in ids} - set_aside
    return Splits(frozenset(leaked), frozenset(set_aside), frozenset(untouched))


def draw_splits(items: Sequence[Item], leakable: set[str], leak_size: int | None, aux_size: int, seed: int) -> Splits:
    """Choose items to leak, from `leakable`, and an auxiliary pool of which half leaked."""
    pool = list(families(items).values())
    random.Random(seed).shuffle(pool)
    total = sum(map(len, pool))
    available = sum(len(ids) for ids in pool if leakable.issuperset(ids))
    if leak_size is None:
        leak_size = min(1000, total // 2, available)
    if not 0 < leak_size <= available:
        raise DeconIEPError(
            f"Too few items: {leak_size} are to leak, but {available} of the benchmark's {total} can. "
            "Lower --leak-size, or give more items (or more paraphrases, with --leak paraphrase)."
        )

    def take(source: list[list[str]], count: int) -> tuple[list[list[str]], list[list[str]]]:
        taken, left = [], []
        for ids in source:
            if len(ids) <= count:
                taken.append(ids)
                count -= len(ids)
            else:
                left.append(ids)
        return taken, left

    leaked, _ = take([ids for ids in pool if leakable.issuperset(ids)], leak_size)
    leaked_ids = frozenset(id_ for ids in leaked for id_ in ids)
    clean = [ids for ids in pool if ids[0] not in leaked_ids]
    half = min(aux_size // 2, leak_size // 2)
    leaked_aux, _ = take(leaked, half)
    clean_aux, untouched = take(clean, min(half, (total - leak_size) // 2))
    return Splits(
        leaked_ids,
        frozenset(id_ for ids in leaked_aux + clean_aux for id_ in ids),
        frozenset(id_ for ids in untouched for id_ in ids),
    )
