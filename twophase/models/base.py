"""What every model shares: statsmodels' interface, the choice of variance, and the bootstrap."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from statsmodels.base.model import LikelihoodModel

from twophase._inputs.formulas.formula import Formula
from twophase._inputs.formulas.terms import Covariates, Terms
from twophase._inputs.rows import Rows
from twophase._inputs.snapshot import snapshot
from twophase._numerics.arrays import Bools, Floats, Ints
from twophase._numerics.newton import Maximum
from twophase._numerics.scaling import first_dependent
from twophase._storage.stored import Stored
from twophase._support.messages import check_choice, check_count, refuse_unused, some
from twophase._support.parallel import Seed, check_replicates, draw_entropy, run_replicates
from twophase._support.warnings import ConvergenceWarning, SeparationWarning, warn
from twophase.designs.base import Design, Replicate
from twophase.designs.sample import Sample
from twophase.models.far_rows import report_far_rows
from twophase.models.labels import Labelled, Unlabelled, read_matrix, read_params

if TYPE_CHECKING:
    from twophase.models.glm.family import GLMFamily
    from twophase.models.results import Results, ResultsWrapper

COV_TYPES = ("design", "robust", "nonrobust", "bootstrap")
MAXITER = 100
REPLICATES = 500
MAX_BOOTSTRAP_VALUES = 100_000_000  # replicates times parameters


_SETTINGS = ("check_selection", "estimator", "grid_level", "ties")  # arguments that name no column


class CollinearError(ValueError):
    """A column that the others determine."""


class Solution:
    """A model at its estimates. It is not saved: ``Model._solution_at`` makes it again.

    Attributes
    ----------
    bias_step : what a correction for bias added to the objective's maximum, to give ``params``.
    """

    def __init__(self, model: Any, params: Floats, llf: float) -> None:
        self.model = model
        self.params = params
        self.llf = llf
        self.bias_step: Floats | float = 0.0
        self.converged = True
        self.iterations = 0
        self.diverging: Bools = np.zeros(len(params), dtype=bool)
        self.notes: list[str] = []

    def correct(self, step: Floats | float | None = None) -> None:
        """Apply the small-sample corrections. ``step`` is a reopened fit's ``bias_step``."""
        found = self._correction()
        self.bias_step = (found if self.converged else 0.0) if step is None else step
        self.params = self.params + self.bias_step

    def _correction(self) -> Floats:
        """Correct the influence values at the maximum, and return the step that removes its bias."""
        raise NotImplementedError

    def found_by(self, maximum: Maximum[Any]) -> Self:
        """Record how the search for the estimates ended."""
        self.converged, self.iterations = maximum.converged, maximum.iterations
        self.diverging = maximum.diverging
        return self

    @cached_property
    def inverse_information(self) -> Floats:
        """The model-based covariance."""
        raise NotImplementedError

    @cached_property
    def influence(self) -> Floats:
        """Unweighted influence values, a row for each subject of the model's sample."""
        raise NotImplementedError

    def covariance(self, cov_type: str) -> Floats:
        """Return the covariance of the estimates, of any kind but the bootstrap's."""
        if cov_type == "nonrobust":
            return self.inverse_information
        return self.sandwich(self.influence, cov_type)

    def sandwich(self, influence: Floats, cov_type: str) -> Floats:
        """Return the design's covariance of some influence values, or the plain sandwich."""
        return influence.T @ self.model.sample.variance_operator(cov_type)(influence)


@dataclass(frozen=True, eq=False)
class Bootstrap(Stored, tag="bootstrap"):
    """The replicates that could be fitted. ``replicate_rng(entropy, number)`` redraws each."""

    entropy: int
    numbers: list[int]
    params: Floats


class Model(Stored, LikelihoodModel, tag="model"):
    """The base of the models.

    Attributes
    ----------
    terms : the record of the formula's terms; None for a model made from arrays.
    frame : the user's data, as it was when the model was made; None for a model made from arrays.
    options : the keywords that ``from_formula`` was given, for ``rebuild``.
    kind : the family and link of a generalized linear model; None for any other.
    """

    _renamed: ClassVar[dict[str, str]] = {"sample": "_sample", "family": "kind"}

    _transient = ("data", "k_constant", "_data_attr", "_init_keys")
    _data_names: ClassVar[tuple[str, ...]] = ()  # further attributes that remove_data clears
    _results_class: ClassVar[type[Results]]
    title: ClassVar[str]
    estimator = ""
    kind: GLMFamily | None = None
    frame: pd.DataFrame
    offset: Floats | None = None
    has_offset = False

    def _attach(
        self,
        endog: np.ndarray,
        exog: Floats,
        sample: Sample,
        *,
        outcome: str,
        names: list[str],
        labelled: bool = True,
        terms: Terms | None = None,
        frame: pd.DataFrame | None = None,
        options: dict[str, Any] | None = None,
    ) -> None:
        """Hold the data. ``names`` labels every parameter, those of ``exog`` first."""
        self.endog, self.exog, self._sample = endog, exog, sample
        self.outcome, self.param_names, self.labelled = outcome, names, labelled
        self.terms = terms
        self.frame, self.options = snapshot(frame), snapshot(options or {})
        self._restored()

    def _restored(self) -> None:
        endog, exog = self.endog, self.exog
        LikelihoodModel.__init__(
            self, np.zeros(0) if endog is None else endog, exog, hasconst=False
        )
        self.endog, self.exog = endog, exog
        self.data.ynames, self.data.xnames = self.outcome, self.param_names
        self._data_attr = ["endog", "exog", "_sample", "frame", "options", *self._data_names]

    @property
    def columns_used(self) -> list[Hashable]:
        """The frame's columns that the model's formulas, its arguments and its design's id name."""
        names: list[Any] = [] if self.terms is None else [self.terms.formula]
        names += [value for key, value in self.options.items() if key not in _SETTINGS]
        if self.design is not None:
            names.append(self.design.subjects.id_name)
        return _named_columns(names)

    def _fields(self) -> dict[str, Any]:
        fields = super()._fields()
        if self.frame is not None:
            fields["frame"] = self.frame.loc[:, self.frame.columns.isin(self.columns_used)]
        return fields

    def covariates_of(self, rows: Rows, extrapolate: bool) -> Covariates:
        """Build the formula's covariates for complete rows of any frame."""
        assert self.terms is not None
        return self.terms.covariates(rows, extrapolate=extrapolate)

    def _handle_data(self, endog: Any, exog: Any, missing: str, hasconst: bool) -> Unlabelled:
        return (Labelled if self.labelled else Unlabelled)(endog, exog, hasconst=hasconst)

    @property
    def sample(self) -> Sample:
        """The analysed rows and subjects."""
        if self._sample is None:
            raise ValueError("This needs the data, which remove_data() has dropped. Fit again.")
        return self._sample

    @property
    def design(self) -> Design | None:
        """The design, or None if everyone was measured."""
        return self.sample.design

    @property
    def formula(self) -> str | None:
        """The formula, or None for a model made from arrays."""
        return None if self.terms is None else self.terms.formula.text

    @property
    def term_notes(self) -> list[str]:
        """What the summary says of dropped columns, and of the centres and quantiles used."""
        return [] if self.terms is None else self.terms.notes

    @property
    def is_likelihood(self) -> bool:
        """Whether the objective is a true likelihood, rather than a weighted one."""
        return self.design is None

    @property
    def is_corrected(self) -> bool:
        """Whether this is a weighted fit with the small-sample corrections."""
        return self.estimator == "weighted" and self.design is not None

    def rebuild(self, data: pd.DataFrame | None = None, **changes: Any) -> Self:
        """Return the same model on other data, or with other arguments, such as ``design=``."""
        if self.terms is None:
            raise ValueError("This needs a model that was made by from_formula.")
        options = {"design": self.design} | self.options | changes
        return self.from_formula(
            self.terms.formula, self.frame if data is None else data, **options
        )

    @property
    def _effect_names(self) -> list[str]:
        """The labels of the columns of ``exog``."""
        return self.param_names

    def predict(self, params: ArrayLike, exog: ArrayLike | None = None) -> Floats:
        """Return the linear predictor of a matrix of covariates, without any offset."""
        if exog is None:
            self.sample  # noqa: B018 (refuses once the data is removed)
        x = self.exog if exog is None else read_matrix(exog, self._effect_names)
        return x @ read_params(params, self.param_names)[: x.shape[-1]]

    def information(self, params: ArrayLike) -> Floats:
        """Return the observed information: minus the Hessian."""
        return -self.hessian(params)

    def fit(
        self,
        cov_type: str | None = None,
        *,
        start_params: ArrayLike | None = None,
        maxiter: int = MAXITER,
        replicates: int | None = None,
        rng: Seed = None,
        n_jobs: int | None = None,
        progress: bool | None = None,
    ) -> ResultsWrapper:
        """Fit the model.

        Parameters
        ----------
        cov_type : {"design", "robust", "nonrobust", "bootstrap"}, optional
            ``"design"``, the default for weighted fits, is the variance of both phases.
            ``"robust"`` is the plain sandwich, which takes the weights as known.
            ``"nonrobust"``, the default for true likelihoods, is the inverse information.
            ``"bootstrap"`` resamples the cohort and recomputes the weights.
        start_params : array_like, optional
            Starting values.
        maxiter : int
            The most Newton steps.
        replicates, rng, n_jobs, progress
            For the bootstrap alone: its size (500 by default), its seed, the number of joblib
            workers, and whether to show a bar (by default, once it has run for a second).
        """
        cov_type = self._choose_cov_type(cov_type)
        count = check_replicates("replicates", REPLICATES if replicates is None else replicates)
        check_count("replicates", count, limit=MAX_BOOTSTRAP_VALUES // (len(self.param_names) or 1))
        if cov_type != "bootstrap":
            refuse_unused(
                "cov_type='bootstrap'",
                replicates=replicates,
                rng=rng,
                n_jobs=n_jobs,
                progress=progress or None,
            )
        solution = self._maximize(
            self._read_start(start_params), check_count("maxiter", maxiter, 0)
        )
        self._report_failures(solution)
        bootstrap = None
        if cov_type == "bootstrap":
            bootstrap = self._bootstrap(solution, count, draw_entropy(rng), n_jobs, progress)
            deviations = bootstrap.params - bootstrap.params.mean(axis=0)
            covariance = deviations.T @ deviations / (len(deviations) - 1)
        else:
            covariance = solution.covariance(cov_type)
        results = self._results_class(self, solution, covariance, cov_type, bootstrap)
        results.notes += report_far_rows(results)
        return results.wrapped()

    def _fit_again(self, cov_type: str, start: Floats | None = None) -> Results:
        """Fit as a step in another analysis, which reports far rows itself."""
        solution = self._maximize(start, MAXITER)
        self._report_failures(solution)
        return self._results_class(self, solution, solution.covariance(cov_type), cov_type)

    def _maximize(self, start: Floats | None, maxiter: int) -> Solution:
        """Find the estimates."""
        raise NotImplementedError

    def _solution_at(self, params: Floats) -> Solution:
        """Describe the model at known estimates."""
        raise NotImplementedError

    def _refit(self, replicate: Replicate, start: Floats) -> tuple[Floats, Bools]:
        """Return a bootstrap replicate's estimates, and which of them were not found."""
        raise NotImplementedError

    def _candidates(self, decoders: Any) -> Any:
        """Return the ``OutcomeLikelihood`` of a fit to the whole cohort, for imputation."""
        raise NotImplementedError

    def _fitted_covariates(self) -> tuple[Floats, Ints]:
        """Return every row of covariates that the likelihood has, and the analysed row of each."""
        return self.exog, np.arange(len(self.exog))

    def _facts(self) -> dict[str, Any]:
        """Return this model's own lines for the top of the summary."""
        return {}

    def _default_cov_type(self) -> str:
        return "nonrobust" if self.is_likelihood else "design"

    def _choose_cov_type(self, cov_type: str | None) -> str:
        if cov_type is None:
            return self._default_cov_type()
        check_choice("cov_type", cov_type, COV_TYPES)
        if cov_type == "nonrobust" and not self.is_likelihood:
            raise ValueError(
                "cov_type='nonrobust' is not valid for a weighted fit, whose information is the "
                "whole cohort's. Use 'design' (the default), 'robust' or 'bootstrap'."
            )
        return cov_type

    def _read_start(self, start_params: ArrayLike | None) -> Floats | None:
        if start_params is None:
            return None
        start = read_params(start_params, self.param_names, "start_params")
        if not np.isfinite(start).all():
            raise ValueError(f"start_params must be {len(self.param_names)} finite numbers.")
        return start

    def _refuse_collinear(self, information: Floats, size: float, constant: str) -> None:
        """Refuse dependent columns; ``constant`` says what a column that never varies is."""
        found = first_dependent(information, size)
        if found is not None:
            column, earlier = found
            others = some([self.param_names[number] for number in earlier])
            why = f"is collinear with {others}" if len(earlier) else f"is {constant}"
            raise CollinearError(
                f"{self.param_names[column]!r} {why}, so its effect cannot be estimated. Remove "
                "it from the model, or merge categories."
            )

    def _report_failures(self, solution: Solution) -> None:
        if solution.diverging.any():
            terms = some([self.param_names[i] for i in np.flatnonzero(solution.diverging)])
            message = (
                f"The likelihood is monotone in {terms} (separation): the estimate is infinite, so "
                "its standard error, interval and p-value are withheld. Merge sparse categories, "
                "or remove the term."
            )
            solution.notes.append(warn(SeparationWarning, message))
        if not solution.converged:
            message = (
                f"The fit did not converge in {solution.iterations} iterations; do not rely on "
                "these estimates."
            )
            solution.notes.append(warn(ConvergenceWarning, message))

    def _bootstrap(
        self,
        solution: Solution,
        count: int,
        entropy: int,
        n_jobs: int | None,
        progress: bool | None,
    ) -> Bootstrap:
        start = np.where(solution.diverging, 0.0, solution.params - solution.bias_step)
        task = partial(_refit_replicate, self, start)
        fits = run_replicates(
            task, range(count), entropy, n_jobs=n_jobs, progress=progress, label="bootstrap"
        )
        kept = {
            number: params + solution.bias_step
            for number, (params, failed) in enumerate(fits)
            if not (failed & ~solution.diverging).any()
        }
        if len(kept) < max(2, count / 2):
            raise ValueError(
                f"Only {len(kept)} of {count} bootstrap replicates could be fitted: the data is "
                "too sparse. Use the default cov_type, or a smaller model."
            )
        if len(kept) < count:
            message = (
                f"{count - len(kept)} of {count} bootstrap replicates had no finite estimate and "
                "are left out, so the standard errors may be too small."
            )
            solution.notes.append(warn(ConvergenceWarning, message))
        return Bootstrap(entropy, list(kept), np.array(list(kept.values())))


def _named_columns(value: Any) -> list[Hashable]:
    if isinstance(value, Formula):
        return list(value.columns)
    if isinstance(value, (list, tuple, dict)):
        items = value.values() if isinstance(value, dict) else value
        return [name for item in items for name in _named_columns(item)]
    return [value] if isinstance(value, (str, int)) else []


def _refit_replicate(model: Model, start: Floats, rng: np.random.Generator) -> tuple[Floats, Bools]:
    return model._refit(model.sample.replicate(rng), start)
