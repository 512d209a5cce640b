"""`batch_size=auto` never runs the harness's probe, which takes minutes on a CPU and waits for other processes."""

import json
import subprocess
import sys

import pytest
import tiny
import transformers
from harness_runs import ROOT, evaluate
from leaks import prompt, totals
from lm_eval.models.huggingface import HFLM

from deconiep_lm_eval import DeconIEPLM, TrainSettings, train
from deconiep_lm_eval.config import RunSettings
from deconiep_lm_eval.methods.base.rewriter import Rewriter


@pytest.fixture(autouse=True)
def no_probe(monkeypatch):
    monkeypatch.setattr(HFLM, "_detect_batch_size", lambda *_: pytest.fail("The harness probed."))


@pytest.fixture(scope="module")
def written(leaks, tmp_path_factory):
    """A generative task whose even items leaked, and a generator for it."""
    folder = tmp_path_factory.mktemp("written")
    task = {"task": "recite", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": leaks.file}}}
    task |= {"test_split": "test", "output_type": "generate_until", "doc_to_target": "{{choices[answer]}}"}
    task |= {"doc_to_text": "Question: {{question}}\nAnswer:", "metric_list": [{"metric": "exact_match"}]}
    (folder / "recite.yaml").write_text(json.dumps(task | {"generation_kwargs": {"until": ["\n"], "max_gen_toks": 16}}))
    models = {"model": leaks.model("whole"), "reference": leaks.model("base")}
    given = {"tasks": "recite", "include_path": folder, "aux_size": 80, "width": 16, "layers": 1, "epochs": 1}
    return folder, train(TrainSettings(**models, **given, out=folder / "generator")).generator


@pytest.mark.parametrize("method", ["gated", "ungated", "none", "noise", "substitute"])
def test_no_kind_of_request_probes(leaks, written, model_folder, generator_folder, method):
    given = {"pretrained": leaks.model("whole"), "generator": written[1]}
    if method == "ungated":
        given = {"pretrained": model_folder(), "generator": generator_folder()}
    lm = DeconIEPLM(**given, method="deconiep" if "gated" in method else method, batch_size="auto:2")
    prompts = [prompt(row) for row in leaks.rows[:2]]
    assert len(totals(lm, leaks.rows[:2])) == len(tiny.generations(lm, prompts)) == len(tiny.perplexities(lm, prompts))


@pytest.mark.parametrize("decoder_only", [True, False])
def test_the_rewriter_does_not_probe(model_folder, tmp_path, decoder_only):
    shape = {"vocab_size": tiny.VOCABULARY, "d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**shape, decoder_start_token_id=0)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path)
    tiny.build_tokenizer().save_pretrained(tmp_path)
    rewriter = Rewriter(model_folder() if decoder_only else str(tmp_path), "batch_size=auto", RunSettings(device="cpu"))
    assert len(rewriter.rewrite(["Is it red?"], [[]], 0, 0)) == 1


@pytest.mark.slow
def test_two_processes_generate_behind_a_gate_with_unequal_work(leaks, written, tmp_path):
    arguments = {"pretrained": leaks.model("whole"), "generator": str(written[1]), "batch_size": "auto"}
    call = ("deconiep", arguments, ["recite"], {}, [str(written[0])])
    script = (
        f"import json, sys\nfrom harness_runs import evaluate\nfound = evaluate(*{call!r}, limit=9)\n"
        "found and json.dump([found['config']['deconiep'], found['samples']['recite']], open(sys.argv[1], 'w'))\n"
    )
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    launch += ["--nproc-per-node", "2", "--no-python", sys.executable, "-c", script]
    with subprocess.Popen([*launch, tmp_path / "found.json"], cwd=ROOT / "tests") as launcher:
        try:
            assert launcher.wait(300) == 0
        finally:
            launcher.terminate()  # Killed outright, it would leave its workers waiting for each other.
    info, samples = json.loads((tmp_path / "found.json").read_text())
    alone = evaluate(*call, limit=9)
    # The first process has all five leaked items, and the second none.
    assert info["gate"]["opened"] == alone["config"]["deconiep"]["gate"]["opened"] == 5
    found, expected = ({s["doc_id"]: s["filtered_resps"] for s in own} for own in (samples, alone["samples"]["recite"]))
    assert found == expected
