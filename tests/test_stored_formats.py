"""What a release wrote opens in every later one. The files in stored/ must never be regenerated."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from harness_runs import manager
from lm_eval.api.instance import Instance

from deconiep_lm_eval import DeconIEPLM, StudySettings, run_study
from deconiep_lm_eval.decontamination.gated import read_gate
from deconiep_lm_eval.decontamination.saved_generator import SavedGenerator
from deconiep_lm_eval.reports.report_file import read_report
from deconiep_lm_eval.stats.familiarity import Familiarity
from deconiep_lm_eval.stats.gate import Gate

STORED = Path(__file__).with_name("stored") / "v1"
EXPECTED = json.loads((STORED / "expected.json").read_text())


def test_generator_gives_the_same_delta():
    saved = SavedGenerator.from_pretrained(str(STORED / "generator"))
    delta = saved.provenance.zeta * saved.generator(torch.arange(96.0).view(3, 32).sin())
    torch.testing.assert_close(delta[:, :4], torch.tensor(EXPECTED["delta"]), atol=1e-6, rtol=0)
    assert (saved.provenance.reference, len(saved.provenance.trained_items)) == ("base", 10)
    assert read_gate(saved) is None


@pytest.mark.parametrize(("version", "reads_documents"), [("v2", False), ("v3", True)])
def test_gated_generator_opens_as_far_and_gives_the_same_deltas(version, reads_documents):
    folder = STORED.with_name(version)
    saved, expected = (
        SavedGenerator.from_pretrained(str(folder / "generator")),
        json.loads((folder / "expected.json").read_text()),
    )
    deltas = torch.stack([fold(torch.arange(192.0).view(3, 64).sin())[:, :4] for fold in saved.folds])
    torch.testing.assert_close(saved.provenance.zeta * deltas, torch.tensor(expected["deltas"]), atol=1e-7, rtol=0)
    gate = read_gate(saved)
    assert gate.reads_documents == reads_documents
    for familiarity, openness in expected["openness"]:
        assert gate.openness(Familiarity(familiarity)) == pytest.approx(openness)


def test_guided_generator_gives_the_same_deltas():
    folder = STORED.with_name("v4")
    saved, expected = SavedGenerator.from_pretrained(str(folder / "generator")), (folder / "expected.json").read_text()
    embeddings = torch.arange(192.0).view(3, 64).sin()
    deltas = torch.stack([fold(embeddings, guide=embeddings.flip(0).cos())[:, :8] for fold in saved.folds])
    torch.testing.assert_close(deltas, torch.tensor(json.loads(expected)["deltas"]), atol=1e-5, rtol=0)
    assert read_gate(saved).mixture and saved.provenance.training["checkpoint_files"]


def test_a_study_is_still_done_and_gives_the_same_rows(tmp_path):
    out = shutil.copytree(STORED / "study" / "out", tmp_path / "out")
    results = run_study(StudySettings(config=STORED / "study" / "study.yaml", out=out))
    expected = json.loads((STORED / "study" / "rows.json").read_text())
    for found, row in zip(results.rows, expected, strict=True):
        assert found["settings"] == row.pop("settings") and found["score_interval"] == pytest.approx(
            row.pop("score_interval")
        )
        assert {key: found[key] for key in row} == pytest.approx(row)
    assert not list(out.rglob("*.safetensors"))


def test_a_tuned_method_loads(model_folder):
    stored = json.loads((STORED / "study" / "eco.json").read_text())["settings"]
    lm = DeconIEPLM(pretrained=model_folder(), method="eco", tuned=STORED / "study" / "eco.json", device="cpu")
    doc = {"text": "The lamp is lit.\n\nWho has the lamp?"}
    (item,) = lm._scoring.checkpoint.items([Instance("loglikelihood", doc, (doc["text"], " Ann"), 0)])
    assert item.text.question == "Who has the lamp?"
    assert (lm._scoring.method.strength, list(lm._scoring.method.classifier)) == (
        stored["strength"],
        stored["classifier"],
    )


def test_a_tuned_gate_loads_whole(model_folder):
    file = STORED.with_name("v2") / "substitute.json"
    models = {"pretrained": model_folder(), "reference": model_folder(seed=1)}
    lm = DeconIEPLM(**models, method="substitute", tuned=file, device="cpu")
    record = Gate.from_record(lm._scoring.method.gate).record()
    assert json.loads(json.dumps(record)) == json.loads(file.read_text())["settings"]["gate"]


@pytest.mark.parametrize(
    ("version", "flagged", "score"),
    [("v1", 20, 0.175), ("v2", 10, 0.35), ("v3", 12, 0.2192233251023612), ("v4", 12, 0.2916666666666667)],
)
def test_report_opens_whole_and_exports(cli, tmp_path, version, flagged, score):
    file = STORED.with_name(version) / "report.json"
    report = read_report(file)
    assert report == json.loads(file.read_text()) and len(report["tasks"][0]["flagged"]) == flagged
    assert cli("export", file, "--format", "harness", "--out", tmp_path / "exported")[0] == 0
    (results,) = json.loads(next(tmp_path.rglob("results_*.json")).read_text())["results"].values()
    assert results["acc,none"] == score


@pytest.mark.parametrize("split", ["exact", "semantic", "domain"])
@pytest.mark.parametrize("splits", ["splits.json", None])
def test_splits_and_paraphrases_give_the_same_items(split, splits):
    metadata = {
        "file": STORED / "quiz.csv",
        "splits": splits and STORED / splits,
        "paraphrases": STORED / "paraphrases.jsonl",
    }
    (task,) = manager(metadata).load([f"deconiep_file_{split}"])["tasks"].values()
    assert [doc["question"] for doc in task.eval_docs] == EXPECTED[f"{split} of {splits}"]
