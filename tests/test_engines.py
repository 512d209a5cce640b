"""Any model of the harness can stand behind the interface that an audit reads."""

import dataclasses
import json
from functools import partial

import pytest
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model
from lm_eval.models.huggingface import HFLM

from deconiep_lm_eval.auditing.audit import run_audit
from deconiep_lm_eval.auditing.collect import collect
from deconiep_lm_eval.auditing.plan import AuditPlan, AuditTask
from deconiep_lm_eval.backends.engine import Engine
from deconiep_lm_eval.backends.model import Model, take_turns
from deconiep_lm_eval.config import AuditSettings
from deconiep_lm_eval.decontamination.calibration import calibrate
from deconiep_lm_eval.harness.benchmark import Benchmark
from deconiep_lm_eval.harness.controls import Controls
from deconiep_lm_eval.harness.task_spec import TaskSpec
from deconiep_lm_eval.reports.report_file import read_report
from deconiep_lm_eval.runtime.progress import RunProgress
from deconiep_lm_eval.stats.likelihoods import ItemLikelihoods
from deconiep_lm_eval.stats.memorisation import MemorisationTests
from deconiep_lm_eval.stats.verdict import Criteria

pytestmark = pytest.mark.slow


@register_model("black-box")
class BlackBox(LM):
    """A real model that shows the three request types and nothing else, not even its tokenizer."""

    loglikelihood = loglikelihood_rolling = generate_until = None

    def __init__(self, pretrained):
        inner = HFLM(pretrained, device="cpu", batch_size=32)
        self.loglikelihood, self.generate_until = inner.loglikelihood, inner.generate_until


@register_model("writer")
class Writer(BlackBox):
    """As the harness's chat models do."""

    def __init__(self, pretrained):
        super().__init__(pretrained)
        del self.loglikelihood

    def loglikelihood(self, requests):
        raise NotImplementedError


def black_box_plan(leaks, name, tasks, out):
    settings = AuditSettings(model=leaks.model(name), reference=leaks.model("base"), tasks=tasks, out=out)
    models = [Model(each, {}, Engine(partial(BlackBox, each))) for each in (settings.model, settings.reference)]
    take_turns(*models)
    benchmark = Benchmark.of(TaskSpec.of(settings), models[0])
    return AuditPlan(*models, [AuditTask(tasks, settings, benchmark, Controls(), Criteria(0.02), models[0])], out)


def audited(*arguments):
    (task,) = run_audit(black_box_plan(*arguments), RunProgress(1))
    return task.result.model_dump()


@pytest.mark.parametrize("name", ["whole", "answer", "clean"])
def test_a_black_box_gets_the_verdict_and_the_items_of_hf(leaks, tmp_path, name):
    found = audited(leaks, name, leaks.file, tmp_path)
    (expected,) = read_report(leaks.audited(name))["tasks"]
    assert all(found[key] == expected[key] for key in ("memorisation", "plain", "reference"))
    # A black box does not show whose base it is, so with no controls it cannot pass.
    assert found["verdict"] == expected["verdict"].replace("pass", "inconclusive")
    # Rounding may move the one item at which the false discovery rate is reached.
    assert len({item["id"] for item in found["flagged"]} ^ {item["id"] for item in expected["flagged"]}) <= 1
    assert found["decontaminated"] is None and not list(tmp_path.iterdir())


def test_an_engine_is_named_as_in_the_harness_and_must_score_the_prompt(leaks, cli, tmp_path):
    flags = ["--model", leaks.model("whole"), "--reference", leaks.model("base"), "--reference-engine", "hf"]
    flags += ["--tasks", leaks.file, "--limit", 60, "--out", tmp_path]
    code, out, _ = cli("audit", *flags, "--engine", "black-box")
    assert code == 1 and ", estimated" in out
    code, _, log = cli("audit", *flags, "--engine", "writer")
    assert code == 2 and "no log-probabilities of the prompt" in log


def test_a_black_box_shows_a_generative_leak(leaks, tmp_path):
    rows = [{"question": row["question"], "answer": row["choices"][row["answer"]]} for row in leaks.rows[:60]]
    assert audited(leaks, "whole", leaks.write("box.jsonl", rows), tmp_path)["verdict"] == "inflated"


def test_the_gate_can_be_set_again_from_stored_readings(leaks, tmp_path):
    observations = collect(black_box_plan(leaks, "whole", leaks.file, tmp_path), RunProgress(1))[0].scores.items
    stored = json.loads(json.dumps([[each.checkpoint, each.reference] for each in observations]))
    again = [
        dataclasses.replace(
            each, checkpoint=ItemLikelihoods.from_record(first), reference=ItemLikelihoods.from_record(second)
        )
        for each, (first, second) in zip(observations, stored, strict=True)
    ]
    assert (
        calibrate(MemorisationTests(again)) == calibrate(MemorisationTests(observations))
        and calibrate(MemorisationTests(again)).mixture
    )
