"""The sieve likelihood written from its definition on dense arrays, and plain EM to maximise it."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, softmax


@dataclass
class Oracle:
    """``x`` and ``tilt`` are subjects by support points by columns; ``point`` is -1 if unmeasured."""

    family: str
    y: np.ndarray
    x: np.ndarray
    point: np.ndarray
    basis: np.ndarray
    tilt: np.ndarray | None = None
    offset: np.ndarray | float = 0.0
    exit: np.ndarray | None = None
    entry: np.ndarray | None = None
    strata: np.ndarray | None = None
    ridge: float = 0.0

    def __post_init__(self):
        subjects, points, _ = self.x.shape
        self.measured = self.point >= 0
        self.known = self.point[:, None] == np.arange(points)
        self.counts = self.known.T @ self.basis
        self.offset = np.broadcast_to(self.offset, subjects)[:, None]
        if self.tilt is None:
            self.tilt = np.zeros((subjects, points, 0))
        self.theta, self.alpha = np.zeros(self.x.shape[2]), np.zeros(self.tilt.shape[2])
        self.masses = self.counts / self.counts.sum(axis=0)
        self.scale = np.array([self.y.std()] if self.family == "linear" else [])
        if self.family == "cox":
            strata = np.zeros(subjects) if self.strata is None else self.strata
            entry = np.full(subjects, -1.0) if self.entry is None else self.entry
            slots = np.column_stack([strata, self.exit])[self.y == 1]
            self.slots, self.deaths = np.unique(slots, axis=0, return_counts=True)
            stratum, time = self.slots.T[:, :, None]
            self.at_risk = 1.0 * ((stratum == strata) & (entry < time) & (time <= self.exit))
            self.scale = self.deaths / self.at_risk.sum(axis=1)

    def log_density(self):
        eta, y = self.x @ self.theta + self.offset, self.y[:, None]
        if self.family == "cox":
            return y * eta - (self.scale @ self.at_risk)[:, None] * np.exp(eta)
        if self.family == "logistic":
            return y * eta - np.logaddexp(0, eta)
        return -0.5 * ((y - eta) / self.scale) ** 2 - np.log(self.scale * np.sqrt(2 * np.pi))

    def prior(self):
        prior = np.exp(self.tilt @ self.alpha) * (self.basis @ self.masses.T)
        return prior / prior.sum(axis=1, keepdims=True)

    def posterior(self):
        joint = softmax(self.log_density(), axis=1) * self.prior()
        return np.where(self.measured[:, None], self.known, joint / joint.sum(axis=1)[:, None])

    def log_likelihood(self):
        density, tilt = self.log_density(), self.tilt @ self.alpha
        totals = (np.exp(tilt) * (self.basis @ self.masses.T)).sum(axis=1)
        cells = self.counts > 0
        value = (density + tilt)[self.known].sum() - np.log(totals[self.measured]).sum()
        value += self.counts[cells] @ np.log(self.masses[cells])
        value += np.log((np.exp(density) * self.prior())[~self.measured].sum(axis=1)).sum()
        value -= self.ridge * self.alpha @ self.alpha / 2
        return value + (self.deaths @ np.log(self.scale) if self.family == "cox" else 0.0)

    def step(self, hold_theta=False):
        """Take one EM step, and return the score of the coefficients before it."""
        weights, prior = self.posterior(), self.prior()
        score, information = self._update_scale(weights)
        if not hold_theta:
            self.theta = self.theta + np.linalg.solve(information, score)
            self._update_scale(weights)
        if self.alpha.size:
            centred = self.tilt - np.einsum("ik,ika->ia", prior, self.tilt)[:, None]
            gradient = np.einsum("ik,ika->a", weights, centred) - self.ridge * self.alpha
            self.alpha = self.alpha + np.linalg.solve(_gram(centred, prior), gradient)
            masses = self.masses * (weights.sum(axis=0) / self.prior().sum(axis=0))[:, None]
        else:
            share = (weights / np.maximum(prior, 1e-300))[~self.measured]
            masses = self.counts + self.masses * (share.T @ self.basis[~self.measured])
        self.masses = masses / masses.sum(axis=0)
        return score

    def _update_scale(self, weights):
        x, y, eta = self.x, self.y[:, None], self.x @ self.theta + self.offset
        if self.family == "cox":
            risk = weights * np.exp(eta)
            totals = self.at_risk @ risk.sum(axis=1)
            means = self.at_risk @ np.einsum("ik,ika->ia", risk, x) / totals[:, None]
            self.scale = self.deaths / totals
            expected = risk * (self.scale @ self.at_risk)[:, None]
            score = np.einsum("ik,ika->a", weights * y - expected, x)
            return score, _gram(x, expected) - (means.T * self.deaths) @ means
        if self.family == "logistic":
            mean = expit(eta)
            score = np.einsum("ik,ika->a", weights * (y - mean), x)
            return score, _gram(x, weights * mean * (1 - mean))
        self.scale = np.sqrt([(weights * (y - eta) ** 2).sum() / len(y)])
        score = np.einsum("ik,ika->a", weights * (y - eta), x) / self.scale**2
        return score, _gram(x, weights) / self.scale**2

    def maximise(self, hold_theta=False):
        for _ in range(5000):
            before = self.flat()
            score = self.step(hold_theta)
            if np.abs(self.flat() - before).max() < 1e-10:
                return score
        raise AssertionError("EM did not converge")

    def profile_covariance(self, step=1e-5):
        """Difference the profile score around the maximum."""
        estimate, at_maximum, columns = self.flat(), self.maximise(hold_theta=True), []
        for shift in np.eye(len(self.theta)) * step:
            self.theta = self.theta + shift
            columns.append((at_maximum - self.maximise(hold_theta=True)) / step)
            self.set_flat(estimate)
        return np.linalg.inv(columns)

    def flat(self):
        """Return theta, the log of sigma or of the jumps, alpha, and the log masses."""
        logs = np.log(self.masses[self.counts > 0])
        return np.concatenate([self.theta, np.log(self.scale), self.alpha, logs])

    def set_flat(self, values):
        edges = np.cumsum([len(self.theta), len(self.scale), len(self.alpha)])
        self.theta, scale, self.alpha, logs = np.split(values, edges)
        masses = np.zeros_like(self.masses)
        masses[self.counts > 0] = np.exp(logs)
        self.scale, self.masses = np.exp(scale), masses / masses.sum(axis=0)


def _gram(x, weights):
    flat = x.reshape(-1, x.shape[2])
    return (flat.T * weights.ravel()) @ flat
