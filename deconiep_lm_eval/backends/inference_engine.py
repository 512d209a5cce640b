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
from deconiep_lm_eval.stats.likelihood import Likelihood

ENCODER_ARGUMENTS = (*PROMPT_ARGUMENTS, "pretrained", "tokenizer", "revision", "trust_remote_code", "token")
# For each token of a sequence but the first: its log-probability, and whether it is the likeliest.
SequenceScores = list[tuple[float, bool]]


class Completion(NamedTuple):
    """`sampling` has the names of vLLM and of OpenAI."""

    prompt: Tokens
    sampling: dict[str, Any]


def encoder_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """For the `CausalLM` that makes the tokens. It never loads its weights."""
    renamed = {"max_model_len": "max_length", "custom_prefix_token_id": "prefix_token_id"}
    given = {renamed.get(name, name): value for name, value in arguments.items()}
    return {name: value for name, value in given.items() if name in ENCODER_ARGUMENTS} | {"device": "cpu"}


def sequence_of(request: Request) -> Tokens:
    return (*request.prompt, *request.rest, request.targets[-1])


def likelihood_of(request: Request, scores: SequenceScores) -> Likelihood:
    values, greedy = zip(*scores[request.length - len(request.targets) : request.length], strict=True)
    return Likelihood(sum(values), all(greedy), len(values), values[0], list(values))


class InferenceEngine(TokenEngine):
    def __init__(self, encoder: CausalLM, arguments: Mapping[str, Any]) -> None:
        super().__init__(encoder)
        self.context = encoder.max_length
        # Unlike `hf`, they take in the last token that is scored, and must then write one.
        encoder._max_length = self.context - 2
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
        found = dict(zip(sent, self.score_sequences(sent), strict=True))
        return [likelihood_of(request, found[carriers[sequence_of(request)]]) for request in requests]

    def respond(self, kind: str, requests: Sequence[Any]) -> list[Any]:
        lm = self.encoder
        if kind == "generate_until":
            return self.answers(requests, self.complete([self.completion(request) for request in requests]))
        if kind == "loglikelihood":
            pairs = lm.encode_pairs([request.args for request in requests])
            return [each[:2] for each in self.token_scores([Request.fitted(*pair, lm.max_length) for pair in pairs])]
        windows = [lm.rolling_windows(request.args[0]) for request in requests]
        found = iter(self.token_scores([window for own in windows for window in own]))
        return [sum(next(found).total for _ in own) for own in windows]

    def completion(self, request: Any) -> Completion:
        options = dict(normalize_gen_kwargs(request.args[1], self.max_gen_toks))
        most, sampled, stops = map(options.pop, ("max_gen_toks", "do_sample", "until"))
        if not sampled:  # With no temperature, `hf` is greedy and vLLM samples.
            options["temperature"] = 0
        # As in the harness's `vllm`, a stop does not end the reasoning.
        stops = handle_stop_sequences([] if think_end(self.encoder) else [*stops], self.encoder.tokenizer.eos_token)
        sampling = self._with_reasoning({"max_tokens": most, "stop": [*filter(None, stops)], **options})
        return Completion(tuple(self.encoder.encode_prompt(request.args[0], most)), sampling)

    def answers(self, requests: Sequence[Any], texts: Sequence[str]) -> list[str]:
        stops = (normalize_gen_kwargs(request.args[1], self.max_gen_toks)["until"] for request in requests)
        return [postprocess_generated_text(*each, think_end(self.encoder)) for each in zip(texts, stops, strict=True)]

    def draft(self, requests: Sequence[Generative]) -> list[Draft]:
        """No stop is sent, since a draft ends with the whole token that holds one."""
        lm, asked = self.encoder, list(map(self._draft_request, requests))
        greedy = self._with_reasoning({"temperature": 0})
        texts = self.complete([Completion(tuple(a.prompt), greedy | {"max_tokens": a.most_tokens}) for a in asked])
        drafts = []
        for (prompt, _), own, text in zip(requests, asked, texts, strict=True):
            tokens = written_tokens(lm, prompt, text) if text else []
            reasoning = as_draft(lm, tokens).reasoning
            cut = len(written_tokens(lm, prompt, reasoning)) if reasoning else 0
            drafts.append(as_draft(lm, [*tokens[:cut], *up_to_stop(lm, tokens[cut:], own.stops)]))
        return drafts

    def _with_reasoning(self, sampling: dict[str, Any]) -> dict[str, Any]:
        """The token that ends it may be a special one."""
        return {"skip_special_tokens": False} | sampling if think_end(self.encoder) else sampling
