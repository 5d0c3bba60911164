"""The statsmodels results that every model returns."""

from __future__ import annotations

import io
import os
import pickle
from functools import cached_property
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd
from scipy import stats
from statsmodels.base.model import LikelihoodResultsWrapper
from statsmodels.base.wrapper import populate_wrapper

from twophase._inputs.columns import Groups, check_frame
from twophase._inputs.formulas.terms import Covariates
from twophase._inputs.own_code import OwnCode
from twophase._inputs.rows import Rows
from twophase._numerics.arrays import Floats, Ints
from twophase._numerics.degrees import Degrees
from twophase._storage.files import write_atomically
from twophase._storage.stored import Stored
from twophase._support.messages import check_alpha, some
from twophase._support.report import Contents, FrameReport, Report
from twophase.designs.base import Design
from twophase.models.base import Bootstrap, Model, Solution
from twophase.models.hypotheses import WaldTests
from twophase.models.plots import forest_plot
from twophase.models.profiles import Profiles, array_covariates, as_frame

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_VARIANCES = {
    "design": "design-based, both phases",
    "robust": "robust (sandwich)",
    "nonrobust": "model-based (inverse information)",
}


class NotValidError(ValueError, AttributeError):
    """A statistic that this fit does not have. ``hasattr`` is False for it."""


class Results(Stored, WaldTests, tag="fit"):
    """Estimates, their covariance, tests and summaries.

    Attributes
    ----------
    params, bse, tvalues, pvalues
        The estimates, their standard errors, and the Wald tests of each.
    df : Series
        Each parameter's degrees of freedom.
    cov_type : str
        The kind of variance.
    nobs : int
        The number of rows analysed.
    converged : bool
    notes : list of str
        The warnings and assumptions that the summary ends with.
    """

    _renamed: ClassVar[dict[str, str]] = {"use_t": "_use_t"}

    _transient = (
        "_cache",
        "_data_attr",
        "_data_in_cache",
        "k_constant",
        "cov_params_default",
        "normalized_cov_params",
        "scale",
    )
    model: Any
    normalized_cov_params, scale = None, 1.0
    ratio_name: ClassVar[str | None] = None  # what exp(coefficient) is, if it is anything

    def __init__(
        self,
        model: Model,
        solution: Solution,
        covariance: Floats,
        cov_type: str,
        bootstrap: Bootstrap | None = None,
    ) -> None:
        super().__init__(model, solution.params)
        self.solution = solution
        self.covariance = (covariance + covariance.T) / 2
        self.cov_type, self.bootstrap = cov_type, bootstrap
        self.objective, self.is_likelihood = solution.llf, model.is_likelihood
        self.converged, self.iterations = solution.converged, solution.iterations
        self.withheld = solution.diverging
        self.use_t, self.bias_step = model.is_corrected, solution.bias_step
        self.nobs = len(model.sample.rows)
        self.df_model = len(self.params) - ("Intercept" in model.param_names)
        self.df_resid = self.nobs - len(self.params)
        design = model.design
        self.notes = [*(design.notes if design else ()), *model.sample.notes, *solution.notes]
        self.notes += [note for note in model.term_notes if note not in self.notes]
        self._restored()

    def _restored(self) -> None:
        hidden = self.withheld[:, None] | self.withheld
        self.cov_params_default = np.where(hidden, np.nan, self.covariance)

    def wrapped(self) -> ResultsWrapper:
        """Return the results as users get them, with labels on the estimates."""
        return ResultsWrapper(self)

    @cached_property
    def solution(self) -> Any:
        """The model at the estimates."""
        self.model.sample  # noqa: B018 (refuses once the data is removed)
        solution = self.model._solution_at(self.params - self.bias_step)
        solution.diverging = self.withheld
        if self.model.is_corrected:
            solution.correct(self.bias_step)
        return solution

    @cached_property
    def degrees(self) -> Any:
        """What gives contrasts their degrees of freedom; None where intervals are normal."""
        if not self.use_t:
            return None
        return Degrees.of(self.solution.influence, self.model.sample.weights)

    @cached_property
    def df_resid_inference(self) -> Any:
        """The degrees of freedom of each parameter's t test, under statsmodels' name."""
        return self.df_resid if self.degrees is None else self.degrees.by_parameter

    @property
    def df(self) -> pd.Series:
        """Each parameter's degrees of freedom, which are infinite for a normal interval.

        Examples
        --------
        >>> fit.df["marker"]  # doctest: +SKIP
        """
        return self._by_term(self.df_resid_inference if self.use_t else np.inf, "df")

    def _by_term(self, values: Floats | float, name: str) -> pd.Series:
        return pd.Series(np.where(self.withheld, np.nan, values), self.model.param_names, name=name)

    def combination_errors(self, x: Floats) -> tuple[Floats, Floats]:
        """Return the standard error and degrees of freedom of rows ``x`` times the first parameters."""
        own = slice(x.shape[1])
        variance = np.maximum(np.einsum("ij,ij->i", x @ self.covariance[own, own], x), 0.0)
        variance[x[:, self.withheld[own]].any(axis=1)] = np.nan
        if self.degrees is None:
            return np.sqrt(variance), np.full(len(x), np.inf)
        contrasts = np.pad(x, [(0, 0), (0, len(self.params) - x.shape[1])])
        return np.sqrt(variance), self.degrees.degrees_of(contrasts)

    @property
    def design(self) -> Design | None:
        """The design, or None if everyone was measured."""
        return self.model.design

    @property
    def influence(self) -> pd.DataFrame:
        """Each analysed subject's unweighted influence on the estimates, indexed by id."""
        values, model = self.solution.influence, self.model
        return pd.DataFrame(values, model.sample.ids, model.param_names, copy=True)

    def conf_int(self, alpha: float = 0.05) -> Floats:
        """Return the Wald confidence interval of each parameter."""
        return super().conf_int(check_alpha(alpha)).reshape(-1, 2)

    def _require_likelihood(self, what: str) -> None:
        if not self.is_likelihood:
            raise NotValidError(
                f"{what} is not valid for a weighted fit, whose objective is not a likelihood. "
                "Compare models with wald_test or wald_test_terms, which follow the design."
            )

    def _require_independent_rows(self) -> None:
        if self.model._default_cov_type() != "nonrobust":
            raise NotValidError("The rows are not independent, so use wald_test_terms instead.")

    @property
    def llf(self) -> float:
        """The log-likelihood. A weighted fit has none; what it maximised is ``objective``."""
        self._require_likelihood("The log-likelihood (llf), or a likelihood-ratio test,")
        return self.objective

    @property
    def aic(self) -> float:
        """Akaike's information criterion, for a true likelihood."""
        self._require_likelihood("AIC")
        return 2 * len(self.params) - 2 * self.llf

    @property
    def bic(self) -> float:
        """The Bayesian information criterion, for a true likelihood."""
        self._require_likelihood("BIC")
        return float(np.log(self._bic_size()) * len(self.params) - 2 * self.llf)

    def _bic_size(self) -> int:
        return self.facts["Subjects analysed"]

    def compare_lr_test(self, restricted: Any) -> tuple[float, float, int]:
        """Return the likelihood-ratio statistic, p-value and degrees of freedom.

        ``restricted`` is the fit of a model nested in this one, on the same rows.
        """
        self.llf, restricted.llf  # noqa: B018 (refuses a fit that has no likelihood)
        degrees = len(self.params) - len(restricted.params)
        self._require_independent_rows()
        same = type(self.model) is type(restricted.model) and self.facts == restricted.facts
        if not same or degrees < 1 or (statistic := self._lr_statistic(restricted)) < -1e-6:
            raise ValueError(
                "A likelihood-ratio test needs a smaller model that is nested in this one, and "
                "fitted in the same way to the same rows."
            )
        return max(statistic, 0.0), float(stats.chi2.sf(statistic, degrees)), degrees

    def _lr_statistic(self, restricted: Results) -> float:
        return 2 * (self.llf - restricted.llf)

    def profiles(
        self, newdata: Any, *, extrapolate: bool = False, among: Ints | None = None
    ) -> Profiles:
        """Read rows to predict for: a frame, a mapping, one row as a Series, or an array.

        ``among`` gives the positions of the rows to read, if not all.
        """
        terms = self.model.terms
        frame = self._as_frame(newdata)
        check_frame(frame, "newdata")
        known = self._strata()
        effects = self.model._effect_names
        extras = ["strata"] * (known is not None) + ["offset"] * self.model.has_offset
        rows = Rows(frame, among)
        lacking = (
            rows.missing([*effects, *extras])
            if terms is None
            else terms.formula.missing(rows, response=False)
        )
        if lacking:
            rows = rows.keep(~np.logical_or.reduce(list(lacking.values())))
        if terms is not None:
            return Profiles(frame, rows.positions, self._new_covariates(rows, extrapolate))
        covariates = array_covariates(rows, effects, self.model.has_offset, known)
        return Profiles(frame, rows.positions, covariates)

    def _new_covariates(self, rows: Rows, extrapolate: bool) -> Covariates:
        return self.model.covariates_of(rows, extrapolate)

    def _strata(self) -> Groups | None:
        """Return the labels of the baseline's strata."""
        return None

    def _as_frame(self, newdata: Any) -> pd.DataFrame:
        return as_frame(newdata, self.model.terms, self.model._effect_names)

    def linear_predictor(self, covariates: Covariates) -> Floats:
        """Return the linear predictor of some covariates, with their offset."""
        eta = self.model.predict(self.params, covariates.exog)
        return eta if covariates.offset is None else eta + covariates.offset

    def predict(self, exog: Any = None) -> pd.Series:
        """Return the linear predictor, offset included, for new data or the fitted rows.

        A row that lacks a covariate gives NaN.
        """
        if exog is None:
            sample = self.model.sample
            own = Covariates(self.model.exog, self.model.offset)
            return sample.like_data(self.linear_predictor(own))
        profiles = self.profiles(exog)
        eta = profiles.for_every_row(self.linear_predictor(profiles.covariates))
        return pd.Series(eta, profiles.frame.index)

    @cached_property
    def facts(self) -> dict[str, Any]:
        """What the summary says of the data and the method."""
        model = self.model
        sample, design = model.sample, model.design
        facts: dict[str, Any] = {"Outcome": model.outcome, "Design": "none (full cohort)"}
        if design is not None:
            facts |= {"Design": design.description, "Cohort": design.cohort_size}
        facts["Subjects analysed"] = len(sample.present)
        if not sample.one_row_each:
            facts["Rows"] = self.nobs
        return facts | model._facts()

    def _variance_name(self) -> str:
        if self.bootstrap is not None:
            return f"bootstrap, {len(self.bootstrap.numbers):,} replicates"
        return _VARIANCES[self.cov_type]

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return the table of coefficients.

        Where the model has a ratio, such as the hazard ratio, the limits are the ratio's and are
        labelled ``ratio [0.025`` and ``ratio 0.975]``. ``conf_int`` gives the coefficient's.
        """
        letter = "t" if self.use_t else "z"
        table = {"coef": self.params, "std err": self.bse, letter: self.tvalues}
        table[f"P>|{letter}|"] = self.pvalues
        limits, scale = self.conf_int(alpha), "ratio " if self.ratio_name else ""
        if self.ratio_name:
            with np.errstate(over="ignore"):
                table[self.ratio_name], limits = np.exp(self.params), np.exp(limits)
        table[f"{scale}[{alpha / 2:g}"], table[f"{scale}{1 - alpha / 2:g}]"] = limits.T
        return pd.DataFrame(table, self.model.param_names)

    def _summary_tables(self, alpha: float) -> list[pd.DataFrame]:
        return [self.summary_frame(alpha)]

    def _contents(self, title: str | None, alpha: float, xname: list[str] | None) -> Contents:
        facts = self.facts | {"Variance": self._variance_name()}
        if self.is_likelihood:
            facts["Log-likelihood"] = self.objective
        tables = self._summary_tables(alpha)
        tables = tables if xname is None else [table.set_axis(xname) for table in tables]
        notes = list(self.notes)
        if isinstance(self.degrees, Degrees) and not self.withheld.all():
            fewest, most = (f"{each:,.0f}" for each in (self.df.min(), self.df.max()))
            span = fewest if fewest == most else f"{fewest} to {most}"
            notes.insert(0, f"Tests and intervals use Student's t, on {span} degrees of freedom.")
        return Contents(title or self.model.title, facts, tables, notes)

    def summary(
        self, *, title: str | None = None, alpha: float = 0.05, xname: list[str] | None = None
    ) -> Report:
        """Return the summary, which prints as text and has ``as_html``, ``as_latex`` and ``as_csv``."""
        return Report(self._contents(title, alpha, xname))

    def summary2(
        self, *, title: str | None = None, alpha: float = 0.05, xname: list[str] | None = None
    ) -> FrameReport:
        """Return the same summary, with data frames in its ``tables``."""
        return FrameReport(self._contents(title, alpha, xname))

    def plot(self, ax: Axes | None = None, *, alpha: float = 0.05) -> Axes:
        """Draw a forest plot of the effects, with their confidence intervals."""
        table = pd.DataFrame(self.conf_int(alpha), self.model.param_names, ["lower", "upper"])
        table = table.assign(estimate=self.params).iloc[: len(self.model._effect_names)]
        return forest_plot(table.drop("Intercept", errors="ignore"), self.ratio_name, alpha, ax)

    def remove_data(self) -> None:
        """Drop everything that is about single subjects. Tests, summaries and predictions remain."""
        if self.model._sample is not None:
            self._fields()  # computes what must outlive the data
            self._drop_subjects()
            # A copy, since other fits may share the model.
            self.model = self.model._replace(**dict.fromkeys(self.model._data_attr))
            kept = self._state()
            self.__dict__.clear()
            self.__dict__.update(kept)
            self._restored()

    def _drop_subjects(self) -> None:
        """Drop what the results themselves hold of single subjects."""
        if isinstance(self.degrees, Degrees):
            self.degrees = self.degrees.without_subjects(self.term_positions.values())


class ResultsWrapper(Stored, LikelihoodResultsWrapper, tag="labelled fit"):
    """Results with labels on the estimates. Every attribute of the results is reached through it."""

    _renamed: ClassVar[dict[str, str]] = {"fit": "_results"}

    _transient = ("__doc__",)
    # Values by row are labelled already, like the user's frame.
    _wrap_attrs: ClassVar[dict[str, str]] = {
        name: how for name, how in LikelihoodResultsWrapper._wrap_attrs.items() if how != "rows"
    }
    _wrap_methods: ClassVar[dict[str, str]] = {"conf_int": "columns"}

    def cov_params(self, r_matrix: Any = None, column: Any = None, *more: Any, **named: Any) -> Any:
        """Return the labelled covariance of the estimates, or an array for some of them."""
        covariance = self._results.cov_params(r_matrix, column, *more, **named)
        whole = r_matrix is None and column is None
        return self.model.data.wrap_output(covariance, "cov") if whole else covariance

    def _restored(self) -> None:
        self.__doc__ = self._results.__doc__

    def __repr__(self) -> str:
        return f"<{type(self._results).__name__}: {self._results.model.formula or 'from arrays'}>"

    @classmethod
    def load(cls, fname: str | os.PathLike[str] | IO[bytes]) -> ResultsWrapper:
        """Reopen results, as ``load_results`` does."""
        return load_results(fname)

    def save(self, fname: str | os.PathLike[str] | IO[bytes], remove_data: bool = False) -> None:
        """Pickle the results, for ``load``. ``remove_data`` applies to the file alone."""
        results = self._results
        if remove_data:
            results._fields()  # so that the copy does not have to fit again
            results = results._replace()
            results.remove_data()
        try:
            content = pickle.dumps(results.wrapped(), protocol=4)
        except (AttributeError, pickle.PicklingError) as error:
            raise TypeError(
                f"The fit cannot be saved: {error}. Define your own class at the top of a module."
            ) from error
        if isinstance(fname, (str, os.PathLike)):
            write_atomically(fname, content)
        else:
            fname.write(content)


populate_wrapper(ResultsWrapper, Results)


def load_results(path: str | os.PathLike[str] | IO[bytes]) -> ResultsWrapper:
    """Reopen results that were written by ``fit.save(path)``.

    The file is a pickle, as in statsmodels, so open only files that you trust.
    """
    is_path = isinstance(path, (str, os.PathLike))
    stream = io.BytesIO(Path(path).expanduser().read_bytes()) if is_path else path  # type: ignore[arg-type]
    name = path if is_path else "The file"
    unpickler = _Unpickler(stream)  # type: ignore[arg-type]
    try:
        fit = unpickler.load()
    except Exception as error:  # pickle's documentation allows any
        if unpickler.missing:
            raise ValueError(
                f"{name} needs {some(unpickler.missing)}. Define or import that, and open it again."
            ) from error
        if isinstance(error, ValueError) and not isinstance(error, UnicodeError):
            raise
        raise ValueError(f"{name} is not a saved fit, or is damaged ({error!r}).") from error
    if not isinstance(fit, ResultsWrapper):
        raise ValueError(f"{name} does not hold a fit.")
    return fit


class _Unpickler(pickle.Unpickler):
    """Opens a file that names a function which is not defined here, as format 1 may."""

    def __init__(self, stream: IO[bytes]) -> None:
        super().__init__(stream)
        self.missing: list[str] = []

    def find_class(self, module: str, name: str) -> Any:
        try:
            return super().find_class(module, name)
        except (AttributeError, ImportError):
            self.missing.append(f"{module}.{name}")
            return OwnCode(name, f"{module}.{name}")
