"""What vLLM and a server share: they score whole sequences and complete prompts, and give no gradients."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from lm_eval.models.utils import handle_stop_sequences, normalize_gen_kwargs, postprocess_generated_text

from deconiep_lm_eval.backends.arguments import PROMPT_ARGUMENTS
from deconiep_lm_eval.backends.causal_lm import CausalLM
from deconiep_lm_eval.backends.drafts import as_draft, think_end, up_to_stop, written_tokens
from deconiep_lm_eval.backends.scoring.request import Request, Tokens
from deconiep_lm_eval.backends.token_engine import TokenEngine
from deconiep_lm_eval.harness.item_text import Draft, Generative
from deconiep_lm_eval.stats.likelihoods import Likelihood

ENCODER_ARGUMENTS = (*PROMPT_ARGUMENTS, "pretrained", "tokenizer", "revision", "trust_remote_code", "token")
# For each token of a sequence but the first: its log-probability, and whether it is the likeliest.
SequenceScores = list[tuple[float, bool]]


class Completion(NamedTuple):
    """A prompt to continue, with sampling parameters under the names that vLLM and OpenAI use."""

    prompt: Tokens
    sampling: dict[str, Any]


def encoder_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of the `CausalLM` that makes an engine's tokens, and never loads its weights."""
    renamed = {"max_model_len": "max_length", "custom_prefix_token_id": "prefix_token_id"}
    as_for_hf = {renamed.get(name, name): value for name, value in arguments.items()}
    return {name: value for name, value in as_for_hf.items() if name in ENCODER_ARGUMENTS} | {"device": "cpu"}


def sequence_of(request: Request) -> Tokens:
    return (*request.prompt, *request.rest, request.targets[-1])


def likelihood_of(request: Request, scores: SequenceScores) -> Likelihood:
    """The likelihood of the request's targets, from the scores of a sequence that begins with the request."""
    values, greedy = zip(*scores[request.length - len(request.targets) : request.length], strict=True)
    return Likelihood(sum(values), all(greedy), len(values), values[0], list(values))


class InferenceEngine(TokenEngine):
    """An engine that scores and continues token ids, made from a model's `arguments`. A new back end writes:

    - `score_sequences(sequences)`: for each sequence, a (log-probability, is greedy) for every token but the first.
    - `complete(completions)`: for each `Completion`, the generated text without its prompt.
    - `load()`, and `unload()` if it holds weights. `load` is called before every batch, so it must be idempotent.
    """

    def __init__(self, arguments: Mapping[str, Any], encoder: CausalLM | None = None) -> None:
        super().__init__(encoder or CausalLM(**encoder_arguments(arguments)))
        self.context = self.encoder.max_length
        # Unlike `hf`, these engines take in the last token that is scored, and must then generate one.
        self.encoder.reserve_tokens(2)
        self.max_gen_toks = int(arguments.get("max_gen_toks", self.max_gen_toks))

    def score_sequences(self, sequences: Sequence[Tokens]) -> list[SequenceScores]:
        raise NotImplementedError

    def complete(self, completions: Sequence[Completion]) -> list[str]:
        raise NotImplementedError

    def token_scores(self, requests: Sequence[Request]) -> list[Likelihood]:
        # A sequence that another begins with, as a question does its choices, is not sent.
        carriers: dict[Tokens, Tokens] = {}
        carrier: Tokens = ()
        for sequence in sorted(set(map(sequence_of, requests)), reverse=True):
            carriers[sequence] = carrier = carrier if carrier[: len(sequence)] == sequence else sequence
        sent = sorted(set(carriers.values()))
        scores = dict(zip(sent, self.score_sequences(sent), strict=True))
        return [likelihood_of(request, scores[carriers[sequence_of(request)]]) for request in requests]

    def respond(self, kind: str, requests: Sequence[Any]) -> list[Any]:
        lm = self.encoder
        if kind == "generate_until":
            return self.answers(requests, self.complete([self.completion(request) for request in requests]))
        if kind == "loglikelihood":
            pairs = lm.encode_pairs([request.args for request in requests])
            return [score[:2] for score in self.token_scores([Request.fitted(*pair, lm.max_length) for pair in pairs])]
        windows = [lm.rolling_windows(request.args[0]) for request in requests]
        scores = iter(self.token_scores([window for text_windows in windows for window in text_windows]))
        return [sum(next(scores).total for _ in text_windows) for text_windows in windows]

    def completion(self, request: Any) -> Completion:
        options = dict(normalize_gen_kwargs(request.args[1], self.max_gen_toks))
        max_tokens, sampled, stops = map(options.pop, ("max_gen_toks", "do_sample", "until"))
        if not sampled:  # With no temperature, `hf` is greedy and vLLM samples.
            options["temperature"] = 0
        # As in the harness's `vllm`, a stop does not end the reasoning.
        stops = handle_stop_sequences([] if think_end(self.encoder) else [*stops], self.encoder.tokenizer.eos_token)
        sampling = self._with_reasoning({"max_tokens": max_tokens, "stop": [*filter(None, stops)], **options})
        return Completion(tuple(self.encoder.encode_prompt(request.args[0], max_tokens)), sampling)

    def answers(self, requests: Sequence[Any], texts: Sequence[str]) -> list[str]:
        """The generated `texts` as the harness returns them: cut at a stop, and with no reasoning."""
        stops = (normalize_gen_kwargs(request.args[1], self.max_gen_toks)["until"] for request in requests)
        return [postprocess_generated_text(*pair, think_end(self.encoder)) for pair in zip(texts, stops, strict=True)]

    def draft(self, requests: Sequence[Generative]) -> list[Draft]:
        """The opening of each greedy answer. No stop is sent: a draft ends with the whole token that holds one."""
        lm, encoded = self.encoder, list(map(self.draft_request, requests))
        greedy = self._with_reasoning({"temperature": 0})
        texts = self.complete([Completion(tuple(r.prompt), greedy | {"max_tokens": r.max_tokens}) for r in encoded])
        drafts = []
        for (prompt, _), request, text in zip(requests, encoded, texts, strict=True):
            tokens = written_tokens(lm, prompt, text) if text else []
            reasoning = as_draft(lm, tokens).reasoning
            cut = len(written_tokens(lm, prompt, reasoning)) if reasoning else 0
            drafts.append(as_draft(lm, [*tokens[:cut], *up_to_stop(lm, tokens[cut:], request.stops)]))
        return drafts

    def _with_reasoning(self, sampling: dict[str, Any]) -> dict[str, Any]:
        """`sampling`, set to keep special tokens if the model reasons, since one of them may end the reasoning."""
        return {"skip_special_tokens": False} | sampling if think_end(self.encoder) else sampling
