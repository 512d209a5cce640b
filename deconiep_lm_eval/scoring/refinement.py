"""Refining one item's δ until the checkpoint answers as a target does (paper, Equation 4)."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from deconiep_lm_eval.errors import DeconIEPError
from deconiep_lm_eval.scoring.steering import Outcome

# In nats. A step aims this far past the goal, because the model is less linear than the step assumes.
_OVERSHOOT = 0.7
_CLOSE_ENOUGH = 0.5
# A memorised choice sits on a plateau, so the first step between choices is longer than the later ones.
_STRIDES = (2.0, 1.2)

# Gives None once the goal is met, or else the nats that a step should take off.
Goal = Callable[[Outcome], Tensor | None]


class Refined(NamedTuple):
    delta: Tensor
    outcome: Outcome
    reached: bool


def _scales(answers: Sequence[str]) -> Tensor:
    """The harness compares choices as they are (acc), and for each character of their text (acc_norm)."""
    lengths = torch.tensor([max(1, len(answer.removeprefix(" "))) for answer in answers])
    return torch.stack([torch.ones(len(answers)), lengths.float().mean() / lengths])


def picks(totals: Sequence[float], answers: Sequence[str]) -> list[int]:
    """The winning choice under each way of comparing."""
    return (torch.tensor(totals) * _scales(answers)).argmax(1).tolist()


def same_choice(target: Sequence[float], answers: Sequence[str]) -> Goal:
    scales, winners = _scales(answers), torch.tensor(picks(target, answers))[:, None]
    rivals = torch.arange(len(answers)) != winners

    def goal(outcome: Outcome) -> Tensor | None:
        scores = outcome.totals.cpu() * scales
        ahead = (scores - scores.gather(1, winners))[rivals]
        # The harness gives a tie to whichever choice comes first.
        return None if ahead.max() < 0 else (ahead + _OVERSHOOT).clamp_min(0).sum()

    return goal


def same_likelihood(target: float) -> Goal:
    def goal(outcome: Outcome) -> Tensor | None:
        gap = (outcome.totals[0] - target).abs()
        return None if gap <= _CLOSE_ENOUGH else gap

    return goal


def same_text(outcome: Outcome) -> Tensor | None:
    """The request's targets are what the model would write."""
    return None if outcome.shortfalls[0] == 0 else -outcome.totals[0]


def refine(score: Callable[[Tensor], Outcome], delta: Tensor, bound: float, goal: Goal, steps: int) -> Refined:
    """Each step moves all tokens equally far, by what would meet the goal in a linear model, within ±`bound`."""
    for step in range(steps + 1):
        with torch.set_grad_enabled(step < steps):
            delta = delta.detach().requires_grad_()
            outcome = score(delta)
            gap = goal(outcome)
        if gap is None or step == steps:
            break
        if not gap.requires_grad:
            raise DeconIEPError("This model gives no gradients, which refinement needs. Use refine_steps=0.")
        (slope,) = torch.autograd.grad(gap, delta)
        direction = F.normalize(slope, dim=-1)
        stride = _STRIDES[min(step, 1)] if len(outcome.totals) > 1 else 1
        change = (stride * gap.item() * direction / (direction * slope).sum()).nan_to_num(0, 0, 0)
        delta = (delta.detach() - change).clamp(-bound, bound)
    return Refined(delta.detach(), Outcome(*(part.detach() for part in outcome)), gap is None)
