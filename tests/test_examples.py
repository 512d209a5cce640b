"""The examples and the benchmarks run as documented."""

import json
import re
import sys

import pytest
from harness_runs import ROOT, run

from deconiep_lm_eval.harness.splits.paraphrases import read_paraphrases


@pytest.mark.slow
def test_python_example(bare_harness, benchmarks, model_folder, tmp_path):
    models = [model_folder(), model_folder(seed=1)]
    out = run(sys.executable, ROOT / "examples/score_checkpoint.py", *models, "arc_challenge", tmp_path / "generator")
    assert re.search(r"Held-out KL.*\nplain: \d.*items\ndecontaminated: \d.*items", out)


@pytest.mark.slow
def test_shell_example(bare_harness, model_folder, quiz, tmp_path):
    run(ROOT / "examples/own_benchmark.sh", model_folder(), model_folder(seed=1), quiz, tmp_path)
    (file,) = tmp_path.glob("*-deconiep-not-clean/results_*.json")
    saved = json.loads(file.read_text())
    assert len(saved["results"]) == 2 and saved["config"]["deconiep"]["trained_items_scored"] == 0


def test_example_paraphrases_load():
    assert sum(map(bool, read_paraphrases(ROOT / "examples/arc_easy_paraphrases.jsonl").values())) == 1168


@pytest.mark.slow
def test_speed_benchmark(benchmarks, model_folder):
    flags = ["--model", model_folder(max_position_embeddings=1024), "--device", "cpu", "--batch-sizes", 1, 2]
    out = run(sys.executable, ROOT / "benchmarks/speed.py", *flags, "--cases", "mmlu_anatomy:5:12", "gsm8k:0:1")
    difference, stock, ours = re.search(r"difference (\S+); .* tokens (\d+) / (\d+)", out).groups()
    assert float(difference) < 1e-4 and int(ours) < int(stock) and "difference 0 texts" in out
