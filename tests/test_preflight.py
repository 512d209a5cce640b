"""A rewriter or a paraphrase file that cannot work is refused before anything is tuned or scored."""

import json
import shutil
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest
import yaml
from harness_runs import evaluate
from lm_eval.models.huggingface import HFLM
from test_compare import simulation_of

from deconiep_lm_eval import CompareSettings, DeconIEPError, DeconIEPLM, StudySettings, compare, run_study
from deconiep_lm_eval.backends.causal_lm import CausalLM
from deconiep_lm_eval.methods.itd import ITD
from deconiep_lm_eval.research.experiments import trial
from deconiep_lm_eval.research.experiments.comparison import Comparison

BAD_FILES = {"wrong,columns\na,b\n": "paraphrase", "question,paraphrase\nIs it?,Or is it?\n": "for none of the"}


@pytest.fixture
def failing_server():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_error(500)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}/v1/chat/completions"
        server.shutdown()


@pytest.fixture
def simulation(model_folder, quiz, tmp_path):
    return simulation_of(tmp_path / "sim", *(model_folder(seed=seed) for seed in range(3)), quiz)


@pytest.mark.parametrize("fault", ["missing", "no weights", "argument", "server"])
def test_lm_eval_refuses_a_bad_rewriter_before_the_checkpoint_loads(
    model_folder, failing_server, tmp_path, monkeypatch, fault
):
    hollow = shutil.copytree(model_folder(), tmp_path / "hollow", ignore=shutil.ignore_patterns("*.safetensors"))
    rewriter, arguments = {
        "missing": ("team/gone", ""),
        "no weights": (str(hollow), ""),
        "argument": (model_folder(seed=1), "colour=red"),
        "server": ("local-chat-completions", f"model=m;base_url={failing_server};max_retries=1;auth_token=sk-secret"),
    }[fault]
    loaded, create = [], HFLM._create_model
    monkeypatch.setattr(HFLM, "_create_model", lambda lm, **given: loaded.append(lm.pretrained) or create(lm, **given))
    with pytest.raises(DeconIEPError, match="rewriter of itd does not work") as refusal:
        DeconIEPLM(model_folder(), method="itd", threshold=0, rewriter=rewriter, rewriter_args=arguments)
    assert model_folder() not in loaded and "sk-secret" not in str(refusal.value)


def test_compare_names_a_bad_rewriter_first_and_goes_on(simulation, leaks, tmp_path, monkeypatch, caplog):
    ran, run = [], Comparison.run

    def noting(comparison, method, *rest):
        ran.append((method.name, "itd failed" in caplog.text))
        run(comparison, method, *rest)

    monkeypatch.setattr(Comparison, "run", noting)
    given = {"methods": "none,itd", "method_args": "itd.rewriter=/nowhere", "limit": 4, "benign": leaks.file}
    results = compare(CompareSettings(simulation=simulation, out=tmp_path / "out", **given))
    assert ran == [("none", True)] and [note["method"] for note in results.failed] == ["itd"] and results.rows


def test_finished_work_needs_no_rewriter(simulation, leaks, model_folder, tmp_path, monkeypatch):
    fixed = f"itd.rewriter={model_folder()},itd.threshold=99"
    given = {"methods": "itd", "method_args": fixed, "limit": 4, "benign": leaks.file}
    compare(settings := CompareSettings(simulation=simulation, out=tmp_path / "out", **given))
    monkeypatch.setattr(ITD, "_load", lambda *_: pytest.fail("The rewriter was loaded."))
    assert compare(settings).failed == []


@pytest.fixture
def study(quiz, general, tmp_path, monkeypatch):
    monkeypatch.setattr(trial, "fine_tune", lambda *_: pytest.fail("A model was tuned."))

    def reason(method, **benchmark):
        given = {"models": "toy:16", "benchmarks": [{"tasks": quiz, "benign": quiz, **benchmark}], "occurrences": 1}
        given |= {"methods": [method], "simulate": {"general": general}}
        (tmp_path / "study.yaml").write_text(yaml.safe_dump(given))
        (failure,) = run_study(StudySettings(config=tmp_path / "study.yaml", out=tmp_path / "study")).failed
        return failure["reason"]

    return reason


def test_study_fails_the_cells_of_a_bad_rewriter_before_any_fine_tune(study):
    assert "/nowhere" in study({"itd": {"rewriter": "/nowhere"}})


@pytest.mark.parametrize(("text", "message"), BAD_FILES.items())
def test_a_bad_paraphrase_file_is_refused_everywhere(study, simulation, quiz, tmp_path, monkeypatch, text, message):
    (file := tmp_path / "paraphrases.csv").write_text(text)
    monkeypatch.setattr(CausalLM, "scorer", property(lambda _: pytest.fail("A model was run.")))
    assert message in study("none", paraphrases=str(file))
    with pytest.raises(DeconIEPError, match=message):
        compare(CompareSettings(simulation=simulation, out=tmp_path / "out", methods="none", paraphrases=file))
    monkeypatch.undo()
    monkeypatch.setattr(CausalLM, "respond", lambda *_: pytest.fail("Items were scored."))
    base = json.loads((simulation / "splits.json").read_text())["simulation"]["base"]
    given = {"pretrained": base, "method": "none", "paraphrases": str(file)}
    with pytest.raises(DeconIEPError, match=message):
        evaluate("deconiep", given, ["deconiep_file_exact", "deconiep_file_semantic"], {"file": quiz})
