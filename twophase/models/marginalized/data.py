"""The marginalized model's visits, covariates and likelihood."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.linalg import block_diag

from twophase._inputs.columns import as_groups, has_column
from twophase._inputs.formulas.terms import Covariates, Terms
from twophase._inputs.rows import Rows
from twophase._inputs.snapshot import snapshot
from twophase._numerics.arrays import Floats
from twophase._numerics.marginalized.estimation import information_at
from twophase._numerics.marginalized.likelihood import Evaluation, Likelihood, Regressors
from twophase._numerics.quadrature import Quadrature
from twophase._numerics.scaling import standardize
from twophase._support.parallel import Seed
from twophase.designs.base import Design
from twophase.models.base import Model
from twophase.models.marginalized import formulas
from twophase.models.marginalized.layout import sampling_chances
from twophase.models.marginalized.visits import VisitOrder, splits_by_subject, subject_functions


class MarginalizedData(Model):
    """What the model holds, and its objective. ``MarginalizedTransition`` reads it and fits it."""

    visits: VisitOrder
    exog_transition: Floats
    exog_latent: Floats
    widths: list[int]
    grid_level: int

    id_name: Hashable | None

    dependence_terms: list[Terms | None]

    def with_covariates(self, data: pd.DataFrame) -> Self:
        """Return this model on other values of the covariates, in a frame of the same rows.

        The responses, the visits, and the levels and knots of the terms stay as they are.
        """
        if self.terms is None or not data.index.equals(self.sample.index):
            raise ValueError("This needs a model made by from_formula, and a frame of its rows.")
        parts = [self.terms, *self.dependence_terms]
        _, new = formulas.build_matrices(data, self.sample, self.visits, parts)
        return self._replace(
            exog=new.mean.exog,
            offset=new.mean.offset,
            exog_transition=new.transition,
            exog_latent=new.latent,
            frame=snapshot(data),
        )

    def covariates_of(self, rows: Rows, extrapolate: bool) -> Covariates:
        """Build the mean's covariates; ``within`` and ``between`` use the rows that each id has."""
        assert self.terms is not None
        terms, functions = self.terms, None
        if splits_by_subject(terms.formula):
            name = self.id_name
            if name is None or not has_column(rows.data, name):
                raise ValueError(
                    "within() and between() need each subject's visits: newdata must have the "
                    f"column that id= named ({name!r})."
                )
            functions = subject_functions(as_groups(rows.column(name, "id")).codes)
        return terms.covariates(rows, functions=functions, extrapolate=extrapolate)

    def matrices_of(self, data: pd.DataFrame) -> dict[str, Floats]:
        """Return, by attribute, the matrices that other values in the same rows would give."""
        other = self.with_covariates(data)
        dependence = {"exog_transition": other.exog_transition, "exog_latent": other.exog_latent}
        return {"exog": other.exog, **dependence}

    def without_data(self) -> Self:
        """Return a copy that holds nothing about single subjects."""
        parts = [own and own.without_subjects(self.frame) for own in self.dependence_terms]
        return super().without_data()._replace(dependence_terms=parts)

    @property
    def is_weighted(self) -> bool:  # type: ignore[override]
        """Whether the likelihood has the design's weights."""
        return self.estimator != "acml"

    @property
    def is_likelihood(self) -> bool:
        """Whether the objective is a true likelihood, rather than a weighted one."""
        return self.estimator not in ("weighted", "wl")

    @property
    def term_notes(self) -> list[str]:
        """What the summary says of the centres and quantiles in all three formulas."""
        notes = [note for terms in self.dependence_terms if terms for note in terms.notes]
        return list(dict.fromkeys([*super().term_notes, *notes]))

    @property
    def _effect_names(self) -> list[str]:
        return self.param_names[: self.widths[0]]

    @cached_property
    def regressors(self) -> Regressors:
        """The covariates, sorted for the kernels."""
        self.sample  # noqa: B018 (refuses once the data is removed)
        order = self.visits.order
        mean, transition, latent = (
            matrix.T.take(order, axis=1).T
            for matrix in (self.exog, self.exog_transition, self.exog_latent)
        )
        offset = np.zeros(len(order)) if self.offset is None else self.offset[order]
        return Regressors(mean, transition, latent, offset, self.visits.counts)

    @cached_property
    def likelihood(self) -> Likelihood:
        """The estimator's objective, over the subjects that have rows."""
        sample = self.sample
        weights = None if self.is_likelihood else sample.weights[sample.present]
        sampling = None
        if self.estimator == "acml" and self.design is not None:
            sampling = sampling_chances(self.design, sample, self.visits, self.endog)
        return Likelihood(self.endog[self.visits.order], self.regressors, weights, sampling)

    def for_sample(self, values: Floats) -> Floats:
        """Give every subject of ``sample.ids`` a row; zero for one with no visit analysed."""
        every = np.zeros((self.sample.count, *values.shape[1:]))
        every[self.sample.present] = values
        return every

    def _at(self, params: Any, likelihood: Likelihood | None = None) -> Evaluation:
        grid = Quadrature(self.grid_level)
        return (likelihood or self.likelihood).evaluate(self._read_params(params), grid)

    def _read_params(self, params: Any) -> Floats:
        names = self.param_names
        if isinstance(params, (Mapping, pd.Series)) and set(params.keys()) == set(names):
            params = [params[name] for name in names]
        unlabelled = not isinstance(params, pd.Series) or isinstance(params.index, pd.RangeIndex)
        if not unlabelled or np.shape(params) != (len(names),) or not np.isfinite(params).all():
            raise ValueError(f"params must be finite numbers for {', '.join(names)}.")
        return np.asarray(params, dtype=np.float64)

    def loglike(self, params: ArrayLike) -> float:
        """Return the log-likelihood: ascertainment-corrected or weighted under a design."""
        return self._at(params).value

    def loglikeobs(self, params: ArrayLike) -> Floats:
        """Return each subject's term of ``loglike``, in the order of ``sample.ids``."""
        terms = self.likelihood.subject_loglikes(self._at(params).contributions)
        return self.for_sample(self.likelihood.weights * terms)

    def subject_likelihoods(self, params: ArrayLike, design: Design | None = None) -> pd.DataFrame:
        """Return each subject's log P(responses) and log P(sampled) given its covariates, by id.

        The columns are ``loglike``, neither weighted nor corrected, and ``log_ascertainment``.
        That is under ``design``, a ``ResponsePattern`` that is by default the one that this model
        corrects for, and is zero with none.
        """
        likelihood = self.likelihood
        if design is not None:
            likelihood = Likelihood(
                likelihood.response,
                self.regressors,
                None,
                sampling_chances(design, self.sample, self.visits, self.endog),
            )
        terms = self._at(params, likelihood).contributions
        columns = {"loglike": terms.loglike, "log_ascertainment": terms.log_ascertainment}
        return pd.DataFrame(columns, self.sample.ids[self.sample.present])

    def score(self, params: ArrayLike) -> Floats:
        """Return the gradient of ``loglike``."""
        return self._at(params).score

    def score_obs(self, params: ArrayLike) -> Floats:
        """Return each subject's term of ``score``, in the order of ``sample.ids``."""
        scores = self.likelihood.subject_scores(self._at(params).derivatives)
        return self.for_sample(self.likelihood.weights[:, None] * scores)

    def hessian(self, params: ArrayLike) -> Floats:
        """Return the Hessian of ``loglike``."""
        self._check_rank()
        return -information_at(self.likelihood, self._read_params(params), self.grid_level)

    def simulate(self, params: Any, *, rng: Seed = None) -> pd.Series:
        """Draw 0/1 responses at the analysed visits, indexed like the data.

        ``params`` is in the order of ``exog_names``, or a mapping by those names. The responses are
        the population's: they are not conditioned on being sampled.
        """
        predictors = self.regressors.predictors(self._read_params(params))
        drawn = self.regressors.series().simulate(predictors, np.random.default_rng(rng))
        return self.sample.like_data(drawn, self.outcome or None, self.visits.order)

    def _check_rank(self) -> None:
        blocks = []
        later = self.exog_transition[self.visits.order[self.visits.later]]
        for matrix in (self.exog, later, self.exog_latent):
            constants = np.flatnonzero((matrix == matrix[:1]).all(axis=0) & matrix.any(axis=0))
            columns = (
                standardize(matrix.T, center=len(constants) > 0)[0] if matrix.size else matrix.T
            )
            columns[constants[:1]] = 1.0
            blocks.append(columns @ columns.T / max(len(matrix), 1))
        self._refuse_collinear(block_diag(*blocks), 1.0, "constant in the visits analysed")
