"""The one interface for reading a model. It asks for nothing but the harness's three request types."""

import gc
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.models.utils import normalize_gen_kwargs

from deconiep_lm_eval.detection.item_text import Generative, ItemText
from deconiep_lm_eval.detection.reading import Reading
from deconiep_lm_eval.scoring.likelihood import UNREAD, Likelihood

if TYPE_CHECKING:
    from deconiep_lm_eval.models.causal_lm import CausalLM

DRAFT_TOKENS = 32


class Engine:
    """Any model of the harness, made when it is first needed. A subclass may read faster, or read more."""

    white_box: "CausalLM | None" = None
    """The further capability: embeddings that take δ, and gradients."""

    def __init__(self, make: Callable[[], LM]) -> None:
        self._make, self._lm = make, None

    def load(self) -> Any:
        self._lm = self._lm or self._make()
        return self._lm

    def unload(self) -> None:
        self._lm = None
        gc.collect()

    def chat_template(self) -> Callable[..., str]:
        return lambda *args, **kwargs: self.load().apply_chat_template(*args, **kwargs)

    def markers(self) -> list[str]:
        """The special tokens, such as those that part the turns of a chat, where they are known."""
        return []

    def respond(self, kind: str, requests: Sequence[Any]) -> list[Any]:
        return list(getattr(self.load(), kind)(list(requests)))

    def draft(self, requests: Sequence[Generative]) -> list[str]:
        """The opening of each greedy answer."""
        asked = []
        for prompt, given in requests:
            options = normalize_gen_kwargs(given)
            greedy = {"until": options["until"], "do_sample": False, "temperature": 0.0}
            asked.append((prompt, greedy | {"max_gen_toks": min(options["max_gen_toks"], DRAFT_TOKENS)}))
        return self._ask("generate_until", asked)

    def read(self, texts: Sequence[ItemText]) -> list[Reading]:
        passages = [[(text.prompt[: text.own.question_start], text.question), *text.pairs] for text in texts]
        wanted = {(before, part): None for own in passages for before, text in own for part in (text, _opening(text))}
        asked = [pair for pair in wanted if pair[1]]
        found = dict(zip(asked, self._ask("loglikelihood", asked), strict=True))
        tokens = getattr(self.load(), "tok_encode", None) or (lambda text, **_: text.split())

        def likelihood(before: str, text: str) -> Likelihood:
            if not text:
                return UNREAD
            (total, greedy), count = found[before, text], len(tokens(text, add_special_tokens=False))
            return Likelihood(total, bool(greedy), count, found[before, _opening(text)][0])

        return [Reading(likelihood(*own[0]), [likelihood(*pair) for pair in own[1:]]) for own in passages]

    def _ask(self, kind: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        return self.respond(kind, [Instance(kind, {}, args, 0) for args in arguments]) if arguments else []


def _opening(text: str) -> str:
    return word[0] if (word := re.match(r"\s*\S+", text)) else text
