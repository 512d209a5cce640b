"""A benchmark's items as two groups along one signal: the memorised and the rest."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field, FiniteFloat
from scipy.special import expit, logit
from scipy.stats import norm

Spread = Annotated[FiniteFloat, Field(gt=0)]
_LEAST_SPREAD = 0.05
_LARGE, _HANDFUL = 2500, 5
# With fewer unmemorised items than this, their lead over the reference is mostly noise.
MIN_CONTROLS = 20


@dataclass(frozen=True)
class Mixture:
    """Two normal distributions. `share` is the upper one's."""

    share: Annotated[float, Field(gt=0, lt=1)]
    low: FiniteFloat
    low_spread: Spread
    high: FiniteFloat
    high_spread: Spread

    @classmethod
    def fitted(cls, values: np.ndarray, top: float = 0.02) -> "Mixture":
        from sklearn.mixture import GaussianMixture  # Slow to import, and scoring never fits.

        # Started at the far ends, so that a small group at either is found.
        ends = np.quantile(values, [0.05, 1 - top])[:, None]
        spread = max(_LEAST_SPREAD, float(np.ptp(ends)) / 4)
        start = {"means_init": ends, "weights_init": [0.5, 0.5], "precisions_init": [spread**-2] * 2}
        mixture = GaussianMixture(2, covariance_type="spherical", reg_covar=_LEAST_SPREAD**2, random_state=0, **start)
        with warnings.catch_warnings(action="ignore"):  # Of equal values, which are then one group.
            mixture.fit(values[:, None])
        low, high = mixture.means_[:, 0].argsort()
        means, spreads = mixture.means_[:, 0], np.sqrt(mixture.covariances_)
        return cls(*map(float, (mixture.weights_[high], means[low], spreads[low], means[high], spreads[high])))

    @classmethod
    def candidates(cls, values: np.ndarray) -> Iterator["Mixture"]:
        """In a large benchmark, a handful of items at the very top need a start of their own."""
        yield cls.fitted(values)
        if len(values) > _LARGE:
            yield cls.fitted(values, _HANDFUL / len(values))

    @classmethod
    def beside(cls, values: np.ndarray, controls: np.ndarray) -> "Mixture":
        """The lower group is the controls'. The upper is as many of the highest values as the controls leave over."""
        cuts = np.quantile(controls, [0.5, 0.7, 0.9, 0.97])
        below = [(each[:, None] <= cuts).mean(axis=0) for each in (values, controls)]
        share = float(np.clip((1 - below[0] / below[1]).max(), 2 / len(values), 0.99))
        upper, spread = np.sort(values)[-round(share * len(values)) :], max(_LEAST_SPREAD, float(controls.std()))
        low = float(controls.mean())
        return cls(share, low, spread, max(low + spread / 2, float(upper.mean())), max(spread / 2, float(upper.std())))

    def log_likelihood(self, values: np.ndarray) -> float:
        low = np.log1p(-self.share) + norm.logpdf(values, self.low, self.low_spread)
        return float(np.logaddexp(low, np.log(self.share) + norm.logpdf(values, self.high, self.high_spread)).sum())

    def probability(self, value: float | np.ndarray) -> np.ndarray:
        """Of belonging to the upper group. Beyond either mean it stops turning back, as a narrow tail would."""
        least, most = (self.low, np.inf) if self.high_spread >= self.low_spread else (-np.inf, self.high)
        value = np.clip(value, least, most)
        low, high = ((value - self.low) / self.low_spread) ** 2, ((value - self.high) / self.high_spread) ** 2
        return expit(logit(self.share) + np.log(self.low_spread / self.high_spread) + (low - high) / 2)


def honest_lead(
    leads: np.ndarray, probabilities: np.ndarray, weights: np.ndarray | None = None
) -> tuple[float, np.ndarray] | None:
    """The checkpoint's lead over the reference on an item that is surely not memorised, and each item's
    share of that estimate's error. None if too few items can tell.

    It is the intercept of a line through the items, so memorised ones that look innocent do not raise it.
    """
    if (1 - probabilities).sum() < MIN_CONTROLS:
        return None
    design = np.stack([np.ones(len(leads)), probabilities], axis=1)
    roots = np.ones(len(leads)) if weights is None else np.sqrt(weights)
    solver = np.linalg.pinv(design * roots[:, None]) * roots
    line = solver @ leads
    return float(line[0]), solver[0] * (leads - design @ line)
