import os

import local_datasets
import pytest
from harness_runs import ROOT, STOCK, evaluate
from lm_eval.api.model import LM
from lm_eval.tasks._yaml_loader import load_yaml

from deconiep_lm_eval.harness import code_execution
from deconiep_lm_eval.harness.code_execution import pass_at_k, passes


class Reciter(LM):
    """Answers each problem with a given body."""

    loglikelihood = loglikelihood_rolling = None

    def __init__(self, body):
        super().__init__()
        self.body = body

    def generate_until(self, requests):
        return [self.body(request.doc) for request in requests]


def test_task_is_the_stock_one_but_for_its_metrics_code():
    ours, stock = (
        load_yaml(path, resolve_func=False)
        for path in (ROOT / "tasks/humaneval/all.yaml", STOCK / "humaneval/humaneval.yaml")
    )
    for config in (ours, stock):
        del (
            config["task"],
            config["generation_kwargs"]["max_gen_toks"],
            config["filter_list"][0]["filter"][0]["filter_fn"],
        )
        config["metric_list"][0]["metric"] = config["metric_list"][0]["metric"].rpartition(".")[2]
    assert ours == {key: value for key, value in stock.items() if (key, value) != ("repeats", 1)}


@pytest.mark.parametrize(
    ("body", "expected"), [(lambda doc: doc["canonical_solution"], 1), (lambda _: "    return x", 0)]
)
def test_right_solutions_pass_and_wrong_ones_fail(benchmarks, body, expected):
    task = "deconiep_humaneval_exact"
    results = evaluate(Reciter(body), {}, [task], {}, confirm_run_unsafe_code=True)
    assert results["results"][task]["pass@1,create_test"] == expected
    with pytest.raises(ValueError, match="confirm_run_unsafe_code"):
        evaluate(Reciter(body), {}, [task], {})


@pytest.mark.parametrize(
    "program",
    [
        "while True: pass",
        "import time; time.sleep(1000)",
        "import sys; sys.exit(0)",
        "import os; os._exit(0)",
        "import os; os.killpg(0, 9)",
        "x = bytearray(3 * 2**30)",
        "input()",
        "def (",
    ],
)
def test_runaway_program_fails_alone(monkeypatch, program):
    with monkeypatch.context() as patch:
        patch.setattr(code_execution, "WALL_SECONDS", 2)
        assert not passes(program)
    assert passes("print('x' * 10**6)")


def test_processor_time_is_limited_apart_from_the_clock(monkeypatch):
    monkeypatch.setattr(code_execution, "CPU_SECONDS", 1)
    assert not passes("import time\nwhile time.process_time() < 2: pass")


def test_program_sees_no_credentials_and_leaves_no_files(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    monkeypatch.chdir(tmp_path)
    assert passes("import os; assert 'HF_TOKEN' not in os.environ; open('left', 'w')")
    assert not os.listdir()  # noqa: PTH208


def test_pass_at_k_over_several_samples():
    problem = local_datasets.code_problem(2)
    programs = [problem["prompt"] + body for body in (problem["canonical_solution"], *["    return x"] * 3)]
    assert pass_at_k([problem["test"] + "\ncheck(add)"], [programs], [1, 2, 9]) == {"pass@1": 0.25, "pass@2": 0.5}
