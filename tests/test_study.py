"""`deconiep study`: the smoke config, the grid, resuming and bad configs."""

import json
import re
import shutil
import threading
import time
from pathlib import Path

import pytest
import yaml
from harness_runs import ROOT
from markdown_it import MarkdownIt

from deconiep_lm_eval import DeconIEPError, StudySettings, run_study
from deconiep_lm_eval.methods import known_methods
from deconiep_lm_eval.research.experiments import trial
from deconiep_lm_eval.research.experiments.comparison import Comparison
from deconiep_lm_eval.research.experiments.config import read_config
from deconiep_lm_eval.research.experiments.grid import DESIGNS, cells_of
from deconiep_lm_eval.research.experiments.outcome import on_frontier, pooled
from deconiep_lm_eval.research.experiments.stored import lock_for
from deconiep_lm_eval.research.simulation.leak import Leak

pytestmark = pytest.mark.slow

EXAMPLES = ROOT / "examples"
PLOTS = "occurrences rc-bud size similarity reference filtering filtering-errors code noise auxiliary bound"


@pytest.fixture(scope="module")
def smoke(tmp_path_factory):
    return run_study(StudySettings(config=EXAMPLES / "smoke.yaml", out=tmp_path_factory.mktemp("smoke")))


@pytest.fixture
def config(tmp_path, quiz, general):
    def write(**changes):
        benchmark = {"tasks": quiz, "benign": "smoke_benign", "leak_size": 8, "general_size": 0}
        given = {"out": str(tmp_path / "out"), "models": "toy:16", "benchmarks": [benchmark], "occurrences": 1}
        given |= {"methods": ["none"], "limit": 4, "include_path": str(EXAMPLES / "smoke")}
        given |= {"simulate": {"general": general}}
        (tmp_path / "study.yaml").write_text(yaml.safe_dump(given | changes))
        return tmp_path / "study.yaml"

    return write


@pytest.fixture
def work(monkeypatch):
    """The names of the fine-tunes and of the sets that are really computed."""
    done, tune, score = [], trial.fine_tune, Comparison._result
    monkeypatch.setattr(trial, "fine_tune", lambda *given: (done.append(given[-1].name), tune(*given))[1])
    monkeypatch.setattr(Comparison, "_result", lambda *given: (done.append(given[-1]), score(*given))[1])
    return done


def test_the_smoke_config_runs_every_method_and_experiment(smoke):
    saved = json.loads((smoke.out / "results.json").read_text())
    assert saved["failed"] == [] and {note["reason"] for note in saved["left_out"]} <= {"every item was dropped"}
    main = [row for row in saved["rows"] if row["experiment"] == "methods"]
    assert {row["method"].split()[0] for row in main} == set(known_methods())
    assert {row["split"] for row in main} == {"exact", "semantic", "domain"}
    assert {row["experiment"] for row in saved["rows"] + saved["similarity"]} == {"methods", *DESIGNS}
    assert len({row["parameters"] for row in saved["rows"] if row["experiment"] == "size"}) == 2
    near, far = (row["perturbed"] for row in saved["similarity"])
    assert 1 > near > far and 0 < saved["similarity"][0]["paraphrased"] < 1
    assert saved["filtering"] and all(row["gap"] <= row["bound"] for row in saved["bound"])

    report = (smoke.out / "report.md").read_text()
    assert re.findall(r"\]\((.*)\.png\)", report) == PLOTS.split()
    assert all((smoke.out / f"{name}.png").stat().st_size > 5000 for name in PLOTS.split())


def test_a_finished_study_does_no_work(smoke, work, cli):
    code, printed, _ = cli("study", EXAMPLES / "smoke.yaml", "--out", smoke.out, "--dry-run")
    assert code == 0 and "To do: 0 of 7 fine-tunes, and 0 of" in printed and "to do " not in printed
    assert run_study(StudySettings(config=EXAMPLES / "smoke.yaml", out=smoke.out)).rows == smoke.rows and work == []


def test_a_grown_grid_does_only_the_new_work(config, work, general, tmp_path):
    simulate = {"general": general, "room_for": 2}
    first = run_study(StudySettings(config=config(simulate=simulate)))
    assert work == ["clean", "o1", "exact", "semantic", "domain", "benign"]
    work.clear()
    moved = shutil.move(first.out, tmp_path / "moved")
    grown = config(simulate=simulate, occurrences=[1, 2], experiments={"bound": {"methods": "none"}})
    second = run_study(StudySettings(config=grown, out=moved))
    assert work == ["o2", "exact", "semantic", "domain", "benign"] and second.rows[:2] == first.rows
    assert "no paraphrases were given" in second.text


def test_a_failed_cell_stops_no_other_and_is_tried_again(config, cli, work, tmp_path):
    hostile = "<b>x</b> | $a^$ [a](http://localhost)"
    methods = [{"itd": {"rewriter": "/nowhere", "threshold": -99}}, "none"]
    path = config(models=["/no/model", {"base": "toy:16", "name": hostile}], methods=methods)
    code, printed, _ = cli("study", path)
    saved = json.loads((tmp_path / "out" / "results.json").read_text())
    assert code == 2 and [note["model"] for note in saved["failed"]] == ["model", "model", hostile]
    assert {row["method"] for row in saved["rows"]} == {"none"} and "/nowhere" in printed
    page = MarkdownIt("commonmark").enable("table").render((tmp_path / "out" / "report.md").read_text())
    assert "<b>" not in page and "href" not in page and "&lt;b&gt;x&lt;/b&gt; | $a^$" in page
    assert cli("study", path, "--dry-run")[1].rstrip().endswith("and 3 of 4 cells.")


def test_a_cell_that_another_process_holds_is_left_until_last(config, tmp_path, caplog):
    path = config(methods=["none", "ted"])
    first, second = cells_of(read_config(path), tmp_path / "out", None)
    held = threading.Event()

    def hold():
        with lock_for(first.folder):
            held.set()
            deadline = time.monotonic() + 120
            while not second.is_done and time.monotonic() < deadline:
                time.sleep(0.05)

    (holder := threading.Thread(target=hold)).start()
    held.wait()
    with caplog.at_level("INFO", "deconiep_lm_eval"):
        run_study(StudySettings(config=path))
    holder.join()
    assert [line.split()[-1] for line in caplog.messages if line.startswith("Cell")] == ["ted", "none"]


def test_a_wrong_task_fails_before_any_fine_tune(config, work, quiz):
    results = run_study(StudySettings(config=config(benchmarks=[{"tasks": quiz, "benign": "nowhere.csv"}])))
    assert work == [] and "nowhere.csv" in results.failed[0]["reason"]
    results = run_study(StudySettings(config=config(benchmarks=[{"tasks": "smoke_code", "benign": "smoke_benign"}])))
    assert work == [] and "confirm_run_unsafe_code" in results.failed[0]["reason"]


def test_an_edited_task_is_refused(config, tmp_path):
    tasks = shutil.copytree(EXAMPLES / "smoke", tmp_path / "tasks")
    path = config(
        models="/no/model", benchmarks=[{"tasks": "smoke_quiz", "benign": "smoke_benign"}], include_path="tasks"
    )
    assert "/no/model" in run_study(StudySettings(config=path)).failed[0]["reason"]
    (tasks / "quiz.yaml").write_text((tasks / "quiz.yaml").read_text().replace("Answer:", "A:"))
    with pytest.raises(DeconIEPError, match="smoke_quiz have changed"):
        run_study(StudySettings(config=path))


def test_a_dry_run_lists_shared_work_once_and_writes_nothing(config, cli, tmp_path):
    grid = {"occurrences": [1, 3], "seeds": [0, 1], "methods": ["none", "deconiep"]}
    path = config(models="some/model", experiments={"reference": {"values": [0, 0.3]}}, **grid)
    code, printed, _ = cli("study", path, "--dry-run")
    assert code == 0 and "To do: 10 of 10 fine-tunes, and 12 of 12 cells." in printed
    assert printed.count("\nshared reference") == 2 and not (tmp_path / "out").exists()


def test_changed_data_gets_new_models_and_a_token_does_not(config, tmp_path, quiz):
    def folder(**changes):
        return cells_of(read_config(config(**changes)), tmp_path, None)[0].folder

    own = shutil.copy(quiz, tmp_path / "quiz.jsonl")
    before = folder(benchmarks="quiz.jsonl")
    assert before == folder(benchmarks="quiz.jsonl", models=[{"base": "toy:16", "model_args": "token=hf_secret"}])
    assert before == folder(benchmarks="quiz.jsonl", models=[{"base": "toy:16", "model_args": "parallelize=True"}])
    fewer = folder(benchmarks=[{"tasks": "quiz.jsonl", "aux_size": 8}])
    assert fewer != before and fewer.parent == before.parent
    own.write_text(own.read_text().replace("lamp 1", "bulb 1"))
    assert before.parents[1] != folder(benchmarks="quiz.jsonl").parents[1]


def test_a_study_that_version_0_1_began_on_a_local_model_is_redone_beside_it(config, work, model_folder, monkeypatch):
    settings, files = StudySettings(config=config(models=model_folder())), sorted(Path(model_folder()).iterdir())
    stamp, content_of = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files], trial.content_of
    with monkeypatch.context() as released:  # It knew a model's folder by its files' sizes and times.
        released.setattr(trial, "content_of", lambda name: stamp if name == model_folder() else content_of(name))
        first = run_study(settings)
    (begun,) = (first.out / "simulations").iterdir()
    before = {file: file.read_bytes() for file in begun.rglob("*") if file.is_file()}
    work.clear()
    second = run_study(settings)
    assert work == ["clean", "o1", "exact", "semantic", "domain", "benign"] and second.failed == []
    assert [row["score"] for row in second.rows] == [row["score"] for row in first.rows] != []
    assert before == {file: file.read_bytes() for file in begun.rglob("*") if file.is_file()}


def test_no_token_is_written(config, tmp_path):
    methods = [{"itd": {"rewriter": "toy:16", "rewriter_args": "token=hf_secret", "threshold": 0}}]
    results = run_study(
        StudySettings(config=config(models=[{"base": "toy:16", "model_args": "token=hf_secret"}], methods=methods))
    )
    assert results.rows and "hf_secret" not in results.text
    assert not [file for file in results.out.rglob("*") if file.is_file() and b"hf_secret" in file.read_bytes()]


def test_a_contaminated_reference_sees_that_share_of_the_leak(config, tmp_path, model_folder, quiz):
    path = config(models=model_folder(), occurrences=3, benchmarks=[{"tasks": quiz, "leak_size": 20}])
    leak = Leak.of(cells_of(read_config(path), tmp_path, None)[0].trial.simulation)
    small, large = ([sample for sample in leak.part(share) if sample in leak.leaked] for share in (0.1, 0.3))
    assert (len(small), len(large), len(set(large))) == (6, 18, 6) and set(small) < set(large)


@pytest.mark.parametrize("name, fine_tunes", [("two-core", 6), ("paper", 58)])
def test_the_shipped_configs_are_sound(cli, tmp_path, name, fine_tunes):
    code, printed, _ = cli("study", EXAMPLES / f"{name}.yaml", "--dry-run", "--out", tmp_path)
    assert code == 0 and f"{fine_tunes} of {fine_tunes} fine-tunes" in printed


BASE = "models: m\nbenchmarks: b\n"
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(12))


@pytest.mark.parametrize(
    "text, message",
    [
        (BASE + "ocurrences: 3", "unknown key 'ocurrences'. Did you mean 'occurrences'?"),
        ("models: m\nbenchmarks: [{tasks: b, leak_sise: 3}]", "Did you mean 'leak_size'?"),
        (BASE + "experiments: {zeta: {valeus: [1]}}", "Did you mean 'values'?"),
        (BASE + "experiments: {refrence: {values: [0]}}", "Did you mean 'reference'?"),
        (BASE + "experiments: {zeta: }", "has no 'values'"),
        (BASE + "experiments: {reference: {values: [30]}}", "share must be"),
        (BASE + "experiments: {auxiliary: {values: [2.5]}}", "a whole number"),
        (BASE + "methods: [deconeip]", "Did you mean 'deconiep'?"),
        (BASE + "methods: [noise: {zetta: 1}]", "Did you mean 'zeta'?"),
        (BASE + "methods: [[noise]]", "must be a name"),
        (BASE + "occurrences: [0]", "occurrences must be"),
        (BASE + "seeds: [1.5]", "must be a whole number"),
        (BASE + "limit: 1\nlimit: 2", "line 4: not valid YAML ('limit' stands twice)"),
        (BASE + "format_version: 2", "Upgrade"),
        ("models: [a/m, b/m]\nbenchmarks: b", "both called 'm'"),
        ("models: [{base: m, model_args: a=1,token=hf_secret}]\nbenchmarks: b", "Put quotes around"),
        ("models: [{base: m, name: LLaMA-3}]\nbenchmarks: b\nexperiments: {size: {models: LLaMA3}}", "mean 'LLaMA-3'"),
        ("models: []\nbenchmarks: b", "models is empty"),
        ("models: m", "has no 'benchmarks'"),
        ("models: [m\nbenchmarks: b", "not valid YAML"),
        ("models: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("# nothing", "is empty"),
        pytest.param(BASE + f"seeds: {list(range(2000))}", "more than 20,000 cells", id="cells"),
        pytest.param(BOMB, "over the limit", id="aliases"),
        pytest.param("[" * 5000, "nested", id="nesting"),
    ],
)
def test_a_bad_config_names_its_fault(cli, tmp_path, text, message):
    (tmp_path / "study.yaml").write_text(text)
    code, _, log = cli("study", tmp_path / "study.yaml", "--out", tmp_path / "out")
    assert code == 2 and message in log and "study.yaml" in log and not (tmp_path / "out").exists()
    assert "hf_secret" not in log


def test_a_config_as_people_type_it(tmp_path):
    typed = "\ufeffModels: m\r\nbenchmarks: b\r\nlimit:\r\nBatch-Size: '2'\r\n"
    typed += "methods: [None, Short_Circuit, deconiep: {gate: off, zeta: 1e-3}]\r\n"
    (tmp_path / "study.yaml").write_bytes(typed.encode())
    cells = cells_of(read_config(tmp_path / "study.yaml"), tmp_path, None)
    assert [cell.label for cell in cells] == ["none", "short-circuit", "deconiep (gate=off, zeta=0.001)"]


def test_seeds_that_disagree_widen_the_interval():
    rows = [{"seed": seed, "rc": rc, "rc_margin": 0.03} for seed, rc in enumerate([0.1, 0.1, 0.1, 0.1])]
    assert pooled(rows, "rc") == pytest.approx((0.1, 0.03))
    rows[0]["rc"] = 0.5
    assert pooled(rows, "rc") == pytest.approx((0.2, 3.182 * 0.2 / 2), abs=1e-3)


def test_the_frontier():
    points = {"plain": (0.4, 0.0), "gated": (0.02, 0.0), "same": (0.02, 0.0), "blunt": (0.0, 0.1), "worse": (0.1, 0.1)}
    assert on_frontier(points) == ["gated", "same", "blunt"]
