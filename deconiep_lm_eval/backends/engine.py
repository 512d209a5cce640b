"""The one interface for reading a model. It asks for nothing but the harness's three request types."""

import gc
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.models.utils import normalize_gen_kwargs

from deconiep_lm_eval.harness.item_spans import ItemSpans
from deconiep_lm_eval.harness.item_text import Draft, Generative, ItemText, TextPair
from deconiep_lm_eval.stats.item_likelihoods import ItemLikelihoods
from deconiep_lm_eval.stats.likelihood import UNSCORED, Likelihood

if TYPE_CHECKING:
    from deconiep_lm_eval.backends.causal_lm import CausalLM

DRAFT_TOKENS = 32
PROBE = (
    "Question: A ferry leaves the harbour at 9:40 and reaches the island 85 minutes later. When does it arrive?\n"
    "A. 10:25\nB. 11:05\nAnswer: B, since an hour makes it 10:40, and twenty-five minutes are then left."
)
NO_PROMPT_SCORES = (
    "gives no log-probabilities of the prompt, and every sign of a leak is read from those. Use hf, vllm, or "
    "local-completions on a /v1/completions that honours echo and logprobs, as `vllm serve` does."
)


class Engine:
    """Any model of the harness, made when it is first needed. A subclass may read faster, or read more."""

    encoder: "CausalLM | None" = None
    """What makes its tokens, where it takes them from us."""
    white_box: "CausalLM | None" = None
    """The further capability: embeddings that take δ, and gradients."""
    behaviour: str | None = None
    """A digest of `probe`, for weights that we cannot see."""
    takes_memory = True
    items_per_call = 200
    """Each call's results are saved before the next."""

    def __init__(self, make: Callable[[], LM]) -> None:
        self._make, self._lm = make, None

    def load(self) -> Any:
        self._lm = self._lm or self._make()
        return self._lm

    def unload(self) -> None:
        if self._lm:
            self._lm = None
            gc.collect()

    def fits_beside(self, other: "Engine") -> bool:
        """Whether `other` may stay in memory as this one loads."""
        return not (self.takes_memory and other.takes_memory)

    def probe(self) -> list[float]:
        """Log-likelihoods of a fixed text, which tell one set of weights from another."""
        pairs = [(PROBE[: word.start()], word[0]) for word in re.finditer(r" \S+", PROBE)]
        return [total for total, _ in self._ask("loglikelihood", pairs)]

    def chat_template(self) -> Callable[..., str]:
        return lambda *args, **kwargs: self.load().apply_chat_template(*args, **kwargs)

    def markers(self) -> list[str]:
        """The special tokens, such as those that part the turns of a chat, where they are known."""
        return []

    def architecture(self) -> tuple[Any, ...] | None:
        """What tuning leaves as it is, where that is known."""
        return None

    def check(self, request: Any) -> None:
        """Refuse, with no weights loaded, a request that this model could not answer."""

    def respond(self, kind: str, requests: Sequence[Any]) -> list[Any]:
        return list(getattr(self.load(), kind)(list(requests)))

    def draft(self, requests: Sequence[Generative]) -> list[Draft]:
        """The harness leaves out any reasoning itself, but needs the room for it."""
        thinks = getattr(self.load(), "think_end_token", None) is not None
        asked = []
        for prompt, given in requests:
            options = normalize_gen_kwargs(given)
            greedy = {"until": options["until"], "do_sample": False, "temperature": 0.0}
            asked.append((prompt, greedy | {"max_gen_toks": draft_room(options, thinks)}))
        return [Draft("", text) for text in self._ask("generate_until", asked)]

    def draft_and_score(
        self, requests: Sequence[Generative], texts: Sequence[ItemText]
    ) -> tuple[list[Draft], dict[ItemText, ItemLikelihoods]]:
        """With readings of the requests' `texts`, drafted and not, if the engine gets them from the same pass."""
        return self.draft(requests), {}

    def score(self, texts: Sequence[ItemText]) -> list[ItemLikelihoods]:
        questions = [[_pieces(own) for own in text.questions] for text in texts]
        closings = [[_pieces(own.closing) for own in text.questions] for text in texts]
        answers = [[[(context + text.reasoning, answer)] for context, answer in text.pairs] for text in texts]
        pieces = (piece for item in questions + answers + closings for passage in item for piece in passage)
        asked = list({(before, part): None for before, text in pieces if text for part in (text, _opening(text))})
        found = dict(zip(asked, self._ask("loglikelihood", asked), strict=True))
        tokens = getattr(self.load(), "tok_encode", None) or (lambda text, **_: text.split())

        def likelihood(passage: list[TextPair]) -> Likelihood:
            if not (passage := [piece for piece in passage if piece[1]]):
                return UNSCORED
            totals, greedy = zip(*map(found.__getitem__, passage), strict=True)
            count = sum(len(tokens(text, add_special_tokens=False)) for _, text in passage)
            return Likelihood(sum(totals), all(greedy), count, found[passage[0][0], _opening(passage[0][1])][0])

        return [
            ItemLikelihoods(*([*map(likelihood, part)] for part in item))
            for item in zip(questions, answers, closings, strict=True)
        ]

    def _ask(self, kind: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        return self.respond(kind, [Instance(kind, {}, args, 0) for args in arguments]) if arguments else []


def _pieces(own: ItemSpans) -> list[TextPair]:
    return [(own.text[:start], own.text[start:end]) for start, end in own.spans]


def _opening(text: str) -> str:
    return word[0] if (word := re.match(r"\s*\S+", text)) else text


def draft_room(options: Mapping[str, Any], thinks: bool) -> int:
    """The tokens that it may take to reach the opening of an answer."""
    return int(options["max_gen_toks"] if thinks else min(options["max_gen_toks"], DRAFT_TOKENS))
