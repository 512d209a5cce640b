"""`toy:WIDTH`, a model with random weights, for trying a config with no download."""

import re
import shutil
from pathlib import Path

from deconiep_lm_eval.research.experiments.stored import lock_for

_TOY = re.compile(r"toy:([1-9]\d{0,2})")


def model_source(name: str, folder: Path, build: bool = True) -> str:
    """What to load for a model's name: the name itself, or the place in `folder` of the toy that it asks for."""
    if not (match := _TOY.fullmatch(name)):
        return name
    path = folder / f"toy-{match[1]}"
    if build:
        with lock_for(path):
            if not path.exists():
                scratch = path.with_name(f".{path.name}.writing")
                shutil.rmtree(scratch, ignore_errors=True)
                _save_toy(int(match[1]), scratch)
                scratch.rename(path)
    return str(path)


def _save_toy(width: int, folder: Path) -> None:
    import torch
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    vocabulary = ["</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    bytewise = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, []))
    bytewise.pre_tokenizer, bytewise.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=bytewise, eos_token="</s>", pad_token="</s>").save_pretrained(folder)
    shape = {"num_hidden_layers": 2, "num_attention_heads": 1, "head_dim": 16, "intermediate_size": 2 * width}
    tokens = {"vocab_size": len(vocabulary), "bos_token_id": None, "eos_token_id": 0, "max_position_embeddings": 1024}
    torch.manual_seed(0)
    LlamaForCausalLM(LlamaConfig(hidden_size=width, **shape, **tokens)).save_pretrained(folder)
