"""Refining each item's δ until the checkpoint answers as a target does (paper, Equation 4)."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from deconiep_lm_eval.decontamination.sparse_backward import sparse_backward
from deconiep_lm_eval.decontamination.steering import ItemRequests, SteeredScores, Steering
from deconiep_lm_eval.runtime.errors import DeconIEPError

# In nats. A step aims this far past the goal, because the model is less linear than the step assumes.
_OVERSHOOT = 0.7
_CLOSE_ENOUGH = 0.5
_STRIDE = 1.2
# A memorised choice sits on a plateau, so the first step off it is longer.
_OFF_THE_PLATEAU = 2.0

# Gives None once the goal is met, or else the nats that a step should take off.
Goal = Callable[[SteeredScores], Tensor | None]


class Start(NamedTuple):
    """`is_near` if `delta` has broken the recall already."""

    requests: ItemRequests
    delta: Tensor
    goal: Goal
    is_near: bool = False


class Refined(NamedTuple):
    delta: Tensor
    outcome: SteeredScores
    reached: bool


def scales_of(answers: Sequence[str]) -> Tensor:
    """The harness compares choices as they are (acc), and for each character of their text (acc_norm)."""
    lengths = torch.tensor([max(1, len(answer.removeprefix(" "))) for answer in answers])
    return torch.stack([torch.ones(len(answers)), lengths.float().mean() / lengths])


def picks(totals: Sequence[float], answers: Sequence[str]) -> list[int]:
    """The winning choice under each way of comparing."""
    return (torch.tensor(totals) * scales_of(answers)).argmax(1).tolist()


def same_choice(target: Sequence[float], answers: Sequence[str]) -> Goal:
    scales, winners = scales_of(answers), torch.tensor(picks(target, answers))[:, None]
    rivals = torch.arange(len(answers)) != winners

    def goal(outcome: SteeredScores) -> Tensor | None:
        scores = outcome.totals.cpu() * scales
        ahead = (scores - scores.gather(1, winners))[rivals]
        # The harness gives a tie to whichever choice comes first.
        return None if ahead.max() < 0 else (ahead + _OVERSHOOT).clamp_min(0).sum()

    return goal


def same_likelihood(target: float) -> Goal:
    def goal(outcome: SteeredScores) -> Tensor | None:
        gap = (outcome.totals[0] - target).abs()
        return None if gap <= _CLOSE_ENOUGH else gap

    return goal


def same_text(outcome: SteeredScores) -> Tensor | None:
    """The request's targets are what the model would write."""
    return None if outcome.shortfalls[0] == 0 else -outcome.totals[0]


def goal_for(target: Sequence[float], answers: Sequence[str]) -> Goal:
    return same_choice(target, answers) if len(target) > 1 else same_likelihood(round(target[0], 2))


def is_met(totals: Sequence[float], target: Sequence[float], answers: Sequence[str]) -> bool:
    """Whether an item with these log-likelihoods needs no δ."""
    return goal_for(target, answers)(SteeredScores(torch.tensor(totals), torch.zeros(len(totals)))) is None


@torch.inference_mode(False)
def refine(steering: Steering, starts: Sequence[Start], bound: float, steps: int, items_per_pass: int) -> list[Refined]:
    """Items share passes, and each leaves as it meets its goal."""
    deltas, done = [start.delta for start in starts], dict[int, Refined]()

    def one_pass(items: list[int], step: int) -> None:
        own, gaps = {at: deltas[at].detach().requires_grad_() for at in items}, {}
        with torch.set_grad_enabled(step < steps):
            for at, outcome in zip(own, steering([starts[at].requests for at in own], [*own.values()]), strict=True):
                if (gap := starts[at].goal(outcome)) is None or step == steps:
                    done[at] = Refined(deltas[at], SteeredScores(*(part.detach() for part in outcome)), gap is None)
                else:
                    gaps[at] = gap
        if not all(gap.requires_grad for gap in gaps.values()):
            raise DeconIEPError("This model gives no gradients, which refinement needs. Use refine_steps=0.")
        slopes = torch.autograd.grad([*gaps.values()], [own[at] for at in gaps]) if gaps else ()
        for (at, gap), slope in zip(gaps.items(), slopes, strict=True):
            between_choices = _STRIDE if step or starts[at].is_near else _OFF_THE_PLATEAU
            nats = gap.item() * (between_choices if len(starts[at].requests) > 1 else 1)
            deltas[at] = _stepped(deltas[at], slope, nats, bound)

    with sparse_backward(steering.model):
        for step in range(steps + 1):
            left = [at for at in range(len(starts)) if at not in done]
            for places in steering.passes([starts[at].requests for at in left], items_per_pass):
                one_pass([left[place] for place in places], step)
    return [done[at] for at in range(len(starts))]


def _stepped(delta: Tensor, slope: Tensor, nats: float, bound: float) -> Tensor:
    """All tokens move equally far, by what would take off `nats` in a linear model, within ±`bound`."""
    slope = slope.masked_fill((delta.abs() >= 0.999 * bound) & (slope * delta < 0), 0)  # These can go no further.
    direction = F.normalize(slope, dim=-1)
    return (delta - (nats * direction / (direction * slope).sum()).nan_to_num(0, 0, 0)).clamp(-bound, bound)
