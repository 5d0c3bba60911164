"""The shape of a linear model's errors, which matters where the sample was chosen on the outcome.

A marker's mean at an outcome follows the errors' *score*, minus the slope of their log density. For
normal errors that is the error itself. So a sample of extremes speaks for the outcomes in between
only through that shape.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.special import chdtrc

from twophase._numerics.arrays import Bools, Floats, Ints
from twophase._numerics.candidate_scores import normalize
from twophase._numerics.newton import Quadratic, maximize

_LEVELS = np.array([0.002, 0.02, 0.08, 0.2, 0.4, 0.6, 0.8, 0.92, 0.98, 0.998])
_FEWEST_BEYOND = 5.0
_FALL = 0.2
_BEYOND, _GRID = 2.0, 4000
_STEP_SD = 5.0  # a weak prior on the change in the score from one knot to the next
_NARROWEST = 0.05  # between knots, in standard deviations, since outcomes may be tied


@dataclass(frozen=True)
class ErrorDensity:
    """A density whose score is straight between its ``knots``, and level beyond them."""

    knots: Floats
    scores: Floats

    @classmethod
    def fit(cls, errors: Floats, weights: Floats) -> ErrorDensity:
        """Match the score of some standardised errors by least squares (Cox, 1985)."""
        total = weights.sum()
        levels = np.clip(_LEVELS, _FEWEST_BEYOND / total, 1 - _FEWEST_BEYOND / total)
        knots = np.quantile(errors, levels, weights=weights, method="inverted_cdf")
        apart = _NARROWEST * np.arange(len(knots))
        knots = np.maximum.accumulate(knots - apart) + apart
        piece, share, is_inside = _locate(knots, errors)

        def sums(values: Floats) -> Floats:
            return np.bincount(piece, weights * values, len(knots) - 1).astype(np.float64)

        gram = np.diag(np.append(sums((1 - share) ** 2), 0) + np.append(0, sums(share**2)) + 1e-3)
        gram += np.diag(beside := sums(share * (1 - share)), 1) + np.diag(beside, -1)
        scores = np.linalg.solve(
            gram, -np.diff(sums(is_inside.astype(np.float64)) / np.diff(knots), prepend=0, append=0)
        )
        return cls.falling(knots, scores)

    def refined(self, errors: Floats, log_prior: Floats) -> ErrorDensity:
        """Maximise the likelihood of subjects who each have one of J possible errors (J-by-n)."""
        grid = np.linspace(errors.min() - _BEYOND, errors.max() + _BEYOND, _GRID)
        units = [ErrorDensity(self.knots, row) for row in np.eye(len(self.knots))]
        own, on_grid = (np.array([unit.terms(at)[0] for unit in units]) for at in (errors, grid))
        count, steps = errors.shape[1], np.diff(np.eye(len(units)), axis=0)
        roughness = steps.T @ steps / _STEP_SD**2

        def objective(scores: Floats) -> Quadratic:
            chances, totals = normalize(log_prior - np.tensordot(scores, own, 1))
            density, total = normalize(-(scores @ on_grid)[:, None])
            means, mean = np.einsum("kjn,jn->kn", own, chances), on_grid @ density
            residuals = mean - means
            return Quadratic(
                float(totals.sum() - count * total[0] - scores @ roughness @ scores / 2),
                residuals.sum(axis=1) - roughness @ scores,
                residuals @ residuals.T + roughness,
            )

        return ErrorDensity.falling(
            self.knots, maximize(objective, self.scores, maxiter=15, tol=0.5).params
        )

    @classmethod
    def falling(cls, knots: Floats, scores: Floats) -> ErrorDensity:
        """Make sure that the density falls away at both ends."""
        return cls(knots, np.r_[min(scores[0], -_FALL), scores[1:-1], max(scores[-1], _FALL)])

    def terms(self, errors: Floats) -> tuple[Floats, Floats, Floats]:
        """Return minus the log density, less a constant, and its first two derivatives."""
        knots, scores, widths = self.knots, self.scores, np.diff(self.knots)
        piece, share, is_inside = _locate(knots, errors)
        areas = np.append(0, np.cumsum(widths * (scores[:-1] + scores[1:]) / 2))
        rise, across = np.diff(scores)[piece], share * widths[piece]
        score = scores[piece] + share * rise
        loss = areas[piece] + across * (score - share * rise / 2)
        loss += (errors - knots[piece] - across) * score
        return loss, score, rise / widths[piece] * is_inside

    def blur(self, errors: Floats, weights: Floats, prior: Floats) -> float:
        """Return how far a marker hides this shape, given the chances of its values (J-by-n).

        It is the variance of the marker's part, times the errors' information beyond a normal's.
        """
        count, scores = errors.shape[1], self.terms(errors)[1]
        variance = np.cov(errors.ravel(), aweights=weights.ravel(), bias=True)
        part = np.vdot(prior, (errors - (prior * errors).sum(axis=0)) ** 2) / count
        return float(part * (np.vdot(weights, scores**2) / count - 1 / variance))


def _locate(knots: Floats, errors: Floats) -> tuple[Ints, Floats, Bools]:
    piece = np.clip(np.searchsorted(knots, errors, "right") - 1, 0, len(knots) - 2)
    share = (errors - knots[piece]) / np.diff(knots)[piece]
    return piece, share.clip(0, 1), (share >= 0) & (share < 1)


def normality_pvalue(errors: Floats, weights: Floats) -> float:
    """Test the skewness and kurtosis of some errors, as Jarque and Bera do."""
    count = weights.sum()
    centred = errors - errors @ weights / count
    squares = centred**2 * count / (centred**2 @ weights)
    skewness = (squares * np.sqrt(squares) * np.sign(centred)) @ weights / count
    kurtosis = squares**2 @ weights / count - 3
    return float(chdtrc(2, count * (skewness**2 / 6 + kurtosis**2 / 24)))


def selection_pvalue(errors: Floats, measured: Bools) -> float:
    """Test whether being measured is related to the rank of the error, or to its distance from the middle."""
    ranks = np.argsort(np.argsort(errors)) / len(errors) - 0.5
    links = np.corrcoef(measured, [ranks, np.abs(ranks)])[0, 1:]
    return float(chdtrc(2, len(errors) * links @ links))


def distortion(errors: Floats, measured: Bools, share: float) -> float:
    """Return how much taking these errors as normal may change an effect, as a share of it.

    These hold the marker's part too, and the true errors have a ``share`` of their variance. It is
    the larger of the change in a weak effect, and a third of the information beyond a normal's,
    which the marker's part lowers by the cube of that share.
    """
    standard = (errors - errors.mean()) / errors.std()
    scores = ErrorDensity.fit(standard, np.ones(len(errors))).terms(standard)[1]
    moments = np.cov(scores[measured], standard[measured])
    return float(max(abs(moments[0, 1] / moments[1, 1] - 1), (scores.var() - 1) / (3 * share**3)))
