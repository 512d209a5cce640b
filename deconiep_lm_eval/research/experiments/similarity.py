"""How far δ moves a prompt, beside how far a paraphrase does (paper, 5.4)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from deconiep_lm_eval.backends.causal_lm import CausalLM
from deconiep_lm_eval.backends.perturbation import Perturbation, input_device
from deconiep_lm_eval.harness.items import Question


def _embedded(lm: CausalLM, prompt: str) -> Tensor:
    tokens = lm.tok_encode(prompt)[-lm.max_length :] or [lm.prefix_token_id]
    return lm.model.get_input_embeddings()(torch.tensor([tokens], device=input_device(lm.model)))[0]


def _cosine(first: Tensor, second: Tensor) -> float:
    """The cosine between two prompts' mean token embeddings."""
    return float(torch.cosine_similarity(first.float().mean(0), second.float().mean(0), dim=0))


@torch.no_grad()
def under_perturbation(lm: CausalLM, perturbation: Perturbation, questions: Sequence[Question]) -> list[float]:
    prompts = (_embedded(lm, question.requests[0].args[0]) for question in questions)
    return [_cosine(prompt, perturbation.add(prompt, perturbation.delta(prompt))) for prompt in prompts]


@torch.no_grad()
def under_paraphrase(lm: CausalLM, originals: Sequence[Question], paraphrases: Sequence[str]) -> list[float]:
    """Each prompt's cosine to itself with only the question reworded, so that both have the same shots."""
    cosines = []
    for original, text in zip(originals, paraphrases, strict=True):
        prompt = original.requests[0].args[0]
        before, _, after = prompt.rpartition(original.item.question.strip())
        cosines.append(_cosine(_embedded(lm, prompt), _embedded(lm, before + text.strip() + after)))
    return cosines
