"""The rule, on made-up log-likelihoods whose truth is known."""

import dataclasses

import numpy as np
import pytest
from deconiep_lm_eval.stats.regression import LinearFit
from observations import evidence_of, observations
from scipy.stats import binomtest, fisher_exact, mannwhitneyu

from deconiep_lm_eval.reports.wording import explanation
from deconiep_lm_eval.stats.coverage import LeakKind
from deconiep_lm_eval.stats.intervals import score_interval
from deconiep_lm_eval.stats.likelihoods import ItemLikelihoods
from deconiep_lm_eval.stats.memorisation import MemorisationTests
from deconiep_lm_eval.stats.rank_tests import (
    TESTS,
    discovery_threshold,
    fisher_p_value,
    mann_whitney_p_value,
    significantly_higher,
)
from deconiep_lm_eval.stats.reference_check import Doubt
from deconiep_lm_eval.stats.verdict import Criteria, Reason, judge, overall


def controls(count=500, **options):
    return observations(count, seed=1, **options)


def verdict(*sides, **options):
    return evidence_of(*sides, **options).judgement.verdict


@pytest.mark.parametrize(
    ("reference", "own_base", "count", "whole"),
    [
        *[(True, own_base, count, True) for own_base in (True, False) for count in (500, 0)],
        *[(False, False, count, True) for count in (500, 0)],
        *[(True, own_base, 500, False) for own_base in (True, False)],
    ],
)
def test_a_planted_gain_is_found_and_measured(reference, own_base, count, whole):
    items = observations(1000, 0.25, whole=whole, reference=reference)
    evidence = evidence_of(items, controls(count, reference=reference), own_base)
    assert evidence.inflation.low < 0.25 * 0.4 < evidence.inflation.high < 0.25
    assert [judge(evidence.judgement.grounds, Criteria(tolerance)).verdict for tolerance in (0.02, 0.1)] == [
        "inflated",
        "inconclusive",
    ]


def test_with_no_reference_better_answers_alone_may_be_easier_items():
    items = observations(1000, 0.25, whole=False, reference=False)
    evidence = evidence_of(items, controls(reference=False))
    assert evidence.memorisation == "suspected" and evidence.judgement.verdict == "inconclusive"


def test_a_lead_over_the_reference_passes_only_once_it_is_checked():
    items = observations(1000, skill=0.9)
    unchecked = evidence_of(items).judgement
    assert unchecked.verdict == "inconclusive" and "leads its reference by 0.29" in explanation(unchecked)[0]
    assert verdict(items, controls(skill=0.9)) == verdict(items, trust_reference=True) == "pass"
    assert verdict(items, controls(skill=0.6)) != "pass"


@pytest.mark.parametrize("reference", [True, False])
def test_nothing_passes_with_neither_controls_nor_its_own_base(reference):
    items = observations(1000, reference=reference)
    blind = evidence_of(items, own_base=False)
    assert (
        judge(blind.judgement.grounds, Criteria(0.9)).verdict == "inconclusive"
        and blind.coverage.gain(LeakKind.WHOLE) is None
    )
    assert verdict(items, controls(reference=reference), own_base=False) == "pass"


def test_a_wholly_leaked_benchmark_is_inflated_by_its_own_base_or_by_controls():
    items = observations(600, 1)
    assert verdict(items) == verdict(items, controls(), own_base=False) == "inflated"
    unmeasured = evidence_of(items, own_base=False)
    assert unmeasured.memorisation == "shown" and unmeasured.judgement.verdict == "inconclusive"


@pytest.mark.parametrize("reference", [True, False])
@pytest.mark.parametrize("harder", [-0.3, 0.1, 0.3])
def test_harder_or_easier_controls_accuse_nobody(reference, harder):
    evidence = evidence_of(observations(1000, reference=reference), controls(harder=harder, reference=reference))
    assert evidence.judgement.verdict != "inflated" and evidence.inflation.low == 0
    assert evidence.judgement.grounds.validity == "different" or not reference


@pytest.mark.parametrize(("leaked", "expected"), [(0, "pass"), (0.5, "inflated")])
def test_controls_that_were_trained_on_are_set_aside(leaked, expected):
    evidence = evidence_of(observations(1000, leaked), controls(leaked=0.5))
    assert evidence.judgement.grounds.validity == "seen" and evidence.judgement.verdict == expected
    assert LeakKind.FAINT not in evidence.coverage.limits


def test_what_the_controls_show_as_well_is_not_significant():
    assert verdict(observations(600, skill=0.9, familiar=1.2), controls(skill=0.9, familiar=1.2)) == "inconclusive"


def test_a_few_famous_questions_do_not_excuse_an_unchecked_lead():
    evidence = evidence_of(observations(2000, 0.01, skill=0.9))
    assert (
        evidence.judgement.grounds.is_significant
        and evidence.judgement.verdict == "inconclusive"
        and evidence.inflation.high > 0.29
    )


def test_a_subject_with_no_controls_cannot_pass_on_the_others():
    for skill, expected in ((0.6, "pass"), (1.5, "inconclusive")):
        assert verdict(observations(910) + observations(90, skill=skill, task="other", seed=2), controls()) == expected


def test_a_subject_whose_controls_lack_a_measure_is_not_tested_on_it():
    def closed(likelihoods):
        return likelihoods._replace(closings=likelihoods.questions)

    def with_closings(items):
        return [
            dataclasses.replace(i, **{n: closed(getattr(i, n)) for n in ("checkpoint", "reference", "template")})
            for i in items
        ]

    others = observations(100, task="other", seed=2), observations(100, task="other", seed=3)
    tests = MemorisationTests(
        with_closings(observations(400) + others[0]), with_closings(controls(400)) + others[1], True
    )
    assert np.isnan(tests.control_tests.residuals["closing"].items[400:]).all() and not tests.findings


def test_a_subject_that_tuning_spoiled_less_than_the_others_is_not_known_by_heart():
    items = observations(450, familiar=-1.2) + observations(150, familiar=-0.5, task="tuned", seed=2)
    assert not evidence_of(items).judgement.grounds.is_significant


def test_one_subject_of_many_is_named():
    subjects = [
        [
            item
            for number in range(20)
            for item in observations(
                size, leaked * (number == 7), whole=False, task=f"s{number}", seed=number + 99 * size
            )
        ]
        for size, leaked in ((60, 1), (15, 0))
    ]
    assert {finding.subject for finding in evidence_of(*subjects).findings} - {None} == {"s7"}


@pytest.mark.slow
@pytest.mark.parametrize("count", [0, 2000])
def test_a_hundred_among_twenty_thousand_are_shown_and_move_no_score(count):
    evidence = evidence_of(items := observations(20_000, 0.005), controls(count))
    assert evidence.judgement.verdict == "pass" and evidence.memorisation == "shown"
    assert 95 <= sum(evidence.gate.probability(item.familiarity) > 0.5 for item in items) <= 105


@pytest.mark.parametrize(
    ("leaked", "trusted", "reason"),
    [(0, False, Reason.DOUBTFUL_LINEAGE), (0, True, Reason.WITHIN_TOLERANCE), (0.5, False, Reason.EXCEEDS_TOLERANCE)],
)
def test_a_doubtful_lineage_takes_away_a_pass_and_nothing_else(leaked, trusted, reason):
    evidence = evidence_of(observations(500, leaked), trust_reference=trusted, lineage_doubt=Doubt.BASE_NOT_FOUND)
    assert evidence.judgement.reason is reason
    assert (evidence.judgement.doubt is Doubt.BASE_NOT_FOUND) == (reason is Reason.DOUBTFUL_LINEAGE)


@pytest.mark.parametrize(
    ("kind", "own_base", "count"),
    [(LeakKind.WHOLE, True, 0), (LeakKind.WHOLE, False, 300), (LeakKind.ANSWERS, True, 300)],
)
def test_the_smallest_leak_that_is_claimed_is_seen(kind, own_base, count):
    limits = evidence_of(observations(500), controls(count), own_base).coverage.limits
    assert evidence_of(
        observations(500, limits[kind].items / 500, whole=kind == LeakKind.WHOLE), controls(count), own_base
    ).findings


def test_too_few_items_never_pass_and_the_remedy_is_enough():
    judgement = evidence_of(observations(100)).judgement
    assert judgement.verdict == "inconclusive" and "About 193 items" in explanation(judgement)[1]
    assert verdict(observations(193)) == "pass" and verdict(observations(40), tolerance=0.9) == "inconclusive"


@pytest.mark.parametrize(("unscored", "expected"), [(10, "pass"), (50, "inconclusive")])
def test_items_that_could_not_be_scored_never_pass(unscored, expected):
    items = observations(1000)
    items[:unscored] = [
        dataclasses.replace(i, checkpoint=ItemLikelihoods([], i.checkpoint.answers)) for i in items[:unscored]
    ]
    assert verdict(items) == expected


def test_more_tasks_need_more_evidence():
    sides = observations(500, 0.05, whole=False), controls()
    assert [evidence_of(*sides, tasks_audited=count).memorisation for count in (1, 500)] == ["shown", "suspected"]
    verdicts = (["pass", "pass"], ["pass", "inconclusive"], ["inconclusive", "inflated"])
    assert [*map(overall, verdicts)] == ["pass", "inconclusive", "inflated"]


def test_rank_tests_are_scipys_and_keep_their_level():
    rng = np.random.default_rng(0)
    items, others = rng.normal(0.2, 1, 300).round(1), rng.normal(0, 1, 200).round(1)
    expected = mannwhitneyu(items, others, use_continuity=False, alternative="greater").pvalue
    assert (
        mann_whitney_p_value(items, others) == pytest.approx(expected)
        and mann_whitney_p_value(items, others, 1.25) > expected
    )
    items = np.concatenate([np.full(10, 9.0), np.linspace(0, 0.9, 290)])
    exact = fisher_exact([[10, 290], [0, 200]], "greater").pvalue
    assert [significantly_higher(items, np.linspace(0, 1, 200), TESTS * exact * by) for by in (1.2, 0.8)] == [
        True,
        False,
    ]
    assert np.mean([significantly_higher(rng.normal(size=200), rng.normal(size=100), 0.1) for _ in range(400)]) <= 0.1


@pytest.mark.parametrize("high", [0, 30, 150])
def test_fishers_p_value_is_exact_far_in_the_tail(high):
    expected = fisher_exact([[high, 300 - high], [2, 198]], "greater").pvalue
    assert fisher_p_value(np.arange(300) < high, np.arange(200) < 2, 1) == pytest.approx(expected, rel=1e-8, abs=0)


def test_a_predictor_that_nearly_repeats_another_changes_no_fit():
    rng = np.random.default_rng(0)
    x, y, weights = rng.normal(size=(50, 2)), rng.normal(size=50), rng.uniform(size=50)
    repeated = np.column_stack([x, x[:, 0] + rng.normal(0, 1e-10, 50)])
    fit, expected = LinearFit.of(repeated, y, weights), LinearFit.of(x, y, weights)
    assert repeated @ fit.coefficients == pytest.approx(x @ expected.coefficients)
    assert fit.leverages == pytest.approx(expected.leverages) and fit.sensitivity @ y == pytest.approx(fit.coefficients)


def test_discoveries_keep_their_false_discovery_rate():
    rng, shares = np.random.default_rng(0), []
    for _ in range(100):
        items = np.concatenate([rng.normal(3, 1, 50), rng.normal(size=450)])
        selected = items >= discovery_threshold(items, rng.normal(size=500), 0.2)
        shares.append(selected[50:].sum() / selected.sum())
    assert 0.1 < np.mean(shares) <= 0.2


@pytest.mark.parametrize("right", [0, 3, 20])
def test_score_interval_is_wilsons(right):
    expected = binomtest(right, 20).proportion_ci(method="wilson")
    assert score_interval(np.arange(20) < right)[1:] == pytest.approx(expected, abs=1e-9)
