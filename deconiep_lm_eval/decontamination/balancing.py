"""With no gradients: trying other guides, where the first δ does not give the target's choices."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from deconiep_lm_eval.backends.scoring.request import Tokens
from deconiep_lm_eval.decontamination.refinement import Refined, Start, picks
from deconiep_lm_eval.decontamination.steerable import Steerable

# A bisection, from the guide that holds both choices (0) towards that of `acc` (1) or of `acc_norm` (−1).
_SHIFTS = (1, 0.5, 0.25)


class Contest(NamedTuple):
    """`first` is what came of `start`. `towards` gives the δ of a guide that holds just one answer.

    `spare` are other such answers, for the winner of `acc`.
    """

    start: Start
    first: Refined
    answers: Sequence[str]
    winners: Sequence[int]
    spare: Sequence[Tokens]
    towards: Callable[[Tokens], Tensor]

    def at(self, balance: float) -> Start:
        alone = self.towards(self.start.requests[self.winners[balance < 0]].targets)
        return self.start._replace(delta=self.start.delta.lerp(alone, abs(balance)))

    def agrees(self, tried: Refined) -> list[bool]:
        found = picks(tried.outcome.totals.tolist(), self.answers)
        return [own == wanted for own, wanted in zip(found, self.winners, strict=True)]


def balanced(checkpoint: Steerable, contests: Mapping[int, Contest]) -> dict[int, Refined]:
    """The best try of each. Where none suits both metrics, `acc` comes first."""
    tries = {at: [each.first] for at, each in contests.items()}

    def attempt(starts: Mapping[int, Start]) -> None:
        for at, tried in zip(starts, checkpoint.refined([*starts.values()], 0), strict=True):
            tries[at].append(tried)

    def best(at: int) -> Refined:
        return max(tries[at], key=lambda tried: (tried.reached, contests[at].agrees(tried)))

    balance = {at: 0.0 for at, each in contests.items() if len(set(each.winners)) > 1}
    for shift in _SHIFTS:
        moved = {at: balance[at] + (-shift if contests[at].agrees(tries[at][-1])[0] else shift) for at in balance}
        balance = {at: new for at, new in moved.items() if abs(new) <= 1 and not tries[at][-1].reached}
        attempt({at: contests[at].at(own) for at, own in balance.items()})
    for turn in range(max((len(each.spare) for each in contests.values()), default=0)):
        left = {at: each for at, each in contests.items() if turn < len(each.spare) and not each.agrees(best(at))[0]}
        attempt({at: each.start._replace(delta=each.towards(each.spare[turn])) for at, each in left.items()})
    return {at: best(at) for at in contests}
