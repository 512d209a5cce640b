"""A search over other guides, with no gradients, for items whose first δ does not give the target's choices."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from deconiep_lm_eval.backends.scoring.request import Tokens
from deconiep_lm_eval.decontamination.refinement import Refined, Start, picks
from deconiep_lm_eval.decontamination.steerable import Steerable

# A bisection, from the guide that holds both choices (0) towards that of `acc` (1) or of `acc_norm` (−1).
_SHIFTS = (1, 0.5, 0.25)


class Contest(NamedTuple):
    """One item's search. `first` is the result of `start`, and `winners` are the target's picks for each metric.

    `towards(answer)` is the δ of a guide that holds only that answer. `spare` has more of them, for `acc`'s winner.
    """

    start: Start
    first: Refined
    answers: Sequence[str]
    winners: Sequence[int]
    spare: Sequence[Tokens]
    towards: Callable[[Tokens], Tensor]

    def start_at(self, balance: float) -> Start:
        """The start with its δ moved by |balance| towards the winner of `acc` (> 0) or of `acc_norm` (< 0)."""
        alone = self.towards(self.start.requests[self.winners[balance < 0]].targets)
        return self.start._replace(delta=self.start.delta.lerp(alone, abs(balance)))

    def agrees(self, tried: Refined) -> list[bool]:
        """For each metric, whether this try picks the target's choice."""
        picked = picks(tried.outcome.totals.tolist(), self.answers)
        return [choice == winner for choice, winner in zip(picked, self.winners, strict=True)]


def balanced(checkpoint: Steerable, contests: Mapping[int, Contest]) -> dict[int, Refined]:
    """The best try for each contest. Where none suits both metrics, `acc` comes first."""
    tries = {key: [contest.first] for key, contest in contests.items()}

    def attempt(starts: Mapping[int, Start]) -> None:
        for key, tried in zip(starts, checkpoint.refined([*starts.values()], 0), strict=True):
            tries[key].append(tried)

    def best(key: int) -> Refined:
        return max(tries[key], key=lambda tried: (tried.reached, contests[key].agrees(tried)))

    balance = {key: 0.0 for key, contest in contests.items() if len(set(contest.winners)) > 1}
    for shift in _SHIFTS:
        moved = {key: balance[key] + (-shift if contests[key].agrees(tries[key][-1])[0] else shift) for key in balance}
        balance = {key: new for key, new in moved.items() if abs(new) <= 1 and not tries[key][-1].reached}
        attempt({key: contests[key].start_at(value) for key, value in balance.items()})
    for turn in range(max((len(contest.spare) for contest in contests.values()), default=0)):
        left = {key: c for key, c in contests.items() if turn < len(c.spare) and not c.agrees(best(key))[0]}
        attempt({key: c.start._replace(delta=c.towards(c.spare[turn])) for key, c in left.items()})
    return {key: best(key) for key in contests}
