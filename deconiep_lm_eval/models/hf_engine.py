"""The harness's `hf` as an engine: one pass over a prefix tree for each reading, with figures for every token."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lm_eval.models.utils import normalize_gen_kwargs

from deconiep_lm_eval.detection.item_text import Draft, Generative, ItemText
from deconiep_lm_eval.detection.reading import Reading
from deconiep_lm_eval.errors import DeconIEPError
from deconiep_lm_eval.models.arguments import both_arguments
from deconiep_lm_eval.models.causal_lm import CausalLM
from deconiep_lm_eval.models.chat import chat_prompt
from deconiep_lm_eval.models.drafts import DraftRequest, as_draft, greedy_tokens
from deconiep_lm_eval.models.engine import Engine, draft_room
from deconiep_lm_eval.models.identity import model_key
from deconiep_lm_eval.models.item_tokens import item_passages
from deconiep_lm_eval.models.model import Model, take_turns
from deconiep_lm_eval.models.score_store import ScoreStore
from deconiep_lm_eval.scoring.likelihood import UNREAD
from deconiep_lm_eval.settings import AuditSettings, TrainSettings
from deconiep_lm_eval.storage import shared_cache

# Not the vocabulary, which tuning often extends.
_ARCHITECTURE = ("model_type", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")


class HFEngine(Engine):
    white_box: CausalLM

    def __init__(self, lm: CausalLM) -> None:
        self.white_box = lm

    def load(self) -> CausalLM:
        # Loading draws random numbers, and sampled answers must not depend on what was cached.
        with torch.random.fork_rng(devices=[]):
            return self.white_box.load_weights()

    def unload(self) -> None:
        self.white_box.drop_weights()

    def chat_template(self) -> Callable[..., str]:
        if not self.white_box.tokenizer.chat_template:
            raise DeconIEPError(f"'{self.white_box.pretrained}' has no chat template. Drop --apply_chat_template.")
        return partial(chat_prompt, self.white_box)

    def markers(self) -> list[str]:
        added = self.white_box.tokenizer.added_tokens_decoder.values()
        return [token.content for token in added if token.content.strip()]

    def architecture(self) -> tuple[Any, ...]:
        config = self.white_box.config.get_text_config()
        return tuple(getattr(config, name, None) for name in _ARCHITECTURE)

    def check(self, request: Any) -> None:
        if request.request_type == "generate_until":
            options = normalize_gen_kwargs(request.args[1], self.white_box.max_gen_toks)
            self.white_box.encode_prompt(request.args[0], options["max_gen_toks"])

    def respond(self, kind: str, requests: Sequence[Any]) -> list[Any]:
        return self.load().respond(kind, requests)

    @torch.no_grad()
    def draft(self, requests: Sequence[Generative]) -> list[Draft]:
        """With its stop, if it reaches one."""
        lm, asked = self.load(), []
        for prompt, given in requests:
            options = normalize_gen_kwargs(given, lm.max_gen_toks)
            most = draft_room(options, lm.think_end_token is not None)
            asked.append(DraftRequest(lm.encode_prompt(prompt, most), options["until"], most))

        def write(size: int) -> list[list[int]]:
            return [
                row for start in range(0, len(asked), size) for row in greedy_tokens(lm, asked[start : start + size])
            ]

        return [as_draft(lm, answer) for answer in lm.within_memory(write)]

    def read(self, texts: Sequence[ItemText]) -> list[Reading]:
        lm = self.load()
        items = [item_passages(lm, text) for text in texts]
        flat = list({passage.request: None for item in items for part in item for passage in part if passage})
        scored = lm.within_memory(lambda size: dict(lm.scorer.token_scores(flat, size, lm.softmax_dtype, True, True)))
        found = {request: scored[index] for index, request in enumerate(flat)}
        return [
            Reading(*([found[each.request].at(each.places) if each else UNREAD for each in part] for part in item))
            for item in items
        ]


def hf_model(label: str, arguments: dict[str, Any], scores: Path | None, batch_size: int | None = None) -> Model:
    """With its scores kept in the folder `scores`. A model that cannot be found is refused here."""
    usual: dict[str, Any] = {"batch_size": batch_size or "auto"}
    engine = HFEngine(CausalLM(**usual | arguments))
    return Model(label, arguments, engine, ScoreStore(scores, model_key(arguments)) if scores else None)


def checkpoint_of(settings: TrainSettings | AuditSettings, scores: Path | None) -> Model:
    return hf_model("The checkpoint", both_arguments(settings)[0], scores, settings.items_per_pass)


def reference_of(settings: TrainSettings | AuditSettings, checkpoint: Model) -> Model:
    """Its scores are kept for other checkpoints too."""
    reference = hf_model("The reference", both_arguments(settings)[1], shared_cache(), settings.items_per_pass)
    take_turns(checkpoint, reference)
    return reference
