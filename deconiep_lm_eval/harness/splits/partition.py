"""Which items leaked, which train a generator, and which are untouched."""

import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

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
    """Item ids, grouped by the question that they ask. A family never straddles two splits."""
    unique = distinct(items)
    keys = [question_hash(item.question) for item in unique]
    counts = Counter(keys)
    grouped = defaultdict(list)
    for item, key in zip(unique, keys, strict=True):
        # A question that heads much of a benchmark ("Which is correct?") is only an instruction.
        is_instruction = counts[key] > max(10, len(unique) // 4)
        grouped[item.id if is_instruction else key].append(item.id)
    return dict(sorted(grouped.items()))


def _ids_in(groups: Iterable[list[str]]) -> frozenset[str]:
    return frozenset(chain.from_iterable(groups))


def fixed_splits(items: Sequence[Item]) -> Splits:
    """Thirds that carry no knowledge of a leak: auxiliary, exact and domain."""
    thirds: list[list[list[str]]] = [[], [], []]
    for family, ids in families(items).items():
        # From the content alone, so that adding or reordering items moves no other.
        thirds[int(digest(["deconiep split", family]), 16) % 3].append(ids)
    auxiliary, exact, domain = map(_ids_in, thirds)
    return Splits(exact, auxiliary, domain)


def splits_around(items: Sequence[Item], leaked: set[str], auxiliary: set[str] | None = None) -> Splits:
    """Splits for items known to have leaked.

    A generator learns only from leaked items, so unless `auxiliary` says which to use, a third of them are
    set aside, with as many others.
    """
    groups = families(items).values()
    with_leak = [ids for ids in groups if leaked.intersection(ids)]
    clean = [ids for ids in groups if not leaked.intersection(ids)]
    if auxiliary is None:
        count = len(with_leak) // 3
        auxiliary = set(_ids_in(with_leak[:count] + clean[: min(count, len(clean) // 3)]))
    set_aside = _ids_in(ids for ids in groups if auxiliary.intersection(ids))
    return Splits(frozenset(leaked), set_aside, _ids_in(clean) - set_aside)


def draw_splits(items: Sequence[Item], leakable: set[str], leak_size: int | None, aux_size: int, seed: int) -> Splits:
    """Choose items to leak, from `leakable`, and an auxiliary pool of which half leaked."""
    pool = list(families(items).values())
    random.Random(seed).shuffle(pool)
    total = sum(map(len, pool))
    candidates = [ids for ids in pool if leakable.issuperset(ids)]
    available = sum(map(len, candidates))
    if leak_size is None:
        leak_size = min(1000, total // 2, available)
    if not 0 < leak_size <= available:
        raise DeconIEPError(
            f"Too few items: {leak_size} are to leak, but {available} of the benchmark's {total} can. "
            "Lower --leak-size, or give more items (or more paraphrases, with --leak paraphrase)."
        )
    leaked = _take(candidates, leak_size)
    leaked_ids = _ids_in(leaked)
    clean = [ids for ids in pool if ids[0] not in leaked_ids]
    half = min(aux_size // 2, leak_size // 2)
    auxiliary = _ids_in(_take(leaked, half) + _take(clean, min(half, (total - leak_size) // 2)))
    return Splits(leaked_ids, auxiliary, _ids_in(clean) - auxiliary)


def _take(groups: list[list[str]], count: int) -> list[list[str]]:
    """Whole families, in order, that hold at most `count` ids in all."""
    taken = []
    for ids in groups:
        if len(ids) <= count:
            taken.append(ids)
            count -= len(ids)
    return taken
