"""What every model shares: statsmodels' interface, the choice of variance, and the bootstrap."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from statsmodels.base.model import LikelihoodModel

from twophase._inputs.columns import Groups
from twophase._inputs.formulas.formula import Formula
from twophase._inputs.formulas.terms import Covariates, Terms
from twophase._inputs.rows import Rows
from twophase._inputs.snapshot import snapshot
from twophase._inputs.times import FollowUp
from twophase._numerics.arrays import Bools, Floats, Ints
from twophase._numerics.scaling import first_dependent
from twophase._storage.stored import Stored
from twophase._support.messages import check_choice, check_count, refuse_unused, some
from twophase._support.parallel import Seed, check_replicates, draw_entropy
from twophase._support.warnings import ConvergenceWarning, SeparationWarning, warn
from twophase.designs.base import Design
from twophase.designs.sample import Sample
from twophase.models.glm.family import GLMFamily
from twophase.models.labels import Labelled, Unlabelled, read_matrix, read_params
from twophase.models.wrapper import Fit, ResultsWrapper
from twophase.protocols.estimator import MAXITER, Estimator, Solution, run_bootstrap
from twophase.protocols.outcome_likelihood import Decoders, OutcomeLikelihood

COV_TYPES = ("design", "robust", "nonrobust", "bootstrap")
METHODS = ("newton", "irls", "bfgs", "lbfgs", "cg", "ncg", "nm", "powell", "minimize")
REPLICATES = 500
MAX_BOOTSTRAP_VALUES = 100_000_000  # replicates times parameters


# The arguments that name no column.
_SETTINGS = ("check_selection", "estimator", "grid_level", "ties", "within_sample")


class CollinearError(ValueError):
    """A column that the others determine."""


@dataclass(frozen=True, eq=False)
class Bootstrap(Stored, tag="bootstrap"):
    """The replicates that could be fitted. ``replicate_rng(entropy, number)`` redraws each."""

    entropy: int
    numbers: list[int]
    params: Floats


class Model(Stored, Estimator, LikelihoodModel, tag="model"):
    """The base of the models.

    Attributes
    ----------
    terms : the record of the formula's terms; None for a model made from arrays.
    frame : the user's data, as it was when the model was made; None for a model made from arrays.
    options : the keywords that ``from_formula`` was given, for ``rebuild``.
    kind : the family and link of a generalized linear model; None for any other.
    has_baseline : whether a baseline hazard takes the place of an intercept.
    """

    _renamed: ClassVar[dict[str, str]] = {"sample": "_sample", "family": "kind"}

    _transient = ("data", "k_constant", "_data_attr", "_init_keys")
    _data_names: ClassVar[tuple[str, ...]] = ()  # further attributes that remove_data clears
    _results_class: ClassVar[type[Fit]]
    title: ClassVar[str]
    estimator = ""
    kind: GLMFamily | None = None
    frame: pd.DataFrame
    offset: Floats | None = None
    strata: Groups | None = None
    has_offset = False
    has_baseline: ClassVar[bool] = False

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
    def column_formula(self) -> Formula:
        """The formula that reads the model's columns."""
        return self.require_formula().formula

    @property
    def columns_used(self) -> list[Hashable]:
        """The frame's columns that the model's formulas, its arguments and its design's id name."""
        names: list[Any] = [self.column_formula]
        names += [value for key, value in self.options.items() if key not in _SETTINGS]
        if self.design is not None:
            names.append(self.design.subjects.id_name)
        return _named_columns(names)

    def _fields(self) -> dict[str, Any]:
        fields = super()._fields()
        if self.frame is not None:
            fields["frame"] = self.frame.loc[:, self.frame.columns.isin(self.columns_used)]
        return fields

    def without_data(self) -> Self:
        """Return a copy that holds nothing about single subjects."""
        terms = self.terms and self.terms.without_subjects(self.frame)
        return self._replace(terms=terms, **dict.fromkeys(self._data_attr))

    @property
    def follow_up(self) -> FollowUp | None:
        """The analysed rows' entry times, exit times and events, where the outcome is a time."""
        return None

    @property
    def covariates(self) -> Covariates:
        """The analysed rows' covariates."""
        return Covariates(self.exog, self.offset, self.strata)

    @cached_property
    def row_weights(self) -> Floats:
        """The number of the cohort's rows that each analysed row stands for."""
        return self.sample.weights[self.sample.subjects]

    @property
    def nobs(self) -> int:
        """The number of rows analysed."""
        return len(self.sample.rows)

    @property
    def df_model(self) -> int:
        """The number of parameters, less any intercept."""
        return len(self.param_names) - ("Intercept" in self.param_names)

    @property
    def df_resid(self) -> int:
        """The number of rows, less the number of parameters."""
        return self.nobs - len(self.param_names)

    def variance_operator(self, cov_type: str) -> Callable[[Floats], Floats]:
        """Return what gives M u, where u' M u is the variance of influence values u."""
        return self.sample.variance_operator(cov_type)

    def require_formula(self) -> Terms:
        """Return the terms, and refuse a model that was made from arrays."""
        if self.terms is None:
            raise ValueError("This needs a model that was made by from_formula.")
        return self.terms

    def matrices_of(self, data: pd.DataFrame) -> dict[str, Any]:
        """Return, by attribute, the matrices that other values in the same rows would give."""
        return {"exog": self.require_formula().covariates(Rows(data, self.sample.rows)).exog}

    def with_covariates(self, data: pd.DataFrame) -> Self:
        """Return this model on other values of the covariates, in a frame of the same rows."""
        return self._replace(**self.matrices_of(data), frame=snapshot(data))

    def outcome_likelihood(
        self, decoders: Decoders, to_impute: bool = True
    ) -> OutcomeLikelihood[Self]:
        """Return the likelihood of a model of the whole cohort, as a function of some columns.

        ``to_impute`` says that it is to be maximised, which lets it pool small strata and use a
        coarser grid.
        """
        raise NotImplementedError

    def covariates_of(self, rows: Rows, extrapolate: bool) -> Covariates:
        """Build the formula's covariates for complete rows of any frame."""
        return self.require_formula().covariates(rows, extrapolate=extrapolate)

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
    def uses_t(self) -> bool:
        """Whether tests and intervals take their degrees of freedom from the influence values."""
        return self.is_corrected

    @property
    def is_corrected(self) -> bool:
        """Whether this is a weighted fit with the small-sample corrections."""
        return self.estimator == "weighted" and self.design is not None

    def rebuild(self, data: pd.DataFrame | None = None, **changes: Any) -> Self:
        """Return the same model on other data, or with other arguments, such as ``design=``."""
        formula = self.require_formula().formula
        formula.require_same_code()
        options = {"design": self.design} | self.options | changes
        return self.from_formula(formula, self.frame if data is None else data, **options)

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
        start_params: ArrayLike | str | None = None,
        method: str = "newton",
        maxiter: int = MAXITER,
        full_output: bool = True,
        disp: bool = False,
        *,
        cov_type: str | None = None,
        use_t: bool | None = None,
        tol: float | None = None,
        replicates: int | None = None,
        rng: Seed = None,
        n_jobs: int | None = None,
        progress: bool | None = None,
    ) -> ResultsWrapper:
        """Fit the model.

        Parameters
        ----------
        start_params : array_like or str, optional
            Starting values. The name of a ``cov_type`` may stand here, as in ``fit("bootstrap")``.
        method, tol, full_output
            As statsmodels takes them. Every method has the same maximum, and it is always found by
            Newton's with step halving, to within 1e-4 standard errors or better.
        maxiter : int
            The most Newton steps.
        disp : bool
            Print how the search ended.
        cov_type : {"design", "robust", "nonrobust", "bootstrap"}, optional
            ``"design"``, the default for weighted fits, is the variance of both phases.
            ``"robust"`` is the plain sandwich, which takes the weights as known; ``"HC0"`` is too.
            ``"nonrobust"``, the default for true likelihoods, is the inverse information.
            ``"bootstrap"`` resamples the cohort and recomputes the weights.
        use_t : bool, optional
            Whether tests and intervals use Student's t. The default weighted fits do.
        replicates, rng, n_jobs, progress
            For the bootstrap alone: its size (500 by default), its seed, the number of joblib
            workers, and whether to show a bar (by default, once it has run for a second).
        """
        if isinstance(start_params, str):
            if cov_type is not None:
                raise TypeError("Give cov_type once; start_params takes numbers.")
            cov_type, start_params = start_params, None
        self.sample  # noqa: B018 (refuses once the data is removed)
        check_choice("method", str(method).lower(), METHODS)
        cov_type = self._choose_cov_type("robust" if cov_type == "HC0" else cov_type)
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
        solution = self.solve(self._read_start(start_params), check_count("maxiter", maxiter, 0))
        self._report_failures(solution)
        bootstrap = None
        if cov_type == "bootstrap":
            bootstrap = self._bootstrap(solution, count, draw_entropy(rng), n_jobs, progress)
            deviations = bootstrap.params - bootstrap.params.mean(axis=0)
            covariance = deviations.T @ deviations / (len(deviations) - 1)
        else:
            covariance = solution.covariance(cov_type)
        results = self._results_class(self, solution, covariance, cov_type, bootstrap)
        results.report_far_rows()
        if use_t is not None:
            results.use_t = bool(use_t)
        if disp:
            print(results.describe_search())
        return results.wrapped()

    def _fit_again(self, cov_type: str, start: Floats | None = None) -> Fit:
        """Fit as a step in another analysis, which reports far rows itself."""
        solution = self.solve(start, MAXITER)
        self._report_failures(solution)
        return self._results_class(self, solution, solution.covariance(cov_type), cov_type)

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
        kept, notes = run_bootstrap(
            partial(_refit_replicate, self, start, solution.diverging),
            count,
            entropy,
            n_jobs=n_jobs,
            progress=progress,
            needed="a finite estimate",
            advice="Use the default cov_type, or a smaller model.",
        )
        solution.notes += notes
        return Bootstrap(entropy, list(kept), np.array(list(kept.values())) + solution.bias_step)


def _named_columns(value: Any) -> list[Hashable]:
    if isinstance(value, Formula):
        return list(value.columns)
    if isinstance(value, (list, tuple, dict)):
        items = value.values() if isinstance(value, dict) else value
        return [name for item in items for name in _named_columns(item)]
    return [value] if isinstance(value, (str, int)) else []


def _refit_replicate(
    model: Model, start: Floats, infinite: Bools, rng: np.random.Generator
) -> Floats | None:
    params, failed = model.refit(model.sample.replicate(rng), start)
    return None if (failed & ~infinite).any() else params
