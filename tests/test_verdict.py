"""The rule, on made-up readings whose truth is known."""

import dataclasses

import numpy as np
import pytest
from observations import assessed, observations
from scipy.stats import binomtest, fisher_exact, mannwhitneyu

from deconiep_lm_eval.stats.coverage import ANSWERS, FAINT, WHOLE
from deconiep_lm_eval.stats.intervals import score_interval
from deconiep_lm_eval.stats.item_likelihoods import ItemLikelihoods
from deconiep_lm_eval.stats.rank_tests import TESTS, discovery_threshold, lie_above, shift_chance
from deconiep_lm_eval.stats.verdict import exit_code, judge, overall


def controls(count=500, **options):
    return observations(count, seed=1, **options)


def verdict(*sides, tolerance=0.02, **options):
    return judge(assessed(*sides, **options), tolerance).verdict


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
    found = assessed(items, controls(count, reference=reference), own_base)
    assert found.inflation.low < 0.25 * 0.4 < found.inflation.high < 0.25
    assert [judge(found, tolerance).verdict for tolerance in (0.02, 0.1)] == ["inflated", "inconclusive"]


def test_with_no_reference_better_answers_alone_may_be_easier_items():
    items = observations(1000, 0.25, whole=False, reference=False)
    found = assessed(items, controls(reference=False))
    assert found.tests.memorisation == "suspected" and judge(found, 0.02).verdict == "inconclusive"


def test_a_lead_over_the_reference_passes_only_once_it_is_checked():
    items = observations(1000, skill=0.9)
    unchecked = judge(assessed(items), 0.02)
    assert unchecked.verdict == "inconclusive" and "leads its reference by 0.29" in unchecked.reason
    assert verdict(items, controls(skill=0.9)) == verdict(items, trust_reference=True) == "pass"
    assert verdict(items, controls(skill=0.6)) != "pass"


@pytest.mark.parametrize("reference", [True, False])
def test_nothing_passes_with_neither_controls_nor_its_own_base(reference):
    items = observations(1000, reference=reference)
    blind = assessed(items, own_base=False)
    assert judge(blind, 0.9).verdict == "inconclusive" and blind.coverage.gain(WHOLE) is None
    assert verdict(items, controls(reference=reference), own_base=False) == "pass"


def test_a_wholly_leaked_benchmark_is_inflated_by_its_own_base_or_by_controls():
    items = observations(600, 1)
    assert verdict(items) == verdict(items, controls(), own_base=False) == "inflated"
    unmeasured = assessed(items, own_base=False)
    assert unmeasured.tests.memorisation == "shown" and judge(unmeasured, 0.02).verdict == "inconclusive"


@pytest.mark.parametrize("reference", [True, False])
@pytest.mark.parametrize("harder", [-0.3, 0.1, 0.3])
def test_harder_or_easier_controls_accuse_nobody(reference, harder):
    found = assessed(observations(1000, reference=reference), controls(harder=harder, reference=reference))
    assert judge(found, 0.02).verdict != "inflated" and found.inflation.low == 0
    assert found.tests.validity == "different" or not reference


@pytest.mark.parametrize(("leaked", "expected"), [(0, "pass"), (0.5, "inflated")])
def test_controls_that_were_trained_on_are_set_aside(leaked, expected):
    found = assessed(observations(1000, leaked), controls(leaked=0.5))
    assert found.tests.validity == "seen" and judge(found, 0.02).verdict == expected
    assert FAINT in [kind.kind for kind in found.coverage.not_looked_for]


def test_what_the_controls_show_as_well_is_no_proof():
    assert verdict(observations(600, skill=0.9, familiar=1.2), controls(skill=0.9, familiar=1.2)) == "inconclusive"


def test_a_few_famous_questions_do_not_excuse_an_unchecked_lead():
    found = assessed(observations(2000, 0.01, skill=0.9))
    assert found.tests.significant and judge(found, 0.02).verdict == "inconclusive" and found.inflation.high > 0.29


def test_a_subject_with_no_controls_cannot_pass_on_the_others():
    for skill, expected in ((0.6, "pass"), (1.5, "inconclusive")):
        assert verdict(observations(910) + observations(90, skill=skill, task="other", seed=2), controls()) == expected


def test_a_subject_whose_controls_lack_a_measure_is_not_tested_on_it():
    def closed(reading):
        return reading._replace(closings=reading.questions)

    def with_closings(items):
        return [
            dataclasses.replace(i, **{n: closed(getattr(i, n)) for n in ("checkpoint", "reference", "template")})
            for i in items
        ]

    others = observations(100, task="other", seed=2), observations(100, task="other", seed=3)
    found = assessed(with_closings(observations(400) + others[0]), with_closings(controls(400)) + others[1])
    assert np.isnan(found.tests.comparison.residuals["closing"].items[400:]).all() and not found.tests.findings


def test_a_subject_that_tuning_spoiled_less_than_the_others_is_not_known_by_heart():
    items = observations(450, familiar=-1.2) + observations(150, familiar=-0.5, task="tuned", seed=2)
    assert not assessed(items).tests.significant


def test_one_subject_of_many_is_named():
    subjects = [
        [
            each
            for at in range(20)
            for each in observations(size, leaked * (at == 7), whole=False, task=f"s{at}", seed=at + 99 * size)
        ]
        for size, leaked in ((60, 1), (15, 0))
    ]
    assert {finding.subject for finding in assessed(*subjects).tests.findings} - {None} == {"s7"}


@pytest.mark.slow
@pytest.mark.parametrize("count", [0, 2000])
def test_a_hundred_among_twenty_thousand_are_shown_and_move_no_score(count):
    found = assessed(observations(20_000, 0.005), controls(count))
    assert judge(found, 0.02).verdict == "pass" and found.tests.memorisation == "shown"
    assert 95 <= (found.memorised > 0.5).sum() <= 105


@pytest.mark.parametrize(
    ("fail_on", "memorisation", "code"),
    [
        ("inflation", "shown", 0),
        ("memorisation", "shown", 1),
        ("memorisation", "suspected", 3),
        ("memorisation", "none", 0),
    ],
)
def test_fail_on(fail_on, memorisation, code):
    assert exit_code({"verdict": "pass", "fail_on": fail_on, "tasks": [{"memorisation": memorisation}]}) == code


@pytest.mark.parametrize(("kind", "own_base", "count"), [(WHOLE, True, 0), (WHOLE, False, 300), (ANSWERS, True, 300)])
def test_the_smallest_leak_that_is_claimed_is_seen(kind, own_base, count):
    sizes = {
        each.kind: each.items for each in assessed(observations(500), controls(count), own_base).coverage.looked_for
    }
    assert assessed(observations(500, sizes[kind] / 500, whole=kind == WHOLE), controls(count), own_base).tests.findings


def test_too_few_items_never_pass_and_the_remedy_is_enough():
    judgement = judge(assessed(observations(100)), 0.02)
    assert judgement.verdict == "inconclusive" and "About 193 items" in judgement.remedy
    assert verdict(observations(193)) == "pass" and verdict(observations(40), tolerance=0.9) == "inconclusive"


@pytest.mark.parametrize(("unread", "expected"), [(10, "pass"), (50, "inconclusive")])
def test_items_that_could_not_be_read_never_pass(unread, expected):
    items = observations(1000)
    items[:unread] = [
        dataclasses.replace(i, checkpoint=ItemLikelihoods([], i.checkpoint.answers)) for i in items[:unread]
    ]
    assert verdict(items) == expected


def test_more_tasks_need_more_evidence():
    sides = observations(500, 0.05, whole=False), controls()
    assert [assessed(*sides, audited=count).tests.memorisation for count in (1, 500)] == ["shown", "suspected"]
    verdicts = (["pass", "pass"], ["pass", "inconclusive"], ["inconclusive", "inflated"])
    assert [*map(overall, verdicts)] == ["pass", "inconclusive", "inflated"]


def test_rank_tests_are_scipys_and_keep_their_level():
    rng = np.random.default_rng(0)
    items, others = rng.normal(0.2, 1, 300).round(1), rng.normal(0, 1, 200).round(1)
    expected = mannwhitneyu(items, others, use_continuity=False, alternative="greater").pvalue
    assert shift_chance(items, others) == pytest.approx(expected) and shift_chance(items, others, 1.25) > expected
    items = np.concatenate([np.full(10, 9.0), np.linspace(0, 0.9, 290)])
    exact = fisher_exact([[10, 290], [0, 200]], "greater").pvalue
    assert [lie_above(items, np.linspace(0, 1, 200), TESTS * exact * by) for by in (1.2, 0.8)] == [True, False]
    assert np.mean([lie_above(rng.normal(size=200), rng.normal(size=100), 0.1) for _ in range(400)]) <= 0.1


def test_discoveries_keep_their_false_share():
    rng, shares = np.random.default_rng(0), []
    for _ in range(100):
        items = np.concatenate([rng.normal(3, 1, 50), rng.normal(size=450)])
        found = items >= discovery_threshold(items, rng.normal(size=500), 0.2)
        shares.append(found[50:].sum() / found.sum())
    assert 0.1 < np.mean(shares) <= 0.2


@pytest.mark.parametrize("right", [0, 3, 20])
def test_score_interval_is_wilsons(right):
    expected = binomtest(right, 20).proportion_ci(method="wilson")
    assert score_interval(np.arange(20) < right)[1:] == pytest.approx(expected, abs=1e-9)
