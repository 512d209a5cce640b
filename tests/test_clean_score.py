"""The one score of a task: the plain one, δ's once a placebo has checked it, the estimate, or a range."""

import json

import pytest
from harness_runs import STOCK
from observations import evidence_of, observations

from deconiep_lm_eval import AuditSettings, audit, read_report
from deconiep_lm_eval.stats.clean_score import DeltaScore, clean_score, fault_of
from deconiep_lm_eval.stats.intervals import Estimate, Interval
from deconiep_lm_eval.stats.reference_check import Doubt


def clean(*sides, **options):
    evidence = evidence_of(*sides, **options)
    return clean_score(evidence.judgement, evidence.plain), evidence.plain


def test_a_pass_has_its_plain_score_exactly():
    score, plain = clean(observations(500, skill=0.8), observations(500, skill=0.8, seed=1))
    assert score == (*plain, "plain")


def test_a_leak_into_a_skilled_model_is_estimated_at_its_skill():
    score, _ = clean(observations(1000, 0.5, skill=0.8), observations(1000, skill=0.8, seed=1))
    assert score.method == "estimate" and score.value == pytest.approx(0.8, abs=0.03)


@pytest.mark.parametrize(
    ("items", "options"),
    [
        ({"leaked": 0.5, "whole": False}, {}),
        ({"leaked": 1}, {}),
        ({"skill": 0.9}, {"own_base": False}),
    ],
    ids=["unchecked lead", "all by heart", "blind"],
)
def test_what_is_not_measured_is_a_range_that_holds_the_truth(items, options):
    score, _ = clean(observations(600, **items), **options)
    assert score.value is None and score.low <= items.get("skill", 0.6) <= score.high


def test_nothing_bounds_a_leak_that_the_reference_may_share():
    assert clean(observations(500), lineage_doubt=Doubt.BASE_NOT_FOUND)[0][:2] == (None, 0)


@pytest.mark.parametrize(
    ("drop", "lost", "fault"),
    [
        (0.2, Estimate(0.01, 0.01), None),
        (0.2, Estimate(0.1, 0.01), "placebo"),
        (0.2, Estimate(-0.1, 0.01), "placebo"),
        (0.2, None, "unchecked"),
        (0.5, Estimate(0, 0.01), "estimate"),
        (0.0, Estimate(0, 0.01), "estimate"),
    ],
)
def test_a_correction_that_fails_its_check_is_not_the_score(drop, lost, fault):
    evidence = evidence_of(observations(1000, 0.5), observations(500, seed=1))
    score = evidence.plain.value - drop
    delta = DeltaScore(Interval(score, score - 0.03, score + 0.03), Interval(drop, drop, drop), lost)
    assert fault_of(delta, evidence.judgement) == fault
    assert clean_score(evidence.judgement, evidence.plain, delta).method == ("estimate" if fault else "delta")


@pytest.mark.parametrize(("loss", "fault"), [(0.1, None), (0.3, "placebo")])
def test_a_calibrated_correction_must_still_keep_most_of_the_skill(loss, fault):
    evidence, score = evidence_of(observations(1000, 0.5), observations(500, seed=1)), Interval(0.6, 0.57, 0.63)
    delta = DeltaScore(score, Interval(0.2, 0.2, 0.2), Estimate(0, 0.01), False, Estimate(loss, 0.02), 0.6)
    assert fault_of(delta, evidence.judgement) == fault


def test_delta_gives_the_score_where_its_placebo_loses_nothing(leaks):
    (task,) = read_report(leaks.audited("whole")).tasks
    assert task.clean.method == "delta" and task.clean.value == task.decontaminated.value
    assert task.inflation.value == pytest.approx(task.plain.value - task.clean.value)
    assert task.placebo.items >= 90 and task.placebo.loss.low < 0 < task.placebo.loss.high


def test_a_metric_of_probabilities_gets_the_estimate(leaks, tmp_path):
    rows = [
        row | {"mc2_targets": {"choices": row["choices"], "labels": [at == row["answer"] for at in range(4)]}}
        for row in leaks.rows
    ]
    data = {
        "dataset_path": "json",
        "dataset_name": None,
        "dataset_kwargs": {"data_files": {"validation": leaks.write("mc2.jsonl", rows)}},
    }
    asked = {"include": str(STOCK / "truthfulqa/truthfulqa_mc2.yaml"), "doc_to_text": "Question: {{question}}\nAnswer:"}
    (tmp_path / "own.yaml").write_text(json.dumps({"task": "own_mc2", "tag": []} | data | asked))
    models = {"model": leaks.model("whole"), "reference": leaks.model("base")}
    (task,) = audit(AuditSettings(**models, tasks="own_mc2", include_path=str(tmp_path), out=tmp_path / "out")).tasks
    assert (task.verdict, task.clean.method, task.decontaminated) == ("inflated", "estimate", None)
    assert "probabilities" in task.disagreement and task.clean.value == pytest.approx(0.25, abs=0.08)
