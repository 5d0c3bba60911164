"""The marginalized transition and latent variable model: its data, likelihood and fit."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from twophase._inputs.columns import Column, as_indicator
from twophase._inputs.formulas.formula import Formula
from twophase._inputs.subjects import column_name
from twophase._numerics.arrays import Bools, Floats
from twophase._numerics.marginalized.estimation import estimate
from twophase._numerics.marginalized.likelihood import Likelihood
from twophase._numerics.quadrature import MAX_LEVEL
from twophase._support.messages import check_choice, some
from twophase.designs.base import Design
from twophase.designs.population import population_of
from twophase.designs.sample import Sample
from twophase.models.arrays import ArrayInput
from twophase.models.marginalized import formulas
from twophase.models.marginalized.data import MarginalizedData
from twophase.models.marginalized.formulas import DEPENDENCE, Matrices, dependence_names
from twophase.models.marginalized.layout import require_layout
from twophase.models.marginalized.outcome_likelihood import MarginalizedOutcomeLikelihood
from twophase.models.marginalized.results import MarginalizedTransitionResults
from twophase.models.marginalized.solution import MarginalizedSolution
from twophase.models.marginalized.visits import VisitOrder
from twophase.protocols.estimator import MAXITER, Replicate, Solution
from twophase.protocols.outcome_likelihood import Decoders

ESTIMATORS = {
    "acml": "ascertainment-corrected likelihood",
    "weighted": "weighted likelihood, with small-sample corrections",
    "wl": "weighted likelihood",
}


class MarginalizedTransition(MarginalizedData, tag="marginalized model"):
    """Marginal logistic regression for repeated binary responses, with a full likelihood.

    The mean is ``logit P(y_j = 1) = x_j @ beta + offset``. Dependence is modelled apart from it::

        logit P(y_j = 1 | y_{j-1}, z) = Delta_j + gamma y_{j-1} + sigma z

    with z standard normal for each subject, and Delta_j whatever gives that mean. The lag is the
    previous observed response, and 0 at the first visit. Most users want ``from_formula``.

    Parameters
    ----------
    endog, exog : array_like
        The response and the mean's covariates, constant included, with a row for each visit.
    id, visit, offset : array_like
        Each row's subject, time and offset.
    transition, latent : bool, array_like or None
        True for a constant gamma or log sigma, its covariates with their constant, or None.
    design, estimator, grid_level
        As in ``from_formula``.
    """

    title = "Marginalized transition model"
    _results_class = MarginalizedTransitionResults
    _data_names = ("offset", "exog_transition", "exog_latent", "visits")

    def __init__(
        self,
        endog: ArrayLike,
        exog: ArrayLike,
        *,
        id: ArrayLike | None = None,
        visit: ArrayLike | None = None,
        transition: ArrayLike | None = True,
        latent: ArrayLike | None = True,
        offset: ArrayLike | None = None,
        design: Design | None = None,
        estimator: str | None = None,
        grid_level: int = 1,
    ) -> None:
        parts = [
            formulas.array_columns(prefix, values, len(np.atleast_1d(endog)))
            for prefix, values in zip(DEPENDENCE, (transition, latent), strict=True)
        ]
        require_layout(id, visit, design, bool(parts[0]))
        given = ArrayInput(
            endog, exog, design, id, visit=visit, offset=offset, **parts[0], **parts[1]
        )
        columns = given.columns
        visits = VisitOrder.read(columns.get("visit"), given.sample, any(parts))
        by_transition, by_latent = (formulas.array_matrix(columns, part) for part in parts)
        by_transition[visits.order[visits.starts]] = 0.0
        self.id_name, self.dependence_terms = None, [None, None]
        self._set_up(
            as_indicator(columns["endog"]).astype(np.float64),
            Matrices(given.covariates(), by_transition, by_latent),
            visits,
            given.sample,
            estimator,
            grid_level,
            outcome=str(columns["endog"].name),
            names=[*given.names, *parts[0], *parts[1]],
            labelled=given.labelled,
        )

    @classmethod
    def from_formula(
        cls,
        formula: str | Formula,
        data: pd.DataFrame,
        design: Design | None = None,
        *,
        id: Column | None = None,
        visit: Column | None = None,
        transition: str | Formula | None = "~ 1",
        latent: str | Formula | None = "~ 1",
        estimator: str | None = None,
        subset: Column | None = None,
        grid_level: int = 1,
    ) -> Self:
        """Make the model from a formula and a frame with a row for each visit.

        Parameters
        ----------
        formula : str
            The marginal mean. It may have ``offset(x)``, ``between(x)``, the subject's mean of x
            over the visits analysed, and ``within(x)``, x less that mean. With no response the
            model can only ``simulate``.
        data : DataFrame
            The cohort, or its sampled subjects, in any order. A row whose response is empty is a
            missed visit.
        design : design, optional
            How the measured subjects were chosen. None means that everyone was measured.
        id : str or Series
            The subject of each row. The default is the design's.
        visit : str or Series
            The time or number of each visit, or an ordered Categorical. A transition needs it.
        transition : str or None
            The formula of gamma. ``gap`` is the time since the previous observed visit, unless
            the data has a column of that name.
        latent : str or None
            The formula of log sigma.
        estimator : {"acml", "weighted", "wl"}, optional
            Ascertainment-corrected likelihood is the default under ``ResponsePattern``. Elsewhere
            it is ``"weighted"``, which works under any design that has weights and is corrected
            for small samples. ``"wl"`` is the textbook weighted likelihood.
        subset : str or Series, optional
            An indicator of the rows to analyse.
        grid_level : int
            The coarsest grid for the random intercept, from 1 to 8; each level has about 1.6 times
            the nodes. The fit checks its grid and refines it, so this seldom needs setting.
        """
        parts = formulas.read_formulas(
            data, population_of(data, design, id), formula, transition, latent
        )
        require_layout(id, visit, design, parts[1] is not None)
        sample = Sample.select(data, design, id=id, subset=subset, several_rows=True)
        sample, visits = formulas.complete_visits(data, sample, parts, visit)
        (terms, *dependence), matrices = formulas.build_matrices(data, sample, visits, parts)
        names = list(terms.names)
        for prefix, own in zip(DEPENDENCE, dependence, strict=True):
            names += dependence_names(prefix, own.names if own else [])
        model = cls.__new__(cls)
        model.dependence_terms = dependence
        model.id_name = design.subjects.id_name if design else column_name(data, id)
        options = {
            "id": model.id_name if id is None else id,
            "visit": visit,
            "transition": dependence[0] and dependence[0].formula,
            "latent": dependence[1] and dependence[1].formula,
        }
        model._set_up(
            formulas.read_response(data, sample, parts[0]),
            matrices,
            visits,
            sample,
            estimator,
            grid_level,
            outcome=terms.formula.outcome,
            names=names,
            terms=terms,
            frame=data,
            options=options | {"estimator": estimator, "subset": subset, "grid_level": grid_level},
        )
        return model

    def _set_up(
        self,
        response: Floats,
        matrices: Matrices,
        visits: VisitOrder,
        sample: Sample,
        estimator: str | None,
        grid_level: int,
        **labels: Any,
    ) -> None:
        if estimator is None:
            by_pattern = sample.design and sample.design.selection.pattern_probabilities is not None
            estimator = "acml" if by_pattern else "weighted"
        check_choice("estimator", estimator, ESTIMATORS)
        check_choice("grid_level", grid_level, range(1, MAX_LEVEL + 1))
        if estimator == "acml" and sample.design is None:
            raise ValueError(
                "estimator='acml' needs a ResponsePattern design; with no design, leave it out."
            )
        if grid_level != 1 and not matrices.latent.shape[1]:
            raise ValueError("grid_level= is for the random intercept, and latent=None has none.")
        names = pd.Index(labels["names"])
        if names.has_duplicates:
            raise ValueError(
                f"Two parameters are called {some(names[names.duplicated()])}; rename the column."
            )
        self.estimator = "ml" if sample.design is None else estimator
        self.grid_level, self.visits = int(grid_level), visits
        self.exog_transition, self.exog_latent = matrices.transition, matrices.latent
        self.offset, self.has_offset = matrices.mean.offset, matrices.mean.offset is not None
        self.widths = [
            m.shape[1] for m in (matrices.mean.exog, matrices.transition, matrices.latent)
        ]
        self._attach(response, matrices.mean.exog, sample, **labels)
        self.likelihood  # noqa: B018 (refuses a design that the estimator cannot use)
        if estimator != "wl":
            sample.require_reach(covariates=matrices.mean)

    def solve(self, start: Floats | None = None, maxiter: int = MAXITER) -> MarginalizedSolution:
        """Find the estimates."""
        if not self.outcome:
            raise ValueError("A fit needs a response left of the ~; this model can only simulate.")
        if self.endog.min() == self.endog.max():
            raise ValueError(f"{self.outcome!r} is {self.endog[0]:g} in every row analysed.")
        if self.visits.counts.max() == 2 and all(self.widths[1:]):
            raise ValueError(
                "Two visits have one association, and cannot tell a transition from a random "
                "intercept. Set transition=None or latent=None."
            )
        self._check_rank()
        solution = self._solution_from(start, maxiter)
        if self.is_corrected:
            solution.correct()
        return solution

    def solution_at(self, params: Floats) -> MarginalizedSolution:
        """Describe the model at known estimates."""
        return self._solution_from(params, MAXITER)

    def _solution_from(self, start: Floats | None, maxiter: int) -> MarginalizedSolution:
        found = estimate(self.likelihood, start, maxiter=maxiter, level=self.grid_level)
        return MarginalizedSolution(self, found)

    def refit(self, replicate: Replicate, start: Floats) -> tuple[Floats, Bools]:
        """Return the estimates under other weights, and which of them were not found."""
        weights, own = replicate.weights, self.likelihood
        if self.design is not None and self.is_likelihood:
            weights = replicate.multiplicity[self.design.sample]
        resampled = Likelihood(
            own.response, own.regressors, weights[self.sample.present], own.sampling
        )
        found = estimate(resampled, start, level=self.grid_level)
        return found.params, found.diverging | found.unidentified | (not found.converged)

    def _report_failures(self, solution: Solution) -> None:
        assert isinstance(solution, MarginalizedSolution)
        general = Solution(self, solution.params, solution.llf)
        general.converged, general.iterations = solution.converged, solution.iterations
        general.diverging, general.notes = solution.separated, solution.notes
        super()._report_failures(general)
        solution.report()

    def outcome_likelihood(
        self, decoders: Decoders, to_impute: bool = True
    ) -> MarginalizedOutcomeLikelihood:
        """Return the whole cohort's likelihood, as a function of some columns."""
        return MarginalizedOutcomeLikelihood(self, decoders, to_impute)

    def _facts(self) -> dict[str, Any]:
        counts = self.visits.counts
        return {
            "Visits a subject": f"{counts.min():,} to {counts.max():,}",
            "Responses": int(self.endog.sum()),
            "Estimator": ESTIMATORS.get(self.estimator, "maximum likelihood"),
        }
