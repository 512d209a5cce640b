"""The reference at scoring time: finding it again, and making room for it."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from deconiep_lm_eval.credentials import without_secrets
from deconiep_lm_eval.errors import DeconIEPError
from deconiep_lm_eval.harness.loading import CausalLM, PromptEncoder, device_arguments, parsed_arguments
from deconiep_lm_eval.harness.reader import Reader, hub_revisions
from deconiep_lm_eval.harness.score_store import shared_cache
from deconiep_lm_eval.scoring.scorer import Scorer

log = logging.getLogger(__name__)

_FOLDERS = ("pretrained", "peft", "delta", "tokenizer")
# A generator may come from a stranger. It may say which weights to read, but never run code or write files.
_HARMLESS = {
    *_FOLDERS,
    *("revision", "subfolder", "gguf_file", "dtype", "softmax_dtype", "mixed_precision_dtype", "parallelize"),
    *("add_bos_token", "prefix_token_id", "use_fast_tokenizer", "max_length", "truncation"),
}
_INHERITED = ("trust_remote_code", "token")


def reference_record(arguments: dict[str, Any]) -> dict[str, Any]:
    """For a generator's config. Folders are made absolute, since scoring may start elsewhere."""
    kept = {name: value for name, value in without_secrets(arguments).items() if name not in ("device", *_INHERITED)}
    for name in _FOLDERS:
        if isinstance(kept.get(name), str) and Path(kept[name]).exists():
            kept[name] = str(Path(kept[name]).resolve())
    return {"reference_arguments": kept, "reference_revisions": hub_revisions(arguments)}


def reference_arguments(
    record: Mapping[str, Any], source: Any, own: str | Mapping[str, Any] | None, checkpoint: Mapping[str, Any]
) -> dict[str, Any]:
    """`source` and `own` are the user's `reference` and `reference_args`. The second replaces the recorded ones."""
    if checkpoint.get("tp_plan"):
        raise DeconIEPError("tp_plan does not work with a gate. Use parallelize=True to spread a model over devices.")
    recorded = dict(record["reference_arguments"])
    name = str(source or recorded["pretrained"])
    if own is None:
        if ignored := sorted(recorded.keys() - _HARMLESS):
            log.warning(f"The reference loads without {', '.join(ignored)}, unless you repeat them in reference_args.")
        own = {key: value for key, value in recorded.items() if key in _HARMLESS}
    elif not isinstance(own, Mapping):
        own = parsed_arguments(str(own).replace(";", ","))
    if Path(name).is_absolute() and not Path(name).exists():
        raise DeconIEPError(
            f"The gate compares each item with the reference '{name}', which was not found. "
            "Add reference=FOLDER_OR_HUB_ID to --model_args."
        )
    inherited = {key: checkpoint[key] for key in _INHERITED if checkpoint.get(key)}
    arguments = device_arguments(checkpoint.get("device")) | inherited | {**own, "pretrained": name}
    PromptEncoder(**arguments)  # A reference that cannot be loaded is refused before any weights are.
    _warn_if_revised(record, arguments)
    return arguments


def take_turns(lm: CausalLM, scorer: Scorer, own: dict[str, Any], theirs: dict[str, Any]) -> tuple[Reader, Reader]:
    """Readers for a loaded checkpoint and its reference. The first gives up its weights while the second has any."""
    batch_size = None if lm.batch_size == "auto" else lm.batch_size
    ours = isinstance(lm.pretrained, str)  # A model that was given as an object cannot be loaded again.

    def bring_back() -> tuple[CausalLM, Scorer]:
        reference.release()
        if lm._model is None:
            lm._model = CausalLM(lm.pretrained, **own)._model
            scorer.forward.model = lm.model
        if ours:
            lm.model.requires_grad_(False)
        return lm, scorer

    def put_away() -> None:
        if ours:
            lm._model = scorer.forward.model = None
        checkpoint.release()

    checkpoint = Reader("The checkpoint", bring_back, None, batch_size)
    reference = Reader.of("The reference", theirs, shared_cache(), batch_size, put_away)
    checkpoint.loaded()
    return checkpoint, reference


def _warn_if_revised(record: Mapping[str, Any], arguments: dict[str, Any]) -> None:
    then, now = record.get("reference_revisions", {}), hub_revisions(arguments)
    for part in then.keys() & now.keys():
        if then[part] != now[part]:
            log.warning(
                f"The gate was set against revision {then[part]} of the reference, but '{arguments[part]}' is at "
                f"{now[part]}. Train again, or add reference_args=revision={then[part]}."
            )
