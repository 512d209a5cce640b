"""Auxiliary items as tokens, for the checkpoint and for the reference. No weights are needed for this."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from lm_eval.models.utils import normalize_gen_kwargs

from deconiep_lm_eval.backends.causal_lm import CausalLM, TokenPair
from deconiep_lm_eval.decontamination.training.run import TrainingRun
from deconiep_lm_eval.harness.items import Item, Question
from deconiep_lm_eval.runtime.errors import DeconIEPError

log = logging.getLogger(__name__)

_ANSWER_TOKENS = 64
_TEXT_TOKENS = 512


@dataclass(frozen=True)
class Example:
    item_id: str
    over_choices: bool
    pairs: list[TokenPair]
    reference_pairs: list[TokenPair]
    """The same tokens, unless the reference has another vocabulary."""
    stops: list[str] | None = None
    """Set for a generative item, whose continuation the reference has yet to write."""
    answer_tokens: int = 0
    rolling: bool = False


def vocabulary_conflict(checkpoint: CausalLM, reference: CausalLM, used: set[int]) -> str | None:
    """Why the reference cannot take the checkpoint's token ids `used`, or None if it can."""
    # A chat model renames spare tokens of its base for its template. The ids still mean the same rows.
    added = {*checkpoint.tokenizer.added_tokens_decoder, *reference.tokenizer.added_tokens_decoder}
    first, second = (
        {token: id_ for token, id_ in lm.tokenizer.get_vocab().items() if id_ not in added}
        for lm in (checkpoint, reference)
    )
    if first != second:
        return f"their tokenizers differ ({len(checkpoint.tokenizer)} and {len(reference.tokenizer)} tokens)"
    rows = max(reference.config.get_text_config().vocab_size, len(reference.tokenizer) if reference.peft else 0)
    if max(used) >= rows:
        return f"the prompts hold token {max(used)}, and the reference has embeddings for only {rows}"
    return None


def build_examples(run: TrainingRun, items: Sequence[Item], objective: str | None) -> list[Example]:
    prompt, checkpoint, reference = run.benchmark.prompt, run.checkpoint.encoder, run.reference.encoder
    run.benchmark.reseed_shots()
    instances = [Question(item, item.instances(prompt)).choice_requests for item in items]
    examples = [_example(item, group, objective, checkpoint) for item, group in zip(items, instances, strict=True)]
    used = {token for example in examples for pair in example.pairs for part in pair for token in part}
    if (conflict := vocabulary_conflict(checkpoint, reference, used)) is None:
        return examples
    if not all(example.over_choices for example in examples):
        raise DeconIEPError(
            f"Token-level KL needs the reference to share the checkpoint's vocabulary, but {conflict}. Use a "
            "reference of the same family or, on a multiple-choice task, --objective choices."
        )
    log.warning(f"The reference scores the same text with its own tokenizer, because {conflict}.")
    return [
        Example(example.item_id, True, example.pairs, reference.encode_pairs([request.args for request in group]))
        for example, group in zip(examples, instances, strict=True)
    ]


def _example(item: Item, instances: list, objective: str | None, encoder: CausalLM) -> Example:
    if objective == "choices" and len(instances) < 2:
        raise DeconIEPError(f"{item.task_name} has items with no choices to compare. Use --objective tokens.")
    first = instances[0]
    if first.request_type == "generate_until":
        options = normalize_gen_kwargs(first.args[1], encoder.max_gen_toks)
        pairs: list[TokenPair] = [(encoder.encode_prompt(first.args[0], options["max_gen_toks"]), [])]
        return Example(item.id, False, pairs, pairs, options["until"], min(options["max_gen_toks"], _ANSWER_TOKENS))
    if first.request_type == "loglikelihood_rolling":
        tokens = encoder.tok_encode(first.args[0])[: min(encoder.max_length, _TEXT_TOKENS)]
        pairs = [([encoder.prefix_token_id], tokens)]
        encoder.check_scorable(("", first.args[0]), *pairs[0])
        return Example(item.id, False, pairs, pairs, rolling=True)
    pairs = encoder.encode_pairs([request.args for request in instances])
    return Example(item.id, len(pairs) > 1 and objective != "tokens", pairs, pairs)
