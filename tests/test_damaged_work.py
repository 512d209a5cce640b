"""A working file that is cut off or garbled costs time, and changes no result."""

import pytest
import torch
from safetensors.torch import save_file

from deconiep_lm_eval.backends.score_store import ScoreStore
from deconiep_lm_eval.decontamination.training.loop import reusable
from deconiep_lm_eval.research.simulation import demo
from deconiep_lm_eval.runtime.output_folder import OutputFolder

DAMAGE = {
    "empty": lambda content: b"",
    "cut off": lambda content: content[: len(content) // 2],
    "garbled": lambda content: content[:-64] + b"\xfe" * 64,
}


def damage(files, kind):
    files = list(files)
    assert files
    for file in files:
        file.write_bytes(DAMAGE[kind](file.read_bytes()))


@pytest.fixture
def stopped(cli, model_folder, quiz, general, tmp_path, monkeypatch):
    """Runs a job up to its last step. Returns a function that repeats it, and the weights that it made."""

    def weights(folder):
        return [file.read_bytes() for file in sorted(folder.rglob("model.safetensors"))]

    def call(job):
        train = ["--model", model_folder(), "--reference", model_folder(seed=1), "--gate", "off", "--epochs", 1]
        own = {"train": [*train, "--width", 16], "simulate": ["--base", model_folder(), "--general", general]}
        words = [job, *own[job], "--tasks", quiz, "--save-every", 0, "--out", tmp_path / "out"]
        with monkeypatch.context() as patch:
            patch.setattr(OutputFolder, "publish", lambda _: None)
            cli(*words)
        return lambda *more: (*cli(*words, *more), weights(tmp_path / "out")), weights(tmp_path / "out.partial")

    return call


@pytest.mark.parametrize("kind", DAMAGE)
def test_optimiser_state_and_targets(stopped, tmp_path, kind):
    repeat, expected = stopped("train")
    damage((tmp_path / "out.partial" / f"{name}.safetensors" for name in ("state", "targets-0")), kind)
    code, _, log, weights = repeat()
    assert code == 0 and log.count("is damaged") == 2 and weights == expected


def test_tensors_saved_with_no_checksum_are_still_resumed(tmp_path):
    save_file({"weight": torch.ones(2)}, tmp_path / "state.safetensors", metadata={"done": "3"})
    assert reusable(tmp_path / "state.safetensors")


def test_a_finished_model_of_an_unfinished_simulation(stopped, tmp_path):
    repeat, expected = stopped("simulate")
    damage(tmp_path.glob("out.partial/result/clean/model.safetensors"), "cut off")
    code, _, log, weights = repeat()
    assert code == 0 and "is damaged" in log and weights == expected and "Fine-tuning contaminated" not in log


@pytest.mark.parametrize("content", [b"", b'{"job', b"[]", b"\xfe"])
def test_job_record_yields_to_overwrite(tmp_path, content):
    OutputFolder(tmp_path / "out", "", "", overwrite=False).begin("job")
    (tmp_path / "out.partial/job.json").write_bytes(content)
    with pytest.raises(ValueError, match=r"job.json is damaged.*--overwrite"):
        OutputFolder(tmp_path / "out", "", "", overwrite=False).begin("job")
    OutputFolder(tmp_path / "out", "", "", overwrite=True).begin("job")


@pytest.mark.parametrize(
    "change",
    [
        DAMAGE["cut off"],
        lambda content: content[100:],
        lambda content: content.replace(b"value TEXT", b"vxlue TEXT"),
        lambda content: content.replace(b"[1.5]", b"[1.5\xfe"),
        lambda content: content.replace(b"[1.5]", b"[1.5,"),
    ],
    ids=["cut off", "header", "table", "text", "json"],
)
def test_score_store(tmp_path, caplog, change):
    store = ScoreStore(tmp_path, "model")
    store.keep({"a": [1.5]})
    store.path.write_bytes(change(store.path.read_bytes()))
    assert store.find(["a"]) == {} and "is damaged" in caplog.text
    store.keep({"a": [2]})
    assert store.find(["a"]) == {"a": [2]}


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_an_audits_generator(cli, model_folder, quiz, tmp_path, name):
    words = ["audit", "--model", model_folder(), "--reference", model_folder(seed=1), "--tasks", quiz, "--limit", 10]
    first = cli(*words, "--out", tmp_path)
    damage(tmp_path.glob(f"generators/*/{name}"), "empty")
    again = cli(*words, "--out", tmp_path)
    assert again[:2] == first[:2] and "is trained again" in again[2]


def test_the_demos_counts(tmp_path, monkeypatch):
    samples = {"deconiep_file": [{"exact_match": 1, "doc_id": 1}, {"exact_match": 0, "doc_id": 0}]}
    monkeypatch.setattr(demo, "simple_evaluate", lambda **_: {"samples": samples, "config": {}})
    first = demo._scored("hf", {}, tmp_path)
    damage(tmp_path.glob("scores/*.json"), "cut off")
    assert demo._scored("hf", {}, tmp_path) == first and first["right"] == [0, 1]
