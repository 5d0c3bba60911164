"""The joint model of the outcome and one imputed variable, with the others held: its estimates."""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from scipy.linalg import block_diag, cholesky, eigh, lapack, solve_triangular

from twophase._numerics.arrays import Bools, Floats
from twophase._numerics.candidate_scores import normalize
from twophase._numerics.newton import inflation, invert_information, line_search, solve_information
from twophase.missing.imputation.marker import unit_of
from twophase.missing.imputation.objective import Block, Information, Objective, Sums
from twophase.models.base import Model
from twophase.protocols.outcome_likelihood import OutcomeLikelihood

_MAX_STEPS = 200  # the mass of a far outlier moves by short steps
_NEAR, _SETTLED = 10.0, 0.05  # squared distances to the maximum, in standard errors
_LONGEST_STEP, _SHORT_STEP = 5.0, 1.0  # in a slope, for an indicator or two standard deviations
_RIDGE, _FLAT = 1e-4, 1e-2  # shares of one subject's information
_WIDEST_MASS = 2.0  # the error of a log mass; that of one subject's bin is usually 1
_MOST_RENEWALS = 3
_UNSURE = 1.25  # the error of a standardised slope
_MOST_DRAWS = 100
_FADING = 1.5  # the growth in a variance over one step that suggests an infinite estimate


@dataclass(frozen=True)
class Ridge:
    """Holds the outcome's parameters near ``center`` where the data say nothing, as in separation.

    Attributes
    ----------
    unit : the information of an average subject, as if every row were equally telling.
    units : what turns each parameter into a slope for an indicator or two standard deviations.
    """

    center: Floats
    unit: Floats
    units: Floats

    @classmethod
    def of(cls, outcome: OutcomeLikelihood[Model], center: Floats, complete: Floats) -> Ridge:
        """Take the scale from the ``complete`` data's information."""
        model, size = outcome.model, outcome.model.exog.shape[1]
        columns = outcome.basis[:size, :size].T @ model.exog.T
        if model.has_baseline:
            columns -= columns.mean(axis=1, keepdims=True)
        gram, others = columns @ columns.T, len(center) - size
        each = complete[:size, :size].trace() / gram.trace()
        unit = block_diag(gram * each / len(outcome.response), np.eye(others) / 10)
        units = np.array([unit_of(row) for row in columns]) / inflation(gram)
        if model.kind is not None and model.kind.has_scale:  # the outcome has units of its own
            units *= np.sqrt(each)
        return cls(center, unit, np.append(units, np.ones(others)))


class Point:
    """The penalized log-likelihood of the measured values given the outcome, less U' M U / 2.

    U is the score of the cheap parameters in the outcome's own likelihood, and the ``metric`` M
    is the inverse of its variance. So the inverse of ``information`` is the estimates' covariance.
    A point may borrow its sums of second order, or only its metric, from an ``earlier`` one.
    """

    def __init__(self, joint: Joint, params: Floats, sums: Sums, earlier: Point | None) -> None:
        split, cheap, ridge = joint.objective.split, joint.is_cheap, _RIDGE * joint.ridge.unit
        self.params, self.sums = params, sums
        self._masses = np.arange(len(params))[joint.objective.masses]
        self.second: Information
        self.metric: Floats
        self._slopes: Floats
        self._prior = np.diag(np.append(np.zeros(split), joint.objective.marker.precision))
        self._prior[:split, :split] = ridge
        if sums.information is None:
            assert earlier is not None
            self.second, self._slopes = earlier.second, earlier._slopes
        else:
            self.second = sums.information
            self._slopes = (self.second.slopes + self._prior[:split])[cheap]
        if earlier is None:
            self.metric = invert_information((self.second.variance + ridge)[np.ix_(cheap, cheap)])
        else:
            self.metric = earlier.metric
        away = params.copy()
        away[:split] -= joint.ridge.center
        pull = self._prior @ away
        own = (sums.outcome_score - pull[:split])[cheap]
        self.value = float(sums.value - (own @ self.metric @ own + pull @ away) / 2)
        self.score = sums.score + own @ self.metric @ self._slopes - pull
        marker = joint.objective.marker
        expected = 1 - sums.score[self._masses] / (marker.bins.counts @ marker.masses)
        self.misfit = np.abs(np.log(np.maximum(expected, 1e-12)))  # of each mass's fitted count

    @cached_property
    def information(self) -> Floats:
        """Minus the expected Hessian."""
        information = self.second.conditional + self._prior
        information += self._slopes.T @ self.metric @ self._slopes
        # A far outlier can be certain for one subject and impossible for the rest, so that its mass
        # has no curvature. This bounds its step by that of proportional fitting.
        own = self._masses
        least = np.abs(self.score[own]) / np.maximum(self.misfit, 1.0) + 1e-6
        information[own, own] = np.maximum(information[own, own], least)
        return information

    def step(self) -> Floats:
        """Return Newton's step."""
        return solve_information(self.information, self.score)


@dataclass(frozen=True)
class Joint:
    """The model at some parameters: the outcome's, and then the marker's.

    Attributes
    ----------
    near : the last point of the search, whose information serves for these parameters.
    """

    objective: Objective
    is_cheap: Bools
    ridge: Ridge
    params: Floats
    near: Point | None = None
    iterations: int = 0
    converged: bool = False

    @property
    def _units(self) -> Floats:
        marker = self.objective.marker
        return np.concatenate([self.ridge.units, np.zeros(marker.masses.shape[1]), marker.units])

    def _point(self, blocks: Sequence[Block], earlier: Point | None, params: Floats) -> Point:
        return Point(self, params, self.objective.sums(blocks, params, True), earlier)

    def fitted(self, blocks: Sequence[Block], is_rough: bool = False) -> Joint:
        """Search from these parameters. A rough search stops within a few standard errors."""
        own = replace(self, objective=replace(self.objective, outcome=copy(self.objective.outcome)))
        with np.errstate(all="ignore"):  # a trial point may overflow; it is then rejected
            return own._search(blocks, is_rough)

    def _search(self, blocks: Sequence[Block], is_rough: bool) -> Joint:
        """Far from the maximum, halve steps as needed. Near it, renew the baseline too."""
        params, renewals = self.params, 0
        if self.near is not None and not is_rough:
            params, renewals = self._refreshed(blocks, params), 1
        at, before = self._point(blocks, None, params), np.full(self.objective.split, np.inf)
        if not np.isfinite(at.value):
            raise ValueError(
                "The model gives some subjects an impossible mean, such as a risk over 1, at values "
                "that they may be imputed. For risk ratios use family='poisson' with "
                "fit(cov_type='robust'); otherwise choose a link that keeps the mean in its range."
            )
        for steps in range(self.iterations + 1, self.iterations + _MAX_STEPS):
            step = at.step()
            decrement, longest = at.score @ step, np.abs(step * self._units).max()
            variances = invert_information(at.information).diagonal()[: len(before)]
            is_near = decrement < _NEAR and max(longest, at.misfit.max()) <= _SHORT_STEP
            is_settled = decrement < _SETTLED and not (variances > _FADING * before).any()
            if is_near and (is_rough or (is_settled and renewals)):
                return replace(
                    self, params=at.params + step, near=at, iterations=steps, converged=True
                )
            before = variances
            if is_near and renewals < _MOST_RENEWALS:
                at = self._point(blocks, None, self._refreshed(blocks, at.params + step))
                renewals += 1
                continue
            step *= _LONGEST_STEP / max(longest, _LONGEST_STEP)
            moved = line_search(partial(self._point, blocks, at), at.params, at.value, step)
            if moved is None:
                break
            at = Point(self, moved[0], moved[1].sums, None)
        return replace(self, params=at.params, near=at, iterations=steps, converged=False)

    def _refreshed(self, blocks: Sequence[Block], params: Floats) -> Floats:
        objective = self.objective
        weighted = (
            (block.candidates, normalize(objective.log_weights(block, params))[0])
            for block in blocks
        )
        measured = np.concatenate([own.subjects for own in blocks if own.bins is not None])
        own = objective.outcome.refresh(weighted, params[: objective.split], measured)
        return np.append(own, params[objective.split :])

    def updated(self, blocks: Sequence[Block]) -> tuple[Joint, Floats]:
        """Return the estimates once other variables have changed, and the model that they are of.

        One step is enough, unless it is so long that the information may no longer hold.
        """
        with np.errstate(all="ignore"):
            sums = self.objective.sums(blocks, self.params, False)
            step = self.root @ (Point(self, self.params, sums, self.near).score @ self.root)
        if np.abs(step * self._units).max() <= _SHORT_STEP:
            return self, self.params + step
        again = self.fitted(blocks)
        return again, again.params

    @cached_property
    def _flat(self) -> tuple[Floats, Floats]:
        """The variances, and the directions in the outcome's parameters, of infinite estimates."""
        assert self.near is not None
        own, unit = slice(self.objective.split), self.ridge.unit
        covariance = invert_information(self.near.information)[own, own]
        variances, directions = eigh(unit @ covariance @ unit, unit)
        return variances[variances > 1 / _FLAT], directions[:, variances > 1 / _FLAT]

    @cached_property
    def root(self) -> Floats:
        """The root of the covariance, by which an infinite estimate stays where it is."""
        assert self.near is not None
        held, own = self.ridge.unit @ self._flat[1], slice(self.objective.split)
        information = self.near.information.copy()
        information[own, own] += held @ held.T / _RIDGE**2
        # A triangular root gives the same draws whatever the origin of a covariate in an interaction.
        factor, failed = lapack.dpotrf(information)
        if failed:  # the search did not end at a maximum
            return np.asarray(cholesky(invert_information(information), lower=True))
        root, masses = solve_triangular(factor, np.eye(len(factor))), self.objective.masses
        root[:, masses] *= np.minimum(_WIDEST_MASS * factor.diagonal()[masses], 1.0)
        return np.asarray(root)

    @property
    def infinite(self) -> Bools:
        """Flag the model's parameters that have no finite estimate."""
        (variances, directions), basis = self._flat, self.objective.outcome.basis
        of_one = (basis @ invert_information(self.ridge.unit) * basis).sum(axis=1)
        return np.asarray((basis @ directions) ** 2 @ variances > of_one)

    @property
    def missing_odds(self) -> Floats:
        """For each of the model's parameters, the variance between imputations over that within."""
        assert self.near is not None
        second, basis = self.near.second, self.objective.outcome.basis
        bread = basis @ invert_information(second.complete + _RIDGE * self.ridge.unit)
        lost = bread @ second.lost
        # Estimates vary with the values that are drawn, and with the parameters behind them.
        between = (lost[:, : bread.shape[1]] * bread).sum(axis=1) + ((lost @ self.root) ** 2).sum(1)
        return np.where(self.infinite, 0.0, between / (bread * basis).sum(axis=1))

    @cached_property
    def _is_separated(self) -> bool:
        """Whether a slope of the tilt is so unsure that the conditions may rule some values out."""
        slopes = self.root[self.objective.masses.stop :]
        return bool(((slopes**2).sum(axis=1) > _UNSURE**2).any())

    def perturbed(
        self, params: Floats, blocks: Sequence[Block], rng: np.random.Generator
    ) -> Floats:
        """Draw parameters around an estimate. The ``blocks`` are those that it is of."""
        deviation: Floats | None
        if self._is_separated:
            deviation = self._likely_deviation(params, blocks, rng)
        else:
            deviation = self.root @ rng.standard_normal(len(params))
        if deviation is None:
            return params
        split = self.objective.split
        own = self.objective.outcome.perturb(params[:split], deviation[:split])
        return np.append(own, (params + deviation)[split:])

    def _likely_deviation(
        self, params: Floats, blocks: Sequence[Block], rng: np.random.Generator
    ) -> Floats | None:
        """Draw until the likelihood agrees with its curvature; None if it never does.

        Under separation it is flat on one side and a cliff on the other, which that does not show.
        """
        measured = [own for own in blocks if own.bins is not None]
        top = self.objective.sums(measured, params, False).value
        for _ in range(_MOST_DRAWS):
            deviation = self.root @ (deviates := rng.standard_normal(len(params)))
            with np.errstate(all="ignore"):
                fall = top - self.objective.sums(measured, params + deviation, False).value
            if fall < deviates @ deviates + _NEAR:  # twice what the curvature says, and more
                return np.asarray(deviation)
        return None
