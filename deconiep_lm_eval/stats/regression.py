"""Least squares, for every line that the statistics fit."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import orth


class LinearFit(NamedTuple):
    """The shortest β that minimises Σ wᵢ (yᵢ − xᵢ·β)²."""

    coefficients: np.ndarray
    sensitivity: np.ndarray
    """∂β/∂y, with a column for each observation. Times the residuals, it gives the terms of a robust error."""
    leverages: np.ndarray

    @classmethod
    def of(cls, x: np.ndarray, y: np.ndarray, weights: np.ndarray | None = None, rcond: float = 1e-6) -> "LinearFit":
        """Fit `y` to the rows of `x`, without its directions whose singular value is under `rcond` of the largest."""
        from statsmodels.regression.linear_model import OLS  # Slow to import, and scoring never fits.

        roots = np.ones(len(y)) if weights is None else np.sqrt(weights, dtype=float)
        weighted = x * roots[:, None]
        # Predictors are often collinear, as when there is no reference, and OLS takes no cutoff for that.
        basis = orth(weighted.T, rcond)
        fit = OLS(y * roots, weighted @ basis, hasconst=False).fit()
        return cls(basis @ fit.params, basis @ fit.model.pinv_wexog * roots, fit.get_influence().hat_matrix_diag)
