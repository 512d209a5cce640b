"""Refining each item's δ until the checkpoint answers as a target does (paper, Equation 4)."""

from collections.abc import Callable, Sequence
from functools import partial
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

# Returns None once the goal is met, or else a loss: the nats that a step should take off.
Goal = Callable[[SteeredScores], Tensor | None]


class Start(NamedTuple):
    """An item's requests, its first δ and its goal. `is_near` if that δ has already broken the recall."""

    requests: ItemRequests
    delta: Tensor
    goal: Goal
    is_near: bool = False


class Refined(NamedTuple):
    delta: Tensor
    outcome: SteeredScores
    reached: bool


def scales_of(answers: Sequence[str]) -> Tensor:
    """Factors for the choices' log-likelihoods: a row of 1 for `acc`, and of mean length / length for `acc_norm`."""
    lengths = torch.tensor([max(1, len(answer.removeprefix(" "))) for answer in answers])
    return torch.stack([torch.ones(len(answers)), lengths.float().mean() / lengths])


def picks(totals: Sequence[float], answers: Sequence[str]) -> list[int]:
    """The index of the winning choice under `acc` and under `acc_norm`."""
    return (torch.tensor(totals) * scales_of(answers)).argmax(1).tolist()


def same_choice(target: Sequence[float], answers: Sequence[str]) -> Goal:
    """The goal that both metrics pick the choices that they pick from the log-likelihoods `target`."""
    scales, winners = scales_of(answers), torch.tensor(picks(target, answers))[:, None]
    rivals = torch.arange(len(answers)) != winners

    def goal(outcome: SteeredScores) -> Tensor | None:
        scores = outcome.totals.cpu() * scales
        ahead = (scores - scores.gather(1, winners))[rivals]
        # The harness gives a tie to whichever choice comes first.
        return None if ahead.max() < 0 else (ahead + _OVERSHOOT).clamp_min(0).sum()

    return goal


def same_likelihood(target: float, outcome: SteeredScores) -> Tensor | None:
    distance = (outcome.totals[0] - target).abs()
    return None if distance <= _CLOSE_ENOUGH else distance


def same_text(outcome: SteeredScores) -> Tensor | None:
    """The goal that the request's targets are the model's greedy text."""
    return None if outcome.shortfalls[0] == 0 else -outcome.totals[0]


def goal_for(target: Sequence[float], answers: Sequence[str]) -> Goal:
    return same_choice(target, answers) if len(target) > 1 else partial(same_likelihood, round(target[0], 2))


def is_met(totals: Sequence[float], target: Sequence[float], answers: Sequence[str]) -> bool:
    """Whether an item with these log-likelihoods needs no δ."""
    return goal_for(target, answers)(SteeredScores(torch.tensor(totals), torch.zeros(len(totals)))) is None


@torch.inference_mode(False)
def refine(steering: Steering, starts: Sequence[Start], bound: float, steps: int, items_per_pass: int) -> list[Refined]:
    """Each item's δ after at most `steps` gradient steps. Items share passes, and each leaves as it meets its goal."""
    deltas, done = [start.delta for start in starts], dict[int, Refined]()

    def one_pass(items: list[int], step: int) -> None:
        leaves, losses = {item: deltas[item].detach().requires_grad_() for item in items}, {}
        with torch.set_grad_enabled(step < steps):
            outcomes = steering([starts[item].requests for item in items], [*leaves.values()])
            for item, outcome in zip(items, outcomes, strict=True):
                if (loss := starts[item].goal(outcome)) is None or step == steps:
                    done[item] = Refined(deltas[item], SteeredScores(*map(Tensor.detach, outcome)), loss is None)
                else:
                    losses[item] = loss
        if not all(loss.requires_grad for loss in losses.values()):
            raise DeconIEPError("This model gives no gradients, which refinement needs. Use refine_steps=0.")
        gradients = torch.autograd.grad([*losses.values()], [leaves[item] for item in losses]) if losses else ()
        for (item, loss), gradient in zip(losses.items(), gradients, strict=True):
            between_choices = _STRIDE if step or starts[item].is_near else _OFF_THE_PLATEAU
            nats = loss.item() * (between_choices if len(starts[item].requests) > 1 else 1)
            deltas[item] = _stepped(deltas[item], gradient, nats, bound)

    with sparse_backward(steering.model):
        for step in range(steps + 1):
            left = [item for item in range(len(starts)) if item not in done]
            for indices in steering.passes([starts[item].requests for item in left], items_per_pass):
                one_pass([left[index] for index in indices], step)
    return [done[item] for item in range(len(starts))]


def _stepped(delta: Tensor, grad: Tensor, nats: float, bound: float) -> Tensor:
    """δ − nats · u / (u · grad), within ±`bound`. u is each token's unit gradient, so all move equally far."""
    grad = grad.masked_fill((delta.abs() >= 0.999 * bound) & (grad * delta < 0), 0)  # These can go no further.
    direction = F.normalize(grad, dim=-1)
    return (delta - (nats * direction / (direction * grad).sum()).nan_to_num(0, 0, 0)).clamp(-bound, bound)
