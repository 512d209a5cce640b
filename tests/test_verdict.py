"""The rule, on scores whose truth is known."""

import dataclasses
import runpy

import numpy as np
import pytest
from harness_runs import ROOT
from scipy.stats import binomtest

from deconiep_lm_eval.auditing.statistics import Sample
from deconiep_lm_eval.auditing.verdict import judge, overall
from deconiep_lm_eval.evaluation.intervals import score_interval

SIMULATION = runpy.run_path(str(ROOT / "benchmarks" / "false_alarms.py"))


def sample(items=1000, flagged=0.0, gain=0.0, lead=0.0):
    """The reference gets half right. The checkpoint has `lead` on every item, and `gain` more on flagged ones."""
    difficulty, is_flagged = np.arange(items) % 50 / 50, np.arange(items) < flagged * items
    plain, reference = difficulty < 0.5 + lead + gain * is_flagged - 1e-9, difficulty < 0.5
    scores = (plain, np.where(is_flagged, reference, plain), reference, is_flagged)
    return Sample(*(each.astype(float) for each in scores), np.zeros(items, bool))


def test_both_estimates_find_a_planted_gain():
    found = sample(flagged=0.25, gain=0.4)
    assert (found.drop.value, found.second_opinion.value) == pytest.approx((0.1, 0.1))
    assert found.inflation.low < 0.1 < found.inflation.high and judge(found, 0.02).verdict == "inflated"
    assert judge(found, 0.2).verdict == "pass"


def test_being_better_than_the_reference_is_no_leak():
    assert judge(sample(lead=0.3), 0.02).verdict == "pass"
    wrongly_flagged = sample(flagged=0.5, lead=0.3)
    assert wrongly_flagged.drop.value == pytest.approx(0.15) and wrongly_flagged.second_opinion.value == pytest.approx(
        0
    )
    assert judge(wrongly_flagged, 0.02).verdict == "inconclusive"


def test_a_wholly_leaked_benchmark_is_inflated_and_says_what_it_cannot_tell():
    judgement = judge(sample(flagged=1, gain=0.4), 0.02)
    assert judgement.verdict == "inflated" and "honest lead" in judgement.reason


def test_too_few_items_never_pass_and_the_remedy_is_enough():
    judgement = judge(sample(100), 0.02)
    assert judgement.verdict == "inconclusive" and "About 193 items" in judgement.remedy
    assert judge(sample(193), 0.02).verdict == "pass" and judge(sample(40), 0.9).verdict == "inconclusive"


def test_a_failed_correction_or_a_doubtful_reference_never_passes():
    assert judge(sample(), 0.02, reference_doubt="it recites").verdict == "inconclusive"
    assert judge(dataclasses.replace(sample(), uncorrected=np.arange(1000) == 0), 0.02).verdict == "inconclusive"
    leak = sample(flagged=0.25, gain=0.4)
    unmoved = dataclasses.replace(leak, decontaminated=leak.plain, uncorrected=leak.probability > 0)
    assert judge(unmoved, 0.02).verdict == "inflated"


def test_items_that_could_not_be_read_never_pass():
    assert [judge(sample(), 0.02, unread=share).verdict for share in (0.01, 0.05)] == ["pass", "inconclusive"]


def test_more_tasks_need_more_evidence():
    borderline = sample(flagged=0.1, gain=0.4)
    assert [judge(borderline, 0.02, tasks).verdict for tasks in (1, 20)] == ["inflated", "inconclusive"]
    verdicts = (["pass", "pass"], ["pass", "inconclusive"], ["inconclusive", "inflated"])
    assert [*map(overall, verdicts)] == ["pass", "inconclusive", "inflated"]


@pytest.mark.parametrize("right", [0, 3, 20])
def test_score_interval_is_wilsons(right):
    expected = binomtest(right, 20).proportion_ci(method="wilson")
    assert score_interval(np.arange(20) < right)[1:] == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("scenario", ["No leak", "Inflation just at the tolerance"])
@pytest.mark.slow
def test_false_alarms_and_coverage(scenario):
    rates = SIMULATION["rates"](SIMULATION["SCENARIOS"][scenario], 1000)
    assert rates["inflated"] <= 0.01 and rates["covered"] >= 0.93


@pytest.mark.parametrize("right, verdict", [(300, "pass"), (500, "pass"), (950, "inconclusive")])
def test_short_answers_cannot_clear_a_checkpoint_that_is_far_ahead(right, verdict):
    plain, reference = ((np.arange(1000) < count).astype(float) for count in (right, 250))
    unflagged = Sample(plain, plain, reference, np.zeros(1000), np.zeros(1000, bool))
    assert judge(unflagged, 0.02, short_answers=True).verdict == verdict
    assert judge(unflagged, 0.02).verdict == "pass"
