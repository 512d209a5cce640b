"""A model's embedding layer, read from its files without the other weights."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from deconiep_lm_eval.backends.causal_lm import CausalLM
from deconiep_lm_eval.backends.identity import hub_options
from deconiep_lm_eval.runtime.errors import UnsupportedError


def embedding_layer(lm: CausalLM, arguments: Mapping[str, Any]) -> Any:
    """The embedding layer as the model's own class, so that it scales what it looks up as it does under `hf`."""
    skeleton = lm.skeleton()
    layer = skeleton.get_input_embeddings()
    # A checkpoint may put other modules in front of its name.
    ending = next(name for name, module in skeleton.named_modules() if module is layer).rpartition(".")[2] + ".weight"

    def file(name: str) -> str | None:
        return cached_file(lm.pretrained, name, _raise_exceptions_for_missing_entries=False, **hub_options(arguments))

    names = [SAFE_WEIGHTS_NAME]
    if index := file(SAFE_WEIGHTS_INDEX_NAME):
        shards = json.loads(Path(index).read_bytes())["weight_map"]
        names = [shard for key, shard in shards.items() if key.endswith(ending)]
    for path in filter(None, map(file, names)):
        with safe_open(path, "pt") as stored:
            for key in sorted(stored.keys()):
                if key.endswith(ending) and stored.get_slice(key).get_shape() == list(layer.weight.shape):
                    layer.load_state_dict({"weight": stored.get_tensor(key)}, assign=True)
                    return layer.requires_grad_(False)
    raise UnsupportedError(
        f"No safetensors file of '{lm.pretrained}' holds its {ending} unquantised, and δ on vLLM is made from that. "
        "Save it again with save_pretrained, or drop engine=vllm."
    )
