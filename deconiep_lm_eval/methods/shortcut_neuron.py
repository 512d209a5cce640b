"""Shortcut Neuron (Zhu et al., 2025): give the neurons that the leak changed the reference's activations."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor
from tqdm import tqdm

from deconiep_lm_eval import Checkpoint, DeconIEPError, Method, Tuning, UnsupportedError
from deconiep_lm_eval.backends.causal_lm import CausalLM, vocabulary_conflict
from deconiep_lm_eval.harness.grading import graded_with
from deconiep_lm_eval.harness.items import Question
from deconiep_lm_eval.methods.base.patching import down_projections, last_token_activations, patched

Neurons = Mapping[int, Sequence[int]]  # By layer.
_BLOCK = 512
# From the source's share up to all: a fully tuned model keeps its leak in many more neurons.
_SHARES = (0.014, 0.05, 0.15, 0.4, 1.0)


@dataclass(frozen=True, kw_only=True)
class ShortcutNeuron(Method):
    """Patches the `share` of neurons with the highest comparative plus causal score. `neurons` lists each layer's.

    The causal score is measured for the `blocks` that differ most, on `causal_items` leaked items.
    """

    name = "shortcut-neuron"
    position = 6
    needs_reference = True
    needs_settings = ("neurons",)

    against: Literal["twin", "reference"] = "twin"
    share: Annotated[float, Field(ge=0, le=1)] | None = None
    blocks: NonNegativeInt = 12
    causal_items: PositiveInt = 24
    neurons: tuple[tuple[int, ...], ...] | None = None

    def check(self, checkpoint: Checkpoint) -> None:
        shapes, donor = [layer.weight.shape for layer in down_projections(checkpoint.lm.model)], _donor(checkpoint)
        conflict = vocabulary_conflict(checkpoint.model.encoder, donor, {0})
        if shapes != [layer.weight.shape for layer in down_projections(donor.model)] or conflict:
            raise UnsupportedError(
                f"shortcut-neuron needs a reference of the checkpoint's own shape, but "
                f"{conflict or 'their MLPs differ'}. Use the checkpoint's base."
            )
        if self.neurons is not None:
            widths = [layer.shape[1] for layer in last_token_activations(checkpoint.lm.model, [[0]])]
            inside = (0 <= n < width for width, layer in zip(widths, self.neurons, strict=False) for n in layer)
            if len(widths) != len(self.neurons) or not all(inside):
                raise DeconIEPError("These neurons were found for another model. Run `deconiep compare` on this one.")

    def tuned(self, tuning: Tuning) -> Self:
        if self.neurons is not None:
            return self
        if self.against == "reference":
            tuning = dataclasses.replace(tuning, twin=tuning.checkpoint.reference)
        differences = _comparative(tuning.only_leaked())
        top = max(float(layer.max()) for layer in differences) or 1.0
        scores = [layer / top for layer in differences]
        for (layer, start), causal in self._causal(tuning.only_leaked(self.causal_items), differences).items():
            scores[layer][start : start + _BLOCK] += causal
        shares = _SHARES if self.share is None else [self.share]
        return tuning.best([dataclasses.replace(self, share=share, neurons=_top(scores, share)) for share in shares])

    def respond(self, checkpoint: Checkpoint, requests: Sequence[Any]) -> list[Any]:
        chosen = {layer: neurons for layer, neurons in enumerate(self.neurons or ()) if neurons}
        return _answer_patched(checkpoint, chosen, requests)

    def _causal(self, tuning: Tuning, differences: list[Tensor]) -> dict[tuple[int, int], float]:
        """Each block's causal score, by layer and start: what patching costs the checkpoint − |the twin's cost|."""
        sizes = {
            (layer, start): float(by_neuron[start : start + _BLOCK].square().mean())
            for layer, by_neuron in enumerate(differences)
            for start in range(0, len(by_neuron), _BLOCK)
        }
        blocks = sorted(sizes, key=sizes.__getitem__, reverse=True)[: self.blocks]
        patches = [{layer: range(start, min(start + _BLOCK, len(differences[layer])))} for layer, start in blocks]
        costs, twin_costs = _plain_minus_patched(tuning.checkpoint, patches, tuning.questions), [0.0] * len(blocks)
        if self.against == "twin":
            twin_costs = _plain_minus_patched(tuning.twin, patches, tuning.questions)
        return {block: cost - abs(twin) for block, cost, twin in zip(blocks, costs, twin_costs, strict=True)}


def _donor(checkpoint: Checkpoint) -> CausalLM:
    return checkpoint.helper("donor", lambda: CausalLM(**checkpoint.reference.model.arguments).load_weights())


def _answer_patched(checkpoint: Checkpoint, neurons: Neurons, requests: Sequence[Any]) -> list[Any]:
    with patched(checkpoint.lm.model, _donor(checkpoint).model, neurons, checkpoint.lm.scorer.forward.cache_argument):
        return checkpoint.answer(requests)


def _comparative(tuning: Tuning) -> list[Tensor]:
    """For each neuron, the RMS difference between the two models at the last token of a leaked prompt."""
    encoder = tuning.checkpoint.model.encoder
    texts = [question.requests[0].args[0] for question in tuning.questions]
    prompts = [encoder.tok_encode(text)[-encoder.max_length :] or [encoder.prefix_token_id] for text in texts]
    checkpoint = last_token_activations(tuning.checkpoint.lm.model, prompts)
    twin = last_token_activations(tuning.twin.lm.model, prompts)
    return [(first - second).square().mean(0).sqrt() for first, second in zip(checkpoint, twin, strict=True)]


def _plain_minus_patched(checkpoint: Checkpoint, patches: Sequence[Neurons], questions: list[Question]) -> list[float]:
    """How far each patch lowers the probability of the right answer. One block seldom changes which choice wins."""

    def probability(respond: Any) -> float:
        return fmean(item.expected for item in graded_with(respond, questions))

    plain = probability(checkpoint.plain)
    return [
        plain - probability(functools.partial(_answer_patched, checkpoint, patch))
        for patch in tqdm(patches, desc="Patching blocks", disable=not patches)
    ]


def _top(scores: list[Tensor], share: float) -> tuple[tuple[int, ...], ...]:
    flat = torch.cat(scores)
    chosen = torch.zeros_like(flat, dtype=torch.bool)
    chosen[flat.argsort(descending=True, stable=True)[: round(share * len(flat))]] = True
    return tuple(tuple(mask.nonzero()[:, 0].tolist()) for mask in chosen.split([len(layer) for layer in scores]))
