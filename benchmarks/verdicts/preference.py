"""Direct preference optimisation (arXiv 2305.18290), against the model as it was at the start."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from deconiep_lm_eval import SimulateSettings
from deconiep_lm_eval.backends.causal_lm import CausalLM
from deconiep_lm_eval.backends.scoring.request import Request
from deconiep_lm_eval.backends.scoring.scorer import Scorer
from deconiep_lm_eval.decontamination.training.loop import Optimisation, fit

_BETA = 0.1
# The chosen answer, and the rejected one.
Pair = tuple[Request, Request]


def _margins(scorer: Scorer, pairs: Sequence[Pair]) -> Tensor:
    chosen, rejected = scorer.log_likelihoods([each for pair in pairs for each in pair], 2 * len(pairs)).view(-1, 2).T
    return chosen - rejected


def tune_on_preferences(
    arguments: dict[str, Any], pairs: Sequence[Pair], settings: SimulateSettings, work: Path, out: Path
) -> None:
    """Train for one pass over `pairs`, saving in `work`. The model appears at `out` when it is whole."""
    lm, start = (CausalLM(**arguments).load_weights() for _ in range(2))
    scorer, frozen, size = Scorer(lm.model.requires_grad_(True)), Scorer(start.model), settings.items_per_step

    def losses(step: Sequence[Pair]) -> Iterator[Tensor]:
        with torch.no_grad():
            before = _margins(frozen, step)
        yield -logsigmoid(_BETA * (_margins(scorer, step) - before)).mean()

    plan = Optimisation(
        out.name, cast(float, settings.lr), settings.seed, work / f"{out.name}.safetensors", settings.save_every
    )
    fit(dict(lm.model.named_parameters()), [pairs[at : at + size] for at in range(0, len(pairs), size)], losses, plan)
    for part in (lm.model, lm.tokenizer):
        part.save_pretrained(work / out.name)
    (work / out.name).rename(out)
