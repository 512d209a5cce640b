"""A stored result depends on content, and on nothing else."""

import os
import shutil

import pytest

from deconiep_lm_eval.backends.identity import model_key
from deconiep_lm_eval.runtime import keys


def flip_one_bit(file):
    before, content = file.stat(), bytearray(file.read_bytes())
    content[-5] ^= 1
    file.write_bytes(content)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("remembered_from", [0, 2**25], ids=["large", "small"])
@pytest.mark.parametrize("role", ["pretrained", "peft", "delta", "tokenizer"])
def test_one_bit_under_the_same_name_size_and_time_is_another_model(
    model_folder, tmp_path, monkeypatch, role, remembered_from
):
    monkeypatch.setattr(keys, "_REMEMBERED_FROM", remembered_from)
    monkeypatch.setattr(keys, "_SAMPLED_BLOCKS", 1)
    folder = shutil.copytree(model_folder(), tmp_path / "model")
    arguments = {"pretrained": model_folder(), role: str(folder)}
    before = model_key(arguments)
    (folder / "optimizer.pt").write_text("state")
    os.utime(folder / "config.json", (0, 0))
    assert (
        model_key(arguments) == before == model_key(arguments | {role: model_folder(), "token": "a", "device": "cpu"})
    )
    flip_one_bit(folder / "model.safetensors")
    assert model_key(arguments) != before


def test_a_large_file_is_read_whole_only_once(tmp_path, monkeypatch):
    monkeypatch.setattr(keys, "_REMEMBERED_FROM", 0)
    (tmp_path / "weights").write_bytes(b"0" * 10_000)
    first = keys.file_hash(tmp_path / "weights")
    monkeypatch.setattr(keys.hashlib, "file_digest", lambda *_: pytest.fail("It was read again."))
    assert keys.file_hash(tmp_path / "weights") == first
