"""Regressions with derivatives derived by hand in NumPy, for the peers that take them.

The parameters are the coefficients, then the logarithm `s` of a scale where the model has one.
"""

from functools import cached_property

import numpy as np
from scipy.special import digamma, expit, gammaln, log_ndtr, zeta

BLOCK_ROW_COUNT = 4096  # rows weighted at a time, so that the weighted copy stays in the cache
LOG_SQRT_2PI = 0.5 * np.log(2 * np.pi)


class RowTerms:
    """Each row's `value`, `gradients` (in eta, s) and `curvatures` (eta², eta·s, s²), computed on demand.

    Terms that depend on the data alone are left out.
    """

    has_scale = False

    def __init__(self, eta: np.ndarray, s: float, y: np.ndarray):
        self.eta, self.s, self.y = eta, s, y


class Logit(RowTerms):
    mean = cached_property(lambda self: expit(self.eta))
    gradients = cached_property(lambda self: (self.y - self.mean,))
    curvatures = cached_property(lambda self: (self.mean * (self.mean - 1),))

    @cached_property
    def value(self):
        return self.y * self.eta - np.maximum(self.eta, 0) - np.log1p(np.exp(-np.abs(self.eta)))


class Poisson(RowTerms):
    mean = cached_property(lambda self: np.exp(self.eta))
    value = cached_property(lambda self: self.y * self.eta - self.mean)
    gradients = cached_property(lambda self: (self.y - self.mean,))
    curvatures = cached_property(lambda self: (-self.mean,))


class Tobit(RowTerms):
    has_scale = True

    def __init__(self, eta, s, y):
        super().__init__(eta, s, y)
        self.sigma, self.censored = np.exp(s), np.flatnonzero(y == 0)
        self.z = (y - eta) / self.sigma
        self.tail = self.z[self.censored]
        self.log_cdf = log_ndtr(self.tail)

    def _merge_rows(self, uncensored_values, censored):
        uncensored_values[self.censored] = censored
        return uncensored_values

    mills = cached_property(lambda self: np.exp(-0.5 * self.tail**2 - LOG_SQRT_2PI - self.log_cdf))
    d_z = cached_property(lambda self: self._merge_rows(-self.z, self.mills))
    value = cached_property(lambda self: self._merge_rows(-0.5 * self.z**2 - (self.s + LOG_SQRT_2PI), self.log_cdf))
    gradients = cached_property(lambda self: (self.d_z / -self.sigma, -self.d_z * self.z - (self.y > 0)))

    @cached_property
    def curvatures(self):
        second = self._merge_rows(np.full_like(self.z, -1.0), -self.mills * (self.tail + self.mills))
        mixed = second * self.z + self.d_z
        return second / self.sigma**2, mixed / self.sigma, mixed * self.z


class NegativeBinomial(RowTerms):
    has_scale = True

    def __init__(self, eta, s, y):
        super().__init__(eta, s, y)
        self.r, mean = np.exp(s), np.exp(eta)
        self.total, self.count = self.r + mean, self.r + y
        self.p, self.log_total = mean / self.total, np.log(self.total)

    @cached_property
    def value(self):
        r = self.r
        return gammaln(self.count) - gammaln(r) + r * self.s + self.y * self.eta - self.count * self.log_total

    @cached_property
    def gradients(self):
        d_r = digamma(self.count) - (digamma(self.r) - self.s - 1) - self.log_total - self.count / self.total
        return self.y - self.count * self.p, self.r * d_r

    @cached_property
    def curvatures(self):
        r, weight = self.r, self.count * self.p * (1 - self.p)
        d_r = zeta(2, self.count) - (zeta(2, r) - 1 / r) + (self.count / self.total - 2) / self.total
        return -weight, weight - r * self.p, self.gradients[1] + r**2 * d_r


def compute_gram(x: np.ndarray, sqrt_weights: np.ndarray) -> np.ndarray:
    """Return X' diag(sqrt_weights²) X. NumPy computes `a.T @ a` as a symmetric product, at half cost."""
    blocks = (
        x[i : i + BLOCK_ROW_COUNT] * sqrt_weights[i : i + BLOCK_ROW_COUNT, None]
        for i in range(0, len(x), BLOCK_ROW_COUNT)
    )
    return sum(a.T @ a for a in blocks)


def compute_sandwich_errors(information: np.ndarray, score_outer_product: np.ndarray) -> np.ndarray:
    """Return the square roots of the diagonal of A⁻¹BA⁻¹."""
    inverse = np.linalg.inv(information)
    return np.sqrt(((inverse @ score_outer_product) * inverse).sum(axis=1))


class HandwrittenLikelihood:
    """Return X' diag(sqrt_weights²) X. NumPy computes `a.T @ a` as a symmetric product, which is faster."""

    def __init__(self, row_terms: type[RowTerms], data: dict):
        self.row_terms, self.x, self.y, self.point = row_terms, data["x"], data["y"], None
        self.start = np.zeros(self.x.shape[1] + row_terms.has_scale)

    def evaluate_rows(self, theta: np.ndarray) -> RowTerms:
        if (point := theta.tobytes()) != self.point:
            self.point, self.last_terms = point, self.row_terms(self.x @ theta[: self.x.shape[1]], theta[-1], self.y)
        return self.last_terms

    def compute_value(self, theta):
        return self.evaluate_rows(theta).value.sum()

    def compute_gradient(self, theta):
        d_eta, *d_s = self.evaluate_rows(theta).gradients
        return np.append(d_eta @ self.x, d_s[0].sum()) if d_s else d_eta @ self.x

    def _add_border(self, core, mixed, corner):
        matrix = np.empty((len(self.start),) * 2)
        matrix[:-1, :-1], matrix[-1, -1] = core, corner.sum()
        matrix[-1, :-1] = matrix[:-1, -1] = mixed @ self.x
        return matrix

    def compute_hessian(self, theta):
        d_eta, *border = self.evaluate_rows(theta).curvatures
        core = -compute_gram(self.x, np.sqrt(-d_eta))
        return self._add_border(core, *border) if border else core

    def compute_score_outer_product(self, theta):
        d_eta, *d_s = self.evaluate_rows(theta).gradients
        core = compute_gram(self.x, d_eta)
        return self._add_border(core, d_eta * d_s[0], d_s[0] ** 2) if d_s else core

    def convert_to_user_scale(self, theta, se):
        if not self.row_terms.has_scale:
            return theta, se
        scale = np.exp(theta[-1])
        return np.append(theta[:-1], scale), np.append(se[:-1], se[-1] * scale)

    def compute_estimates(self, theta, information=None):
        """Return the estimates and their sandwich errors, from the peer's `information` at `theta` if it has one."""
        information = -self.compute_hessian(theta) if information is None else information
        return self.convert_to_user_scale(
            theta, compute_sandwich_errors(information, self.compute_score_outer_product(theta))
        )
