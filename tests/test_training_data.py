"""The training data in an audit: the rule on made-up scores, and then whole audits of tiny models."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tiny
from harness_runs import evaluate
from leaks import WORDS
from observations import evidence_of, observations

from deconiep_lm_eval import (
    AuditSettings,
    DeconIEPError,
    DeconIEPLM,
    LeaderboardSettings,
    ScanSettings,
    audit,
    dry_run,
    scan,
)
from deconiep_lm_eval.stats import evidence
from deconiep_lm_eval.stats.clean_score import clean_score
from deconiep_lm_eval.stats.item_scores import Exposure
from deconiep_lm_eval.stats.reference_check import Doubt
from deconiep_lm_eval.stats.verdict import Reason

OTHER = "Please write a short poem about a lamp in a lighthouse."


def with_data(items, matched=0.0, *controls, unsearched=0.0, is_complete=True, **options):
    """The data holds the first share of the items, as the first share leaked."""
    alone, place = evidence_of(items, *controls, **options), np.arange(len(items)) / len(items)
    exposure = Exposure(place < matched, place >= 1 - unsearched, is_complete)
    return evidence.test(replace(alone.scores, exposure=exposure), alone.criteria)


@pytest.mark.parametrize("count", [30, 3000])
def test_clean_data_clears_a_skilled_model_that_has_no_controls(count):
    items = observations(count, skill=0.9)
    assert evidence_of(items).judgement.verdict == "inconclusive"
    found = with_data(items)
    assert found.judgement.reason is Reason.CLEAN_DATA and found.judgement.inflation == (0, 0, 0)
    assert clean_score(found.judgement, found.plain) == (*found.plain, "plain")


@pytest.mark.parametrize(
    "options",
    [{"is_complete": False}, {"own_base": False}, {"lineage_doubt": Doubt.BASE_NOT_FOUND}, {"unsearched": 0.05}],
    ids=str,
)
def test_data_clears_nothing_for_want_of_looking(options):
    assert with_data(observations(500, skill=0.9), **options).judgement.verdict == "inconclusive"


@pytest.mark.parametrize("matched", [0, 0.01])
def test_the_models_own_evidence_overrules_a_clean_scan(matched):
    items = observations(600, leaked=0.4)
    found, alone = with_data(items, matched), evidence_of(items)
    assert found.judgement.reason is Reason.EXCEEDS_TOLERANCE and found.judgement.inflation == alone.inflation
    assert with_data(observations(600, leaked=0.03, skill=0.9), matched).judgement.verdict != "pass"


@pytest.mark.parametrize(("count", "skill"), [(30, 0.3), (2000, 0.8)])
def test_leaked_answers_that_only_the_data_shows_are_measured(count, skill):
    items = observations(count, leaked=0.4, skill=skill, whole=False)
    assert evidence_of(items).judgement.verdict == "inconclusive"
    found = with_data(items, 0.4)
    clean = clean_score(found.judgement, found.plain)
    assert found.judgement.reason is Reason.IN_THE_DATA and clean.method == "estimate"
    truth = np.mean([item.is_right for item in observations(count, skill=skill)])
    assert clean.low < truth < clean.high and clean.value == pytest.approx(truth, abs=1 / count**0.5)


def test_matches_that_gain_nothing_accuse_nobody():
    items = observations(2000, skill=0.8)
    assert with_data(items, 0.03).judgement.reason is Reason.CLEAN_DATA
    assert with_data(observations(100, skill=0.8), 0.5).judgement.reason is Reason.MATCHES_MAY_GAIN


def test_a_pass_by_controls_does_not_stand_against_matches_that_may_gain():
    items, controls = observations(500, skill=0.8), observations(500, skill=0.8, seed=1)
    assert evidence_of(items, controls).judgement.verdict == "pass"
    assert with_data(items, 1.0, controls).judgement.reason is Reason.MATCHES_MAY_GAIN


def test_data_that_holds_every_item_leaves_only_a_range():
    found = with_data(observations(500, leaked=1, skill=0.8, whole=False), 1.0)
    clean = clean_score(found.judgement, found.plain)
    assert found.judgement.reason is Reason.MOST_IN_THE_DATA and clean.value is None and clean.low < 0.8 < clean.high


def test_unmatched_items_that_look_seen_are_no_controls():
    found = with_data(observations(600, leaked=0.5), 0.25)
    assert (found.data.validity, found.data.gain) == ("seen", None) and found.judgement.inflation.value > 0.15


def test_an_easy_subject_in_the_data_is_not_taken_for_a_gain():
    easy = observations(100, skill=0.95, task="easy")
    rest = [
        item for n, skill in enumerate((0.5, 0.7, 0.9)) for item in observations(100, skill=skill, task=f"{n}", seed=n)
    ]
    assert with_data(easy + rest, 0.25).judgement.verdict == "inconclusive"


@pytest.fixture(scope="module")
def flags(leaks, tmp_path_factory):
    model = tiny.save_embedding_model(tmp_path_factory.mktemp("embedding"), [*WORDS, OTHER])
    return {"reference": leaks.model("base"), "tasks": leaks.file, "embedding_model": model}


def as_data(leaks, name, rows):
    """These items, among other rows. Other items of theirs would not do, since all have the same few words."""
    pairs = [(row["question"], row["choices"][row["answer"]]) for row in rows] + [(OTHER, "")] * 9
    return leaks.write(name, [{"prompt": prompt, "response": response} for prompt, response in pairs])


@pytest.mark.slow
def test_matches_are_the_gates_known_leaks_and_each_file_has_its_gain(leaks, flags, tmp_path):
    parts = {"most.jsonl": leaks.leaked[:75], "rest.jsonl": leaks.leaked[75:], "none.jsonl": []}
    files = [as_data(leaks, name, rows) for name, rows in parts.items()]
    report = audit(AuditSettings(model=leaks.model("answer"), training_data=files, out=tmp_path, **flags))
    (task,), found = report.tasks, report.tasks[0].training_data
    assert (task.verdict, found.matched, found.with_answer, task.perturbed) == ("inflated", 100, 100, 100)
    assert task.clean.method == "delta" and task.clean.value == pytest.approx(0.25, abs=0.08)
    assert [(each.file, each.items) for each in found.files] == [(files[0], 75), (files[1], 25)]
    assert sum(each.gain for each in found.files) == pytest.approx(found.gain.value)
    assert found.matched_score.low > found.unmatched_score.high
    assert found.flagged_only == sum(not item.in_the_data for item in task.flagged) < 15
    assert report.training_data.files[0].hash == hashlib.sha256(Path(files[0]).read_bytes()).hexdigest()
    assert "most.jsonl" in (tmp_path / "report.html").read_text() and (tmp_path / "scan" / "scan.html").exists()
    assert all(file in report.command for file in files)
    lm = DeconIEPLM(leaks.model("answer"), tmp_path / task.generator, batch_size=16)
    results = evaluate(lm, {}, ["deconiep_file"], {"file": leaks.file})
    assert results["config"]["deconiep"]["gate"]["opened"] == 100
    assert results["results"]["deconiep_file"]["acc,none"] == pytest.approx(task.clean.value, abs=0.01)


def test_a_finished_scan_clears_thirty_items_and_the_report_says_on_what(leaks, flags, tmp_path, cli):
    of_the_scan = {name: flags[name] for name in ("tasks", "embedding_model")}
    scan(ScanSettings(training_data=as_data(leaks, "clean.jsonl", []), out=tmp_path / "scan", **of_the_scan))
    settings = AuditSettings(model=leaks.model("clean"), limit=30, out=tmp_path / "audit", **flags)
    assert "cannot pass" in dry_run(settings) and audit(settings).verdict == "inconclusive"
    settings = replace(settings, training_data=[tmp_path / "scan"])
    report = audit(settings)
    assert "can pass if" in dry_run(settings) and report.verdict == "pass"
    assert "rests on that data being all" in report.tasks[0].reason and report.training_data.files[0].rows == 9
    assert audit(replace(settings, training_data=leaks.write("empty.jsonl", []))).verdict == "inconclusive"
    with pytest.raises(DeconIEPError, match="did not look for 30 items"):
        audit(replace(settings, tasks=leaks.controls, overwrite=True))
    with pytest.raises(DeconIEPError, match="alone"):
        audit(replace(settings, training_data=[tmp_path / "scan", leaks.controls]))
    Path(as_data(leaks, "later.jsonl", leaks.rows[:30])).rename(tmp_path / "scan" / "later.jsonl")
    assert audit(settings).tasks[0].training_data.matched == 30


def test_a_scan_with_no_rewordings_clears_nothing_and_a_private_one_leaves_no_text(leaks, flags, tmp_path):
    data = as_data(leaks, "one.jsonl", [leaks.rows[100]])
    more = {"training_data": [data], "rewordings": "never", "private": True, "limit": 30}
    report = audit(AuditSettings(model=leaks.model("clean"), out=tmp_path, **flags, **more))
    assert report.verdict == "inconclusive" and "did not look for rewordings" in report.tasks[0].reason
    assert not any(leaks.rows[100]["question"] in file.read_text() for file in tmp_path.rglob("*.*"))


def test_a_leaderboard_takes_no_scan(cli, leaks, tmp_path):
    assert not hasattr(LeaderboardSettings(models="any", tasks="any", out=tmp_path), "training_data")
    (tmp_path / "suite.yaml").write_text(json.dumps({"defaults": {"training_data": "scan"}, "tasks": [leaks.file]}))
    code, _, log = cli("leaderboard", "--models", "any", "--suite", tmp_path / "suite.yaml", "--out", tmp_path / "out")
    assert code == 2 and "training_data" in log
