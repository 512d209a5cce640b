"""The reference that an audit finds for itself, and the one that a generator recorded."""

import json
import shutil

import pytest
import yaml
from local_hub import TOKEN

from deconiep_lm_eval import AuditSettings, DeconIEPError, audit
from deconiep_lm_eval.auditing.base_model import with_reference
from deconiep_lm_eval.models.arguments import parsed_arguments
from deconiep_lm_eval.models.hf_engine import hf_model
from deconiep_lm_eval.models.reference import recorded_reference, reference_record

QUANTISED = {"quantization_config": {"quant_method": "fp8"}}


def files(base=None, relation=None, **config):
    card = {key: value for key, value in {"base_model": base, "base_model_relation": relation}.items() if value}
    return {"README.md": f"---\n{yaml.safe_dump(card)}---\n".encode(), "config.json": json.dumps(config).encode()}


@pytest.fixture
def found(hub, tmp_path):
    hub.repositories |= {"team/base": files(), "team/tuned": files("team/base")}

    def call(model, model_args="", **more):
        model_args = ",".join(filter(None, [model_args, f"cache_dir={tmp_path}"]))
        return with_reference(
            AuditSettings(model=str(model), model_args=model_args, tasks="any", out=tmp_path, **more)
        ).settings

    return call


@pytest.mark.parametrize(
    ("copy", "model_args"),
    [
        (files("team/tuned", "quantized"), ""),
        (files("team/tuned", **QUANTISED), ""),
        (files("team/tuned", text_config=QUANTISED), ""),
        (files("team/tuned"), "gptqmodel=True"),
        ({"README.md": files("team/tuned")["README.md"], "q4.gguf": b"GGUF"}, "gguf_file=q4.gguf"),
        (files("team/tuned") | {"q/config.json": json.dumps(QUANTISED).encode()}, "subfolder=q"),
        (files("team/eight-bits", "quantized"), "revision=v2"),
    ],
)
def test_a_quantised_copy_is_followed_to_the_real_base(hub, found, copy, model_args):
    hub.repositories |= {"team/copy": copy, "team/eight-bits": files("team/tuned", **QUANTISED)}
    assert found("team/copy", model_args).reference == "team/base"


def test_a_fine_tune_keeps_the_base_that_it_names(hub, found):
    hub.repositories |= {"team/stated": files("team/tuned", "finetune", **QUANTISED), "team/plain": files("team/tuned")}
    assert found("team/stated").reference == found("team/plain").reference == "team/tuned"


@pytest.mark.parametrize(
    ("others", "message"),
    [
        ({"team/a": files("team/base", "quantized")}, "quantised copy of 'team/base'.* names no base_model"),
        ({"team/a": files("team/gone", "quantized")}, "quantised copy of 'team/gone'.* no Hub repository"),
        ({"team/a": files("Team/A")}, "names the model itself"),
        ({"team/a": files("team/b", "quantized"), "team/b": files("team/a", "quantized")}, "only quantised copies"),
        ({f"team/{'a' * n}": files(f"team/{'a' * (n + 1)}", "quantized") for n in range(1, 20)}, "only quantised"),
    ],
)
def test_the_same_weights_are_never_the_reference(hub, found, others, message):
    hub.repositories |= others
    with pytest.raises(DeconIEPError, match=f"{message}.*--reference"):
        found("team/a")


@pytest.mark.parametrize("named", ["team/own", "{folder}/../model"])
def test_a_folder_whose_card_names_itself_is_refused(hub, found, tmp_path, named):
    (folder := tmp_path / "model").mkdir()
    hub.repositories["team/own"] = files("team/own")
    (folder / "README.md").write_bytes(files(named.format(folder=folder))["README.md"])
    with pytest.raises(DeconIEPError, match="names the model itself"):
        found(folder)


def test_a_gated_or_missing_model_is_not_blamed_on_its_card(hub, found):
    hub.gated.add("team/tuned")
    for name, message in (("team/tuned", "is gated"), ("team/gone", "no Hub repository"), ("/gone", "was not found")):
        with pytest.raises(DeconIEPError, match=message):
            found(name)
    assert found("team/tuned", f"token={TOKEN}").reference == "team/base"


def test_a_copy_of_a_leaked_model_does_not_pass(leaks, tmp_path):
    tuned, copy = (shutil.copytree(leaks.model("whole"), tmp_path / name) for name in ("tuned", "copy"))
    (tuned / "README.md").write_bytes(files(leaks.model("base"))["README.md"])
    (copy / "README.md").write_bytes(files(str(tuned), "quantized")["README.md"])
    report = audit(AuditSettings(model=str(copy), tasks=leaks.file, limit=60, out=tmp_path / "out"))
    assert (report["verdict"], report["reference"]["name"]) == ("inflated", leaks.model("base"))


PROMPTS = "enable_thinking=True,think_end_token=</think>,add_bos_token=True,prefix_token_id=2,max_length=64"


@pytest.mark.parametrize("adapter", ["", ",peft=adapter"])
@pytest.mark.parametrize("own", ["", "dtype=float16,max_length=32"])
def test_the_reference_is_prompted_as_the_checkpoint_is(found, adapter, own):
    inherited = parsed_arguments(found("team/tuned", PROMPTS + adapter, reference_args=own).reference_args)
    assert inherited.items() >= (parsed_arguments(PROMPTS) | parsed_arguments(own)).items()


def test_a_recorded_reference_is_prompted_as_in_training(model_folder):
    given = {"pretrained": model_folder(), "chat_template_args": {"mood": "calm"}} | parsed_arguments(PROMPTS)
    checkpoint = hf_model("The checkpoint", {"pretrained": model_folder()}, None)
    reference = recorded_reference(
        reference_record(given | {"attn_implementation": "a/kernel"}), None, None, checkpoint
    )
    assert reference.arguments.items() >= given.items() and "attn_implementation" not in reference.arguments
