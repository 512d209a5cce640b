"""The stock command finds us with no help, and nothing else in Python notices."""

import ast
import json
import site
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from harness_runs import ROOT, run

IS_REGISTERED = (
    "import lm_eval.models, lm_eval.api.registry as r; print('deconiep' in r.model_registry, 'hf' in r.model_registry)"
)
LAYERS = ["perturbation", "scoring", "detection", "data", "harness", "training", "verdicts", "study"]
LAYERS += ["mitigation", "methods", "experiments", "cli"]


@pytest.fixture(scope="module")
def wheel_python(tmp_path_factory):
    """An environment with our wheel. It borrows this one's libraries, but not its .pth files."""
    root = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", root, cwd=ROOT)
    venv.create(root / "env")
    packages = Path(sysconfig.get_path("purelib", vars={"base": str(root / "env")}))
    (packages / "libraries.pth").write_text("\n".join(site.getsitepackages()))
    python = root / "env" / "bin" / "python"
    run(python, "-m", "pip", "install", "--no-deps", "--no-index", "--ignore-installed", *root.glob("*.whl"), cwd=root)
    return python


def test_stock_command_from_a_wheel(wheel_python, benchmarks, model_folder, generator_folder, tmp_path):
    own = {"task": "deconiep_gsm8k_exact", "dataset_path": "openai/gsm8k", "dataset_name": "main", "test_split": "test"}
    own |= {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "question"}
    (tmp_path / "own.yaml").write_text(json.dumps(own))
    tasks = "arc_easy,truthfulqa_mc1,mmlu_anatomy,gsm8k,deconiep_arc_easy_exact,deconiep_gsm8k_exact"
    flags = ["--model_args", f"pretrained={model_folder()},generator={generator_folder()}", "--tasks", tasks]
    flags += ["--limit", 2, "--gen_kwargs", "max_gen_toks=4", "--include_path", tmp_path, "--output_path", tmp_path]
    run(wheel_python, "-m", "lm_eval", "--model", "deconiep", *flags)
    (file,) = tmp_path.glob("*-deconiep/results_*.json")
    saved = json.loads(file.read_text())
    assert set(saved["results"]) == set(tasks.split(","))
    assert saved["configs"]["deconiep_arc_easy_exact"]["metadata"]["config_source"].startswith(
        str(wheel_python.parents[1])
    )
    # The user's task of the same name won over ours.
    assert "word_perplexity,none" in saved["results"]["deconiep_gsm8k_exact"]


def test_hook_registers_us_beside_hf_and_can_be_turned_off():
    assert run(sys.executable, "-c", IS_REGISTERED).split() == ["True", "True"]
    assert run(sys.executable, "-c", IS_REGISTERED, env={"DECONIEP_NO_HOOK": "1"}).split() == ["False", "True"]


def test_deconiep_eval_works_without_the_hook(bare_harness):
    assert "deconiep_mmlu " in run("deconiep", "eval", "ls", "groups", env={"DECONIEP_NO_HOOK": "1"}).replace("|", " ")


def test_hook_imports_nothing_at_start():
    def modules(disabled):
        return run(
            sys.executable, "-c", "import sys; print(*sorted(sys.modules))", env={"DECONIEP_NO_HOOK": disabled}
        ).split()

    assert modules("") == modules("1") and "deconiep_lm_eval" not in modules("")


def test_hook_lets_an_unknown_harness_start(tmp_path):
    for name in ("__init__.py", "models.py", "tasks/__init__.py", "tasks/manager.py"):
        (tmp_path / "lm_eval" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "lm_eval" / name).touch()
    assert (
        run(sys.executable, "-c", "import lm_eval.models, lm_eval.tasks.manager; print('up')", cwd=tmp_path) == "up\n"
    )


def test_help_needs_no_torch():
    script = "import sys; from deconiep_lm_eval.cli.main import run\n"
    script += (
        "for words in ('', 'train', 'simulate', 'paraphrase', 'demo', 'audit', 'leaderboard', 'export'):\n"
        "    assert run([*words.split(), '--help']) == 0\n"
    )
    out = run(sys.executable, "-c", script + "assert 'torch' not in sys.modules")
    assert "--reference" in out and "--occurrences" in out


def test_each_layer_uses_only_those_below_it():
    for rank, layer in enumerate(LAYERS):
        for file in (ROOT / "deconiep_lm_eval" / layer).glob("*.py"):
            imports = [n.module for n in ast.walk(ast.parse(file.read_text())) if isinstance(n, ast.ImportFrom)]
            used = {name.split(".")[1] for name in imports if name.startswith("deconiep_lm_eval.")}
            assert not used & set(LAYERS[rank + 1 :]), file
