"""Training with no gate, and what gated training shares with it."""

import gc
import json
import shlex
from pathlib import Path

import peft
import pytest
import tiny
import torch
import transformers
from harness_runs import evaluate
from lm_eval.models.huggingface import HFLM
from safetensors.torch import load_file

from deconiep_lm_eval import DeconIEPError, DeconIEPLM, TrainSettings, train
from deconiep_lm_eval.backends.scoring.scorer import Scorer
from deconiep_lm_eval.harness.items import item_id

FAST = {"epochs": 1, "width": 16, "aux_size": 16, "gate": "off"}


@pytest.fixture
def fit(model_folder, quiz, tmp_path):
    def call(name="generator", **changes):
        given = {"model": model_folder(), "reference": model_folder(seed=1), "tasks": quiz, "out": tmp_path / name}
        return train(TrainSettings(**given | FAST | changes))

    return call


@pytest.fixture
def command(cli, model_folder, quiz, tmp_path):
    def call(*more):
        given = {"--model": model_folder(), "--reference": model_folder(seed=1), "--tasks": quiz, "--epochs": 1}
        given |= {"--gate": "off", "--out": tmp_path / "generator"}
        flags = {flag: value for flag, value in given.items() if flag not in more}
        return cli("train", *(word for flag in flags.items() for word in flag), *more)

    return call


@pytest.fixture
def requests_seen(monkeypatch):
    """The token sequences that each model was asked about."""
    seen, readouts = {}, Scorer.readouts

    def recording(self, requests, *args):
        seen.setdefault(self.forward.model.name_or_path, set()).update((r.prompt, r.targets) for r in requests)
        return readouts(self, requests, *args)

    monkeypatch.setattr(Scorer, "readouts", recording)
    return seen


def config_of(result):
    return json.loads((result.generator / "config.json").read_text())


def weights_of(result):
    return load_file(result.generator / "model.safetensors")


def write_rows(path, rows):
    path.write_text(json.dumps(rows))
    return str(path)


@pytest.mark.parametrize("direction", ["forward", "reverse"])
@pytest.mark.parametrize("objective", ["choices", "tokens"])
def test_training_brings_held_out_items_closer_to_the_reference(fit, objective, direction):
    result = fit(objective=objective, kl_direction=direction, zeta=0.3, epochs=8, lr=1e-2)
    assert result.learned and result.kl_after < 0.9 * result.kl_before


@pytest.mark.parametrize("direction", ["forward", "reverse"])
def test_reported_kl_is_that_of_the_harnesss_scores(fit, model_folder, quiz, tmp_path, direction):
    rows = [json.loads(line) for line in Path(quiz).read_text().splitlines()[:8]]
    result = fit(tasks=write_rows(tmp_path / "eight.json", rows), kl_direction=direction, lr=1e-2)
    held_out = [row for row in rows if item_id(row) not in config_of(result)["trained_items"]]
    pairs = [(f"Question: {row['question']}\nAnswer:", f" {choice}") for row in held_out for choice in row["choices"]]
    models = [HFLM(model_folder(seed=1), device="cpu"), DeconIEPLM(model_folder(), result.generator)]
    reference, ours = (tiny.scores(lm, pairs).view(2, 4).log_softmax(-1) for lm in models)
    first, second = (reference, ours) if direction == "forward" else (ours, reference)
    assert result.kl_after == pytest.approx(float((first.exp() * (first - second)).sum() / 2), abs=1e-4)


def test_token_kl_against_the_same_model_is_zero_and_nothing_is_learned(command, model_folder):
    code, out, _ = command("--reference", model_folder(), "--objective", "tokens")
    assert code == 0 and "0.0000 before" in out and "learned nothing" in out


def test_generative_and_perplexity_tasks(fit, tmp_path):
    rows = [{"question": f"Which lamp follows {n}?", "answer": f"{n + 1}"} for n in range(12)]
    file = write_rows(tmp_path / "rows.json", rows)
    task = {"task": "texts", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": file}}}
    task |= {
        "test_split": "test",
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "question",
    }
    (tmp_path / "texts.yaml").write_text(json.dumps(task))
    for name, tasks in (("generative", file), ("rolling", "texts")):
        result = fit(name, tasks=tasks, include_path=str(tmp_path), zeta=0.3, epochs=10, lr=1e-2)
        assert result.kl_after < result.kl_before and config_of(result)["training"]["objective"] == "tokens"
    with pytest.raises(DeconIEPError, match="no choices to compare"):
        fit(tasks=file, objective="choices")


def test_both_models_read_the_tokens_that_scoring_will(fit, model_folder, quiz, requests_seen):
    """With a chat template, a system prompt and BOS, none of which the reference's tokenizer has."""
    model, flags = model_folder(chat=True, bos=True), {"apply_chat_template": True, "system_instruction": "Be brief."}
    result = fit(model=model, aux_size=40, objective="tokens", **flags)
    trained_on, read_by_reference = requests_seen.pop(model), requests_seen.pop(model_folder(seed=1))
    evaluate(DeconIEPLM(model, result.generator), {}, ["deconiep_file"], {"file": quiz}, **flags)
    assert trained_on == read_by_reference == requests_seen[model]
    assert all(prompt[:2] == (1, 3) for prompt, _ in trained_on)


def test_few_shot_prompts_are_trained_on(fit, model_folder, requests_seen):
    fit(num_fewshot=2)
    texts = [tiny.build_tokenizer().decode(prompt) for prompt, _ in requests_seen[model_folder()]]
    assert {text.count("Question:") for text in texts} == {3}


def test_other_tokenizer_works_over_choices_only(fit, model_folder):
    reference = model_folder("gpt2", other_vocabulary=True)
    assert fit(reference=reference, zeta=0.3, epochs=8, lr=1e-2).learned
    with pytest.raises(DeconIEPError, match=r"share the checkpoint's vocabulary.*--objective choices"):
        fit("tokens", reference=reference, objective="tokens")


def test_reference_is_freed_before_the_checkpoint_loads_and_both_stay_frozen(fit, monkeypatch):
    create, alive, loaded = HFLM._create_model, [], []

    def models_in_memory():
        return sum(type(thing) is transformers.LlamaForCausalLM for thing in gc.get_objects())

    def counting(self, *args, **kwargs):
        alive.append(models_in_memory())
        create(self, *args, **kwargs)
        loaded[:] = [self.model.lm_head.weight, self.model.lm_head.weight.clone()]

    monkeypatch.setattr(HFLM, "_create_model", counting)
    gc.collect()
    fit()
    assert len(alive) == 2 and alive[1] <= alive[0]
    assert torch.equal(*loaded) and loaded[0].grad is None


def test_seed_decides_the_weights_and_memory_settings_do_not(fit, checkpointed):
    first = weights_of(fit("first", dropout=0.1))
    assert all(map(torch.equal, first.values(), weights_of(fit("again", dropout=0.1)).values()))
    assert not torch.equal(first["head.weight"], weights_of(fit("other", dropout=0.1, seed=1))["head.weight"])
    strong = {"zeta": 0.3, "lr": 1e-2, "epochs": 2}  # Or the KL would hardly move, whatever was trained on.
    plain = fit("plain", **strong)
    assert not checkpointed and abs(plain.kl_after - plain.kl_before) > 1e-2
    frugal = fit("frugal", batch_size=1, gradient_checkpointing=True, **strong)
    assert checkpointed and frugal.kl_after == pytest.approx(plain.kl_after, abs=1e-4)


def test_adapter_as_checkpoint(fit, tmp_path, model_folder, caplog):
    peft.get_peft_model(tiny.build_model("llama"), peft.LoraConfig(init_lora_weights=False)).save_pretrained(tmp_path)
    result = fit(reference=model_folder(), model_args=f"peft={tmp_path}", zeta=0.3)
    assert result.kl_before > 0 and f"peft={tmp_path}" in result.command
    DeconIEPLM(model_folder(), result.generator, peft=str(tmp_path))
    assert "other weights" not in caplog.text


def test_default_zeta_follows_the_embeddings(fit, model_folder):
    small, large = (fit(str(size), model=model_folder(initializer_range=size)).zeta for size in (0.01, 0.1))
    assert large / small == pytest.approx(10, rel=0.02)


def test_paper_preset_and_a_flag_beside_it(command, tmp_path):
    assert command("--preset", "paper", "--lr", "2e-5")[0] == 0
    config = json.loads((tmp_path / "generator" / "config.json").read_text())
    assert config["architecture"] == {
        "embedding_width": 32,
        "width": 32,
        "layers": 4,
        "heads": 1,
        "dropout": 0.2,
        "guided": False,
    }
    expected = {"lr": 2e-5, "objective": "tokens", "kl_direction": "reverse", "ce_weight": 1}
    assert config["zeta"] == 1e-3 and config["training"].items() >= expected.items()


def test_command_reports_and_ends_with_what_to_run_next(command, model_folder, quiz, tmp_path):
    flags = ["--num_fewshot", "1", "--batch_size=4", "--model_args", "token=hf_secret,max_length=200"]
    code, out, log = command(*flags)
    assert code == 0 and "only 40 distinct items, fewer than --aux-size 400" in log and "loss=" in log
    words = shlex.split(out.splitlines()[-1])
    assert dict(zip(words[1::2], words[2::2], strict=True)) == {
        "--model": "deconiep",
        "--model_args": f"pretrained={model_folder()},generator={tmp_path / 'generator'},dtype=float32,max_length=200",
        "--tasks": "deconiep_file",
        "--metadata": json.dumps({"file": quiz}),
        "--num_fewshot": "1",
        "--device": "cpu",
    }
    assert b"hf_secret" not in (out + log).encode() + b"".join(f.read_bytes() for f in tmp_path.rglob("*.*"))


def test_output_is_replaced_only_when_asked(command, tmp_path):
    command()
    (tmp_path / "generator" / "notes.txt").write_text("mine")
    before = (tmp_path / "generator" / "model.safetensors").read_bytes()
    code, _, log = command("--seed", "1")
    assert code == 2 and "--overwrite" in log
    assert command("--overwrite", "--lr", "1e38")[0] == 2
    assert (tmp_path / "generator" / "model.safetensors").read_bytes() == before
    assert command("--overwrite", "--seed", "1")[0] == 0
    assert (tmp_path / "generator" / "model.safetensors").read_bytes() != before
    assert (tmp_path / "generator" / "notes.txt").read_text() == "mine"
    assert [path.name for path in tmp_path.iterdir()] == ["generator"]


def test_a_models_folder_is_never_overwritten(command, model_folder):
    code, _, log = command("--out", model_folder(), "--overwrite")
    assert code == 2 and "did not write" in log


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--zeta=-1"], "--zeta must be a finite number"),
        (["--zeta", "nan"], "--zeta must be a finite number"),
        (["--zeta", "big"], "--zeta"),
        (["--zetta", "1"], "zetta"),
        (["--preset", "best"], "best"),
        (["--aux-size", "7"], "too few items"),
        (["--num_fewshot=0.6"], "--num-fewshot must be a whole number"),
        (["--batch-size", "0"], "--batch-size"),
        (["--metadata", "[1]"], "JSON object"),
        (["--tasks", "arc_eazy"], "Did you mean 'arc_easy'"),
        (["--tasks", "absent.csv"], "absent.csv was not found"),
        (["--reference", "team/absent"], "cannot be loaded"),
        (["--model-args", "dtyp=float32"], "Did you mean 'dtype'"),
        (["--apply_chat_template"], "has no chat template"),
        (["--lr", "1e38"], "NaN"),
    ],
    ids=str,
)
def test_bad_input(command, tmp_path, flags, message):
    code, _, log = command(*flags)
    assert code == 2 and message in log and "Traceback" not in log and "DECONIEP_DEBUG" not in log
    assert not list(tmp_path.iterdir())


def test_copies_of_an_item_count_once(fit, tmp_path):
    rows = [{"question": f"Lamp {n % 7}?", "choices": ["on", "off"], "answer": "on"} for n in range(21)]
    with pytest.raises(DeconIEPError, match="7 distinct items and training needs 8"):
        fit(tasks=write_rows(tmp_path / "seven.json", rows))


def test_passing_failure_keeps_the_work_done(fit, model_folder, monkeypatch):
    create, loads = HFLM._create_model, []

    def flaky(self, pretrained, **arguments):
        loads.append(pretrained)
        if len(loads) == 2:
            raise OSError("Connection reset")
        create(self, pretrained, **arguments)

    monkeypatch.setattr(HFLM, "_create_model", flaky)
    with pytest.raises(DeconIEPError, match="Connection reset"):
        fit()
    fit()
    assert loads == [model_folder(seed=1), model_folder(), model_folder()]


def test_model_spread_over_devices_trains_the_same(fit, tmp_path):
    spread = f"parallelize=True,max_cpu_memory=90KB,offload_folder={tmp_path / 'offload'}"
    result = fit("spread", model_args=spread, reference_args=spread, lr=1e-2)
    assert result.kl_after == pytest.approx(fit(lr=1e-2).kl_after, abs=1e-4) and result.kl_after != result.kl_before
