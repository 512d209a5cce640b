"""The search among guides. Tiny models follow no guide, so here δ is one number that favours a choice."""

import pytest
import torch

from deconiep_lm_eval.backends.scoring.request import Request
from deconiep_lm_eval.decontamination.deltas import Contest, balanced
from deconiep_lm_eval.decontamination.guidance import spare_guides
from deconiep_lm_eval.decontamination.refinement import Refined, Start, same_choice
from deconiep_lm_eval.decontamination.steering import SteeredScores

# `acc` is to pick the first, and `acc_norm` the second, which it does while that has under twice the loss.
ANSWERS, TARGET = ["ice", "vapour"], [-1.0, -1.5]


class Leaning:
    """Both metrics agree with the target where δ is within 0.1 of `best`."""

    def __init__(self, best):
        self.best = best

    def refined(self, starts, steps):
        totals = [torch.tensor([-1, -(2 ** (0.5 + 5 * (float(start.delta) - self.best)))]) for start in starts]
        outcomes = [SteeredScores(own, torch.zeros(2)) for own in totals]
        return [Refined(s.delta, o, s.goal(o) is None) for s, o in zip(starts, outcomes, strict=True)]


def searched(best, spare=()):
    requests, guides = [Request((), (), (1,)), Request((), (), (-1,))], [(each,) for each in spare]
    checkpoint, start = Leaning(best), Start(requests, torch.tensor(0.0), same_choice(TARGET, ANSWERS))
    first = checkpoint.refined([start], 0)[0]
    contest = Contest(start, first, ANSWERS, [0, 1], guides, lambda answer: torch.tensor(float(answer[0])))
    return contest, balanced(checkpoint, {7: contest})[7]


@pytest.mark.parametrize("best", [1, 0.75, 0.5, 0.25, 0, -0.25, -0.5, -0.75, -1])
def test_it_finds_the_balance_that_suits_both_metrics(best):
    _, found = searched(best)
    assert found.reached and found.delta == best


def test_with_no_such_balance_acc_comes_first_and_the_item_is_uncorrected():
    contest, found = searched(0.375)
    assert not found.reached and contest.agrees(found) == [True, False] != contest.agrees(contest.first)


@pytest.mark.parametrize(("spare", "kept"), [([2.0, 3.0, 4.0], 3), ([2.0, 4.0, 3.0], 4), ([2.0], 0)])
def test_spare_guides_are_tried_until_acc_is_right(spare, kept):
    assert searched(3, spare)[1].delta == kept


@pytest.mark.parametrize(
    ("choices", "expected"),
    [([(1, 2, 3), (1, 4)], [(2,), (2, 3, 1), (2, 3)]), ([(1, 2), (2, 1)], [(1,), (2, 1)]), ([(1,), (2,)], [])],
)
def test_spare_guides_differ_from_the_answer_and_each_other(choices, expected):
    assert spare_guides(choices, 0) == expected
