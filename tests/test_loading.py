"""Models that are gated, missing or quantised."""

import json
import os
import shutil
from pathlib import Path

import peft
import pytest
import tiny
from huggingface_hub import constants
from local_hub import TOKEN

from deconiep_lm_eval import DeconIEPError
from deconiep_lm_eval.backends.causal_lm import CausalLM
from deconiep_lm_eval.backends.identity import model_key


@pytest.fixture
def gated(hub, model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("HF_TOKEN", raising=False)
    adapter = peft.get_peft_model(tiny.build_model("llama"), peft.LoraConfig(init_lora_weights=False))
    adapter.save_pretrained(tmp_path / "adapter")
    for name, folder in (("team/model", model_folder()), ("team/adapter", tmp_path / "adapter")):
        hub.repositories[name] = {file.name: file.read_bytes() for file in Path(folder).iterdir()}
        hub.gated.add(name)
    return hub


@pytest.mark.parametrize("more", [{}, {"peft": "team/adapter"}])
def test_a_token_opens_every_part_of_a_gated_model(gated, more):
    lm = CausalLM("team/model", token=TOKEN, **more).load_weights()
    assert tiny.scores(lm, [("the", " lamp")]) < 0 and "HF_TOKEN" not in os.environ


@pytest.mark.parametrize("load", [lambda given: CausalLM(**given).load_weights(), model_key], ids=["weights", "key"])
@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"pretrained": "team/model"}, "'team/model' cannot be loaded: it is gated.*HF_TOKEN"),
        ({"pretrained": "team/model", "token": "hf_wrong"}, "it is gated"),
        ({"pretrained": "team/gone"}, "'team/gone' cannot be loaded: no folder and no Hub repository.*private"),
        ({"peft": "team/adapter"}, "'team/adapter' cannot be loaded: it is gated"),
    ],
)
def test_the_hub_s_refusal_is_named(gated, model_folder, load, given, message):
    with pytest.raises(DeconIEPError, match=message) as refusal:
        load({"pretrained": model_folder()} | given)
    assert "hf_wrong" not in str(refusal.value)


def test_a_repository_with_no_config_and_a_hub_out_of_reach(gated, monkeypatch):
    gated.repositories["team/empty"] = {}
    with pytest.raises(DeconIEPError, match=r"has no config\.json"):
        model_key({"pretrained": "team/empty"})
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(DeconIEPError, match="out of reach"):
        CausalLM("team/model")


@pytest.mark.parametrize("name", ["load_in_4bit", "load_in_8bit", "bnb_4bit_compute_dtype", "quantization_config"])
def test_quantising_on_load_is_refused_before_the_weights(model_folder, name):
    with pytest.raises(DeconIEPError, match=f"cannot quantise .* remove {name}.* save_pretrained"):
        CausalLM(model_folder(), **{name: True})


def test_simulate_refuses_a_quantised_base(cli, model_folder, quiz, general, tmp_path):
    config = shutil.copytree(model_folder(), tmp_path / "base") / "config.json"
    stored = {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}
    config.write_text(json.dumps(json.loads(config.read_text()) | stored))
    flags = ["--base", config.parent, "--tasks", quiz, "--general", general, "--out", tmp_path / "out"]
    code, _, log = cli("simulate", *flags)
    assert code == 2 and "is quantised" in log and "--lora-rank" in log and not list(tmp_path.glob("out*"))
