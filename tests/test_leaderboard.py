import csv
import json
from pathlib import Path

import peft
import pytest
import tiny
import torch
from harness_runs import run
from leaks import HOSTILE
from lm_eval.models.huggingface import HFLM

from deconiep_lm_eval import DeconIEPError
from deconiep_lm_eval.auditing.report_file import read_report
from deconiep_lm_eval.leaderboards.entrants import Entrant, listed_entrants, published_entrants
from deconiep_lm_eval.leaderboards.standings import Standing, write_tables


def table(folder):
    with (folder / "leaderboard.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_goes_past_a_failure_reads_the_reference_once_and_resumes(cli, leaks, tmp_path, monkeypatch):
    models, loads, create = [leaks.model("clean"), "/no/such", leaks.model("whole")], [], HFLM._create_model

    def counting(self, pretrained, **arguments):
        loads.append(Path(pretrained).name)
        create(self, pretrained, **arguments)

    monkeypatch.setenv("DECONIEP_CACHE", str(tmp_path / "cold"))
    monkeypatch.setattr(HFLM, "_create_model", counting)
    words = ["leaderboard", "--models", ",".join(models), "--reference", leaks.model("base"), "--tasks", leaks.file]
    words += ["--limit", 60, "--tolerance", 0.1, "--out", tmp_path / "board"]
    assert cli(*words)[0] == 2 and loads.count("base") == 1
    first = table(tmp_path / "board")
    assert {row["model"]: row["verdict"] for row in first} == dict(
        zip(models, ["pass", "failed", "inflated"], strict=True)
    )
    loads.clear()
    assert cli(*words)[0] == 2 and not loads and table(tmp_path / "board") == first


@pytest.mark.slow
def test_adds_the_column_to_harness_results_and_leaves_them(bare_harness, cli, leaks, tmp_path):
    results, task = tmp_path / "results", ["--tasks", "deconiep_file", "--metadata", json.dumps({"file": leaks.file})]
    task += ["--limit", 20]
    run("lm_eval", "--model_args", f"pretrained={leaks.model('clean')}", "--device", "cpu", *task, "-o", results)
    (results / "results_broken.json").write_text("{")
    before = {file: file.read_bytes() for file in results.rglob("*.json")}
    words = ["leaderboard", "--results", results, "--reference", leaks.model("base"), *task, "--out"]
    code, _, log = cli(*words, tmp_path / "board")
    (row,) = table(tmp_path / "board")
    assert code == 0 and row["published"] == row["plain"] and "results_broken.json is left out" in log
    assert cli(*words, results / "board")[0] == 2
    assert {file: file.read_bytes() for file in results.rglob("*") if file.is_file()} == before


def test_ranks_change_and_names_stay_text(leaks, tmp_path):
    def standing(name, plain, decontaminated):
        report = read_report(leaks.audited("clean"))
        report["tasks"][0]["plain"]["value"], report["tasks"][0]["decontaminated"]["value"] = plain, decontaminated
        return Standing(name, report, None, {})

    failed = Standing("d", None, "@SUM(1)", {})
    write_tables(tmp_path, [standing("=1+1", 0.9, 0.4), failed, standing(HOSTILE, 0.6, 0.6), standing("c", 0.6, 0.6)])
    rows = table(tmp_path)
    expected = [(HOSTILE, "1", "1"), ("c", "1", "1"), ("'=1+1", "3", "-2"), ("d", "", "")]
    assert [(row["model"], row["rank"], row["rank_change"]) for row in rows] == expected
    assert rows[-1]["error"] == "'@SUM(1)" and "<script" not in (tmp_path / "leaderboard.html").read_text()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("models.txt", "\ufeff# Ours\r\na/one\r\n\r\n a/two \r\n"),
        ("models.csv", "Our models\n\nModel;Reference\na/one;\n;\na/two;\n"),
        ("models.json", '[{"model": "a/one"}, {"model": "a/two"}]'),
    ],
)
def test_lists_as_people_save_them(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert (
        listed_entrants(str(tmp_path / name)) == listed_entrants("a/one, a/two") == [Entrant("a/one"), Entrant("a/two")]
    )


def test_a_row_with_no_model_is_refused(tmp_path):
    (tmp_path / "models.csv").write_text("model,reference\na/one,a/base\n,a/base\n")
    with pytest.raises(DeconIEPError, match="the model is empty"):
        listed_entrants(str(tmp_path / "models.csv"))


def test_a_changed_adapter_is_audited_again(cli, leaks, tmp_path):
    (tmp_path / "models.csv").write_text(f"model,model_args\n{leaks.model('base')},peft={tmp_path / 'adapter'}\n")
    for count in (1, 2):
        torch.manual_seed(count)
        base = tiny.transformers.AutoModelForCausalLM.from_pretrained(leaks.model("base"))
        peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False)).save_pretrained(tmp_path / "adapter")
        cli("leaderboard", "--models", tmp_path / "models.csv", "--tasks", leaks.file, "--limit", 2, "--out", tmp_path)
        assert len(list(tmp_path.glob("audits/*/report.json"))) == count


def test_a_results_file_cannot_add_arguments(tmp_path):
    for number, revision in enumerate(["v1", "v2,trust_remote_code=True"]):
        record = {"config": {"model_args": {"pretrained": "a/one", "revision": revision}}, "results": {}}
        (tmp_path / f"results_{number}.json").write_text(json.dumps(record))
    assert published_entrants(tmp_path) == [Entrant("a/one", "revision=v1")]


@pytest.mark.parametrize(
    "given", [{"pretrained": "a/base", "lora_local_path": "tuned"}, "pretrained=a/base,lora_local_path=tuned"]
)
def test_an_adapter_that_vllm_scored_is_not_taken_for_its_base(tmp_path, given):
    record = {"config": {"model": "vllm", "model_args": given}, "results": {}}
    (tmp_path / "results_1.json").write_text(json.dumps(record))
    assert published_entrants(tmp_path) == [Entrant("a/base", "peft=tuned")]
