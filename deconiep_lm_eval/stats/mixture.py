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
# With fewer unmemorised items than this, checkpoint − reference on them is mostly noise.
MIN_CONTROLS = 20


@dataclass(frozen=True)
class Mixture:
    """(1 − share) N(low, low_spread²) + share N(high, high_spread²)."""

    share: Annotated[float, Field(gt=0, lt=1)]
    low: FiniteFloat
    low_spread: Spread
    high: FiniteFloat
    high_spread: Spread

    @classmethod
    def fitted(cls, values: np.ndarray, top: float = 0.02) -> "Mixture":
        """The EM fit, started at the quantiles 0.05 and 1 − `top`, so that a small group at either end is found."""
        from sklearn.mixture import GaussianMixture  # Slow to import, and scoring never fits.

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
        """The fits to choose from. In a large benchmark, a handful of items at the very top need a second start."""
        yield cls.fitted(values)
        if len(values) > _LARGE:
            yield cls.fitted(values, _HANDFUL / len(values))

    @classmethod
    def from_controls(cls, values: np.ndarray, controls: np.ndarray) -> "Mixture":
        """The mixture whose lower group is the controls', and whose upper is the top values that they leave over."""
        cuts = np.quantile(controls, [0.5, 0.7, 0.9, 0.97])
        below = [(side[:, None] <= cuts).mean(axis=0) for side in (values, controls)]
        share = float(np.clip((1 - below[0] / below[1]).max(), 2 / len(values), 0.99))
        upper, spread = np.sort(values)[-round(share * len(values)) :], max(_LEAST_SPREAD, float(controls.std()))
        low = float(controls.mean())
        return cls(share, low, spread, max(low + spread / 2, float(upper.mean())), max(spread / 2, float(upper.std())))

    def log_likelihood(self, values: np.ndarray) -> float:
        low = np.log1p(-self.share) + norm.logpdf(values, self.low, self.low_spread)
        return float(np.logaddexp(low, np.log(self.share) + norm.logpdf(values, self.high, self.high_spread)).sum())

    def probability(self, value: float | np.ndarray) -> np.ndarray:
        """P(upper group | value), held constant beyond the narrower group's mean, where it could turn back."""
        least, most = (self.low, np.inf) if self.high_spread >= self.low_spread else (-np.inf, self.high)
        value = np.clip(value, least, most)
        low, high = ((value - self.low) / self.low_spread) ** 2, ((value - self.high) / self.high_spread) ** 2
        return expit(logit(self.share) + np.log(self.low_spread / self.high_spread) + (low - high) / 2)
