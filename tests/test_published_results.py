"""`leaderboard --results`, on files that the real harness wrote."""

import csv
import json

import pytest
from harness_runs import STOCK, evaluate
from lm_eval.loggers import EvaluationTracker

from deconiep_lm_eval import DeconIEPError, LeaderboardSettings, leaderboard
from deconiep_lm_eval.auditing import logged_answers
from deconiep_lm_eval.backends.hf_engine import HFEngine
from deconiep_lm_eval.leaderboards.entrants import Entrant
from deconiep_lm_eval.leaderboards.published import published_results


@pytest.fixture
def publish(benchmarks, tmp_path):
    def call(model, task, **flags):
        tracker = EvaluationTracker(output_path=str(tmp_path / "results"))
        folders = [STOCK / "arc", STOCK / "gsm8k"]
        results = evaluate(
            "hf", {"pretrained": model}, [task], {}, folders, evaluation_tracker=tracker, limit=6, **flags
        )
        samples = results.pop("samples")
        tracker.save_results_aggregated(results, samples)
        tracker.save_results_samples(task, samples[task])
        return results["results"][task]

    return call


def board(tmp_path, task, **flags):
    given = {"results": tmp_path / "results", "tasks": task, "limit": 6, "out": tmp_path / "board"} | flags
    (standing,) = leaderboard(LeaderboardSettings(**given))
    assert standing.error is None
    return standing


def logged(folder, key):
    return [json.loads(line)[key] for line in next(folder.rglob("samples_*.jsonl")).read_text().splitlines()]


def test_a_runs_prompts_are_taken_from_its_file(publish, model_folder, tmp_path):
    flags = {"num_fewshot": 2, "apply_chat_template": True, "fewshot_as_multiturn": False, "system_instruction": "Hm."}
    scores = publish(model_folder(chat=True), "arc_easy", **flags)
    (tmp_path / "results/results_broken.json").write_text("{")
    before = {file: file.read_bytes() for file in (tmp_path / "results").rglob("*.json*")}
    standing = board(tmp_path, "arc_easy", log_samples=True)
    assert logged(tmp_path / "board", "arguments") == logged(tmp_path / "results", "arguments")
    assert standing.mean("plain") == pytest.approx(scores["acc,none"]) and not standing.notes
    (row,) = csv.DictReader((tmp_path / "board/leaderboard.csv").read_text().splitlines())
    assert row["published"] == row["plain"]
    with pytest.raises(DeconIEPError, match="never written to"):
        board(tmp_path, "arc_easy", out=tmp_path / "results/board")
    assert before == {file: file.read_bytes() for file in (tmp_path / "results").rglob("*") if file.is_file()}


def test_a_typed_flag_overrides_a_runs_setting(cli, publish, model_folder, tmp_path):
    publish(model_folder(chat=True), "arc_easy", apply_chat_template=True)
    words = ["leaderboard", "--results", tmp_path / "results", "--tasks", "arc_easy", "--limit", 2]
    assert cli(*words, "--apply_chat_template", "false", "--out", tmp_path / "board")[0] == 0
    assert '"acc, 0-shot",' in (tmp_path / "board/leaderboard.csv").read_text()


def test_another_plain_score_is_a_warning_with_its_likely_cause(publish, model_folder, tmp_path, caplog):
    publish(model_folder(), "arc_easy", num_fewshot=2)
    file = next((tmp_path / "results").rglob("results_*.json"))
    record = json.loads(file.read_text())
    record["results"]["arc_easy"]["acc,none"] = 0.99
    file.write_text(json.dumps(record))
    (note,) = board(tmp_path, "arc_easy", num_fewshot=1, limit=4).notes
    assert "published one 0.990: it was on 6 items, and ours on 4; it had another num_fewshot" in note
    assert note in caplog.text and note in (tmp_path / "board/leaderboard.html").read_text()


@pytest.mark.parametrize(("change", "reused"), [(None, 4), ("settings", 0), ("weights", 0), ("ends", 0)])
def test_logged_generations_are_reused_where_they_match(publish, model_folder, tmp_path, monkeypatch, change, reused):
    monkeypatch.setattr(logged_answers, "CHECKED", 2)
    publish(model_folder(seed=int(change == "weights")), "gsm8k", num_fewshot=0, gen_kwargs={"max_gen_toks": 40})
    file = next((tmp_path / "results").rglob("results_*.json"))
    file.write_text(file.read_text().replace(model_folder(seed=1), model_folder()))
    honest, samples = logged(tmp_path / "results", "resps"), next((tmp_path / "results").rglob("samples_*.jsonl"))
    if change == "ends":
        lines = [json.loads(line) for line in samples.read_text().splitlines()]
        edited = [line | {"resps": [[f"{line['resps'][0][0]} #### 7"]]} for line in lines]
        samples.write_text("".join(json.dumps(line) + "\n" for line in edited))
    asked, respond = [], HFEngine.respond
    monkeypatch.setattr(HFEngine, "respond", lambda self, kind, some: asked.extend(some) or respond(self, kind, some))
    flags = {"gen_kwargs": "max_gen_toks=39"} if change == "settings" else {}
    (task,) = board(tmp_path, "gsm8k", log_samples=True, controls="none", **flags).tasks
    assert (task["reused_generations"], len(asked)) == (reused, 6 - reused)
    assert change in ("settings", "weights") or logged(tmp_path / "board", "resps") == honest


def written(folder, number=0, **record):
    (folder / f"results_{number}.json").write_text(json.dumps({"results": {}} | record))


def test_a_results_file_cannot_add_arguments(tmp_path):
    for number, revision in enumerate(["v1", "v2,trust_remote_code=True"]):
        written(tmp_path, number, config={"model_args": {"pretrained": "a/one", "revision": revision}})
    assert [each.entrant for each in published_results(tmp_path).values()] == [Entrant("a/one", {"revision": "v1"})]


def test_a_results_file_cannot_name_code(tmp_path):
    model = {"pretrained": "a/one", "trust_remote_code": True, "add_bos_token": True, "chat_template_args": {"a": 1}}
    config = {"model_args": model, "gen_kwargs": "custom_generate=a/code,trust_remote_code=True,top_p=0.9"}
    written(tmp_path, config=config, results={"t": {}}, configs={"t": {"output_type": "generate_until"}})
    (found,) = published_results(tmp_path).values()
    assert (found.prompt_args, found.runs["t"].settings) == ({"add_bos_token": True}, {"gen_kwargs": '{"top_p": 0.9}'})
    assert found.runs["t"].unused == ["chat_template_args", "custom_generate", "trust_remote_code"]


@pytest.mark.parametrize(("shots", "taken"), [((5, 5), {"num_fewshot": 5}), ((5, 0), {"num_fewshot": 5}), ((5, 3), {})])
def test_a_groups_shots_are_those_of_its_tasks(tmp_path, shots, taken):
    groups = {"all": ["some", "b"], "some": ["a", "all"], "a": []}
    more = {"group_subtasks": groups, "n-shot": dict(zip("ab", shots, strict=True))}
    written(tmp_path, config={"model": "vllm", "model_args": "pretrained=a/one"}, results={"all": {}}, **more)
    assert published_results(tmp_path)["a/one"].runs["all"].settings == taken


@pytest.mark.parametrize(
    "given", [{"pretrained": "a/base", "lora_local_path": "tuned"}, "pretrained=a/base,lora_local_path=tuned"]
)
def test_an_adapter_that_vllm_scored_is_not_taken_for_its_base(tmp_path, given):
    written(tmp_path, config={"model": "vllm", "model_args": given})
    assert [each.entrant for each in published_results(tmp_path).values()] == [Entrant("a/base", {"peft": "tuned"})]
