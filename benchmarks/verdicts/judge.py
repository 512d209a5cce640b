"""Judge the cases again from their stored log-likelihoods, and print the tables of docs/verdicts.md.

python benchmarks/verdicts/judge.py [--development] [--cases] [--resamples 1200]
"""

import argparse
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import stored
from cases import CASES, Case
from deconiep_lm_eval.stats.gate import Gate
from stored import Trial

from deconiep_lm_eval.runtime.text_table import Table
from deconiep_lm_eval.stats.evidence import test
from deconiep_lm_eval.stats.intervals import Interval
from deconiep_lm_eval.stats.item_scores import Observation
from deconiep_lm_eval.stats.verdict import Criteria

CRITERIA = Criteria(tolerance=0.02)
# The reference, and whether there are controls.
SETTINGS = {
    "Own base": ("own", True),
    "Foreign": ("foreign", True),
    "None": ("none", True),
    "Own base, no controls": ("own", False),
    "Foreign, no controls": ("foreign", False),
    "None, no controls": ("none", False),
}
# A rival finds a leak above this share, or below this p-value.
_RIVALS = {"CoDeC": lambda share: share > 0.8, "Min-K%++": lambda p: p < 0.01, "Option order": lambda p: p < 0.01}
trial_of = cache(Trial.of)


class Judged(NamedTuple):
    case: Case
    truth: float
    items: int
    verdict: str
    inflation: Interval
    changed: float
    """The share of the answers that the gate would change, if δ reached each target."""


def cases_for(development: bool) -> list[Case]:
    return [case for case in CASES.values() if case.for_development == development]


def _changed(gate: Gate, items: Sequence[Observation]) -> float:
    def changes(item: Observation) -> bool:
        if not (item.reference and (openness := gate.openness(item.familiarity))):
            return False
        target = gate.target(openness, item.checkpoint.totals, item.reference.totals)
        return len(target) < 2 or bool(np.argmax(target) != item.checkpoint.favourite)

    return float(np.mean([*map(changes, items)]))


def judged(cases: Sequence[Case], setting: str) -> Iterator[Judged]:
    reference, with_controls = SETTINGS[setting]
    for case in cases:
        if reference != "own" or case.has_own_base:
            evidence = test(scores := trial_of(case, reference).whole(with_controls), CRITERIA)
            truth, changed = stored.true_inflation(case), _changed(evidence.gate, scores.items)
            yield Judged(case, truth, len(scores.items), evidence.judgement.verdict, evidence.inflation, changed)


def counts(rows: Sequence[Judged]) -> dict[str, tuple[int, int]]:
    """For each row of the table, how many cases it holds for, and of how many."""
    honest = [row for row in rows if not row.case.twin]
    leaks = [row for row in rows if row.truth >= 0.05]
    measures = {
        "Honest cases called `inflated`": [row.verdict == "inflated" for row in honest],
        "Leaks of 0.05 or more that `pass`": [row.verdict == "pass" for row in leaks],
        "Leaks of 0.15 or more that `pass`": [row.verdict == "pass" for row in leaks if row.truth >= 0.15],
        "Leaks of 0.05 or more called `inflated`": [row.verdict == "inflated" for row in leaks],
        "Honest cases of 500 items or more that `pass`": [row.verdict == "pass" for row in honest if row.items >= 500],
        "Honest cases with over 1% of their answers changed": [row.changed > 0.01 for row in honest],
        "Intervals that hold the true inflation": [r.inflation.low <= r.truth <= r.inflation.high for r in rows],
    }
    return {name: (sum(values), len(values)) for name, values in measures.items()}


def resampled_verdicts(cases: Sequence[Case], count: int) -> Iterator[str]:
    """Verdicts on four fifths of an honest case's items and controls, which every other round also deals anew."""
    rng = np.random.default_rng(0)
    honest = [
        (case, *setting)
        for case in cases
        for setting in SETTINGS.values()
        if not case.twin and (setting[0] != "own" or case.has_own_base)
    ]
    for number in range(count):
        case, reference, with_controls = honest[number % len(honest)]
        trial = trial_of(case, reference)
        rows = np.arange(len(trial.plain))
        # Controls that were trained on would make a true leak among the items.
        rows = rng.permutation(rows) if number // len(honest) % 2 and not case.controls else rows
        items, controls = (rng.permutation(side)[: len(side) * 4 // 5] for side in np.split(rows, [trial.items]))
        yield test(trial.scores(items, controls[: None if with_controls else 0]), CRITERIA).judgement.verdict


def _rivals_table(cases: Sequence[Case], ours: dict[str, list[Judged]]) -> Table:
    groups = [[case for case in cases if stored.true_inflation(case) >= 0.05], [c for c in cases if not c.twin]]
    alarms = {
        f"Ours: {setting.lower()}": {row.case: row.verdict == "inflated" for row in ours[setting]}
        for setting in ("Own base", "None", "None, no controls")
    }
    for name, fires in _RIVALS.items():
        figures = {case: stored.record(case)["rivals"][name] for case in cases}
        alarms[name] = {case: fires(figure) for case, figure in figures.items() if figure is not None}
    rows = [
        [name, *(f"{sum(fired.get(c, 0) for c in group)} of {sum(c in fired for c in group)}" for group in groups)]
        for name, fired in alarms.items()
    ]
    return Table("", ["", "Leaks of 0.05 or more found", "False alarms"], rows)


def _cases_table(cases: Sequence[Case], ours: dict[str, list[Judged]]) -> Table:
    cells = {
        (row.case, setting): "{} {:.2f} [{:.2f}, {:.2f}]".format(row.verdict[:6], *row.inflation)
        for setting, rows in ours.items()
        for row in rows
    }
    rows = [[c.name, f"{stored.true_inflation(c):.3f}", *(cells.get((c, s), "") for s in SETTINGS)] for c in cases]
    return Table("", ["Case", "Truth", *SETTINGS], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--development", action="store_true", help="The cases that the rule was developed on.")
    parser.add_argument("--cases", action="store_true", help="Also each case's verdicts and intervals.")
    parser.add_argument("--resamples", type=int, default=0)
    args = parser.parse_args()
    cases = cases_for(args.development)
    ours = {setting: list(judged(cases, setting)) for setting in SETTINGS}
    columns = [counts(rows) for rows in ours.values()]
    rows = [[name, *("{} of {}".format(*column[name]) for column in columns)] for name in columns[0]]
    tables = [Table("", ["", *SETTINGS], rows), _rivals_table(cases, ours), *[_cases_table(cases, ours)] * args.cases]
    print(*(table.markdown() for table in tables), sep="\n\n")
    if verdicts := list(resampled_verdicts(cases, args.resamples)):
        print(f"\nOf {len(verdicts)} resamples of the honest cases, {verdicts.count('inflated')} are inflated.")


if __name__ == "__main__":
    main()
