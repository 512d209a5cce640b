"""How often the audit's statistics are wrong, on seeded, made-up scores whose true inflation is known.

    python benchmarks/false_alarms.py [--runs 2000]

The mixture, the gate, the estimates and the verdict are the product's own. The detector is a poor one: its groups
overlap, and some unleaked items look memorised. A flagged item takes the reference's answer, so an honest lead
over the reference is lost on it.
"""

import argparse
from collections import Counter
from typing import NamedTuple

import numpy as np
from scipy.stats import norm

from deconiep_lm_eval.auditing.statistics import Sample
from deconiep_lm_eval.auditing.verdict import judge, overall
from deconiep_lm_eval.detection.evidence import Evidence
from deconiep_lm_eval.detection.gate import Gate
from deconiep_lm_eval.detection.mixture import Mixture

TOLERANCE = 0.02
RECALL = 0.98
SPREAD = 0.15


class Scenario(NamedTuple):
    """Each run draws the true inflation between `least` and `most`."""

    least: float
    most: float
    tasks: int = 1


SCENARIOS = {
    "No leak": Scenario(0, 0),
    "No leak, five tasks": Scenario(0, 0, tasks=5),
    "Inflation just at the tolerance": Scenario(TOLERANCE, TOLERANCE),
    "The same, five tasks": Scenario(TOLERANCE, TOLERANCE, tasks=5),
    "Inflation of 0.05 to 0.15": Scenario(0.05, 0.15),
}


def drawn_task(rng: np.random.Generator, inflation: float, lead: float) -> Sample:
    items, accuracy = rng.choice([300, 1000, 3000]), rng.uniform(0.3, 0.6)
    ease = rng.normal(size=items)
    reference, honest = (
        0.9 * ease + 0.19**0.5 * rng.normal(size=items) > norm.isf(level) for level in (accuracy, accuracy + lead)
    )
    leaked = rng.random(items) < inflation / (RECALL - accuracy - lead)
    plain = np.where(leaked, rng.random(items) < RECALL, honest)
    familiar = leaked | (rng.random(items) < rng.uniform(0.02, 0.15))
    signal = SPREAD * (rng.normal(size=items) + familiar * rng.uniform(3, 6))
    gate = Gate("", mixture=(mixture := Mixture.fitted(signal)))
    cuts = np.linspace(signal.min(), signal.max(), 40)
    opened = np.interp(signal, cuts, [gate.openness(Evidence(cut)) for cut in cuts]) > 0.5
    plain, reference = plain.astype(float), reference.astype(float)
    corrected = np.where(opened, reference, plain)
    return Sample(plain, corrected, reference, mixture.probability(signal), np.zeros(items, bool))


def rates(scenario: Scenario, runs: int, seed: int = 0) -> dict[str, float]:
    """The share of runs with each verdict, and that of tasks whose interval holds the truth."""
    rng, counts = np.random.default_rng(seed), Counter[str]()
    for _ in range(runs):
        truth, lead = rng.uniform(scenario.least, scenario.most), rng.choice([0, 0.05, 0.15])
        samples = [drawn_task(rng, truth, lead) for _ in range(scenario.tasks)]
        counts[overall(judge(sample, TOLERANCE, scenario.tasks).verdict for sample in samples)] += scenario.tasks
        counts["covered"] += sum(sample.inflation.low <= truth <= sample.inflation.high for sample in samples)
    return {name: counts[name] / runs / scenario.tasks for name in ("inflated", "inconclusive", "pass", "covered")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=2000)
    runs = parser.parse_args().runs
    print("| Truth | Inflated | Inconclusive | Pass | Intervals that cover |\n|---|---|---|---|---|")
    for name, scenario in SCENARIOS.items():
        print(f"| {name} | {' | '.join(f'{share:.1%}' for share in rates(scenario, runs).values())} |", flush=True)


if __name__ == "__main__":
    main()
