"""The statsmodels results that every model returns."""

from __future__ import annotations

import warnings
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd
from scipy import stats
from statsmodels.base.wrapper import populate_wrapper

from twophase._inputs.columns import Groups, check_frame, get_column, has_column
from twophase._inputs.formulas.terms import Covariates
from twophase._inputs.rows import Rows
from twophase._numerics.arrays import Floats, Ints
from twophase._numerics.degrees import Degrees
from twophase._support.messages import check_alpha, counted, some
from twophase._support.report import Contents, FrameReport, Report
from twophase._support.warnings import InfluenceWarning, TwoPhaseWarning
from twophase.designs.base import Design
from twophase.diagnostics.diagnosis import Diagnosis
from twophase.diagnostics.findings import Finding
from twophase.models.base import Bootstrap, Model
from twophase.models.far_rows import check_far_rows
from twophase.models.plots import forest_plot
from twophase.models.profiles import Profiles, array_covariates, as_frame
from twophase.models.risks import MeanRisks
from twophase.models.wrapper import Fit, ResultsWrapper
from twophase.protocols.estimator import Replicate, Solution
from twophase.protocols.risk_model import Hazard, OutcomeKind, Risks, WorkingModel

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_VARIANCES = {
    "design": "design-based, both phases",
    "robust": "robust (sandwich)",
    "nonrobust": "model-based (inverse information)",
}


class NotValidError(ValueError, AttributeError):
    """A statistic that this fit does not have. ``hasattr`` is False for it."""


class Results(Fit, tag="fit"):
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
    mle_retvals : dict
        ``converged``, ``iterations`` and ``fopt``, as statsmodels has them.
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
    model: Model
    scale = 1.0
    has_influence: ClassVar[bool] = True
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
        self.use_t, self.bias_step = model.uses_t, solution.bias_step
        self.nobs, self.df_model, self.df_resid = model.nobs, model.df_model, model.df_resid
        design = model.design
        self.notes = [*(design.notes if design else ()), *model.sample.notes, *solution.notes]
        self.notes += [note for note in model.term_notes if note not in self.notes]
        self._restored()

    def _restored(self) -> None:
        hidden = self.withheld[:, None] | self.withheld
        self.cov_params_default = np.where(hidden, np.nan, self.covariance)
        self.normalized_cov_params = self.cov_params_default / (self.scale or 1.0)

    @property
    def mle_retvals(self) -> dict[str, Any]:
        """How the search ended. ``fopt`` is minus the objective for each row."""
        objective = -self.objective / self.nobs
        return {"converged": self.converged, "iterations": self.iterations, "fopt": objective}

    @property
    def mle_settings(self) -> dict[str, Any]:
        """How the estimates were found."""
        return {"optimizer": "newton", "cov_type": self.cov_type}

    def describe_search(self) -> str:
        """Say how the search for the estimates ended."""
        ending = "Converged" if self.converged else "Did not converge"
        return f"{ending} in {counted(self.iterations, 'iteration')}."

    def fit_options(self, rng: np.random.Generator) -> dict[str, Any]:
        """Return what ``fit`` needs to give estimates like these from other rows."""
        return {}

    def report_far_rows(self) -> None:
        """Warn of a few rows that can decide the fit."""
        self.notes += self._far_rows().report(InfluenceWarning)

    def _far_rows(self) -> Finding:
        is_ratio = ~self.withheld & (self.ratio_name is not None)
        return check_far_rows(self.model, np.where(is_ratio, self.params, 0.0))

    def diagnose(self) -> Diagnosis:
        """Check the fit's assumptions, and its design's, on the columns that it uses.

        Returns
        -------
        Diagnosis
            Convergence, separation and far rows; the model's own checks, such as proportional
            hazards; and those of ``design.diagnose``.

        Examples
        --------
        >>> fit = tp.CoxPH.from_formula("Surv(time, event) ~ age", tp.datasets.wilms()).fit()
        >>> list(fit.diagnose().to_frame().index)
        ['convergence', 'separation', 'far rows', 'proportional hazards']
        """
        model, design = self.model, self.model.design
        infinite = [model.param_names[i] for i in np.flatnonzero(self.withheld)]
        finite = (
            f"No finite estimate: {some(infinite)}." if infinite else "All estimates are finite."
        )
        findings = [
            Finding("convergence", self.describe_search(), not self.converged),
            Finding("separation", finite, bool(infinite)),
            self._far_rows(),
        ]
        with warnings.catch_warnings(action="ignore", category=TwoPhaseWarning):
            own, tables = self._own_checks()
        findings += own
        if design is not None and model.frame is not None:
            names = [name for name in model.column_formula.columns if has_column(model.frame, name)]
            findings += design.check_columns(model.frame, [*names])
        return Diagnosis(f"Checks of the fit: {model.title}", findings, tables, list(self.notes))

    def _own_checks(self) -> tuple[list[Finding], list[pd.DataFrame]]:
        """Return this model's own findings, and any tables behind them."""
        return [], []

    @cached_property
    def solution(self) -> Solution:
        """The model at the estimates."""
        self.model.sample  # noqa: B018 (refuses once the data is removed)
        solution = self.model.solution_at(self.params - self.bias_step)
        solution.diverging = self.withheld
        if self.model.is_corrected:
            solution.correct(self.bias_step)
        return solution

    @cached_property
    def degrees(self) -> Degrees | None:
        """What gives contrasts their degrees of freedom; None where intervals are normal."""
        if not (self.use_t and self.model.uses_t):
            return None
        return Degrees.of(self.solution.influence, self.model.sample.weights)

    @cached_property
    def df_resid_inference(self) -> Floats | int:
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
            return np.sqrt(variance), np.full(len(x), self.df_resid if self.use_t else np.inf)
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

    def compare_lr_test(self, restricted: Results) -> tuple[float, float, int]:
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
        if terms is not None:
            terms.formula.require_same_code()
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
            return sample.like_data(self.linear_predictor(self.model.covariates))
        profiles = self.profiles(exog)
        eta = profiles.for_every_row(self.linear_predictor(profiles.covariates))
        return pd.Series(eta, profiles.frame.index)

    @property
    def outcome_kind(self) -> OutcomeKind | None:
        """What the fit gives a subject's risk of; None if it gives none."""
        kind = self.model.kind
        return "binary" if kind is not None and kind.name == "Binomial" else None

    def risks_of(self, covariates: Covariates, origin: float | None) -> Risks:
        """Return the predictions for some rows, with risks that run from ``origin``."""
        return self._risks(covariates, origin, self.params, None)

    def resampled_risks(
        self, covariates: Covariates, origin: float | None, replicate: Replicate
    ) -> Risks | None:
        """Return the same from a fit to a bootstrap replicate; None if it has no finite estimate."""
        params, failed = self.model.refit(replicate, np.where(self.withheld, 0, self.params))
        if (failed & ~self.withheld).any():
            return None
        return self._risks(covariates, origin, params, replicate)

    def _risks(
        self,
        covariates: Covariates,
        origin: float | None,
        params: Floats,
        replicate: Replicate | None,
    ) -> Risks:
        assert self.model.kind is not None
        return MeanRisks(covariates, params, self.model.kind.family)

    def risks_in(self, data: pd.DataFrame) -> Floats | pd.Series | Hazard:
        """Return each row's predicted risk."""
        return self.predict(data)

    def working_model(self) -> WorkingModel:
        """Return the fit's residuals, with what shows whose they are."""
        model, sample, residuals = self.model, self.model.sample, self._residuals()
        names = [] if model.frame is None else model.column_formula.required()
        is_binary = set(np.unique(model.endog)) <= {0, 1}
        return WorkingModel(
            residuals,
            None if residuals is None else self.predict(),
            self.outcome_kind or ("binary" if is_binary else None),
            self.nobs,
            not sample.one_row_each,
            {name: get_column(model.frame, name, "residual") for name in names},
        )

    def _residuals(self) -> pd.Series | None:
        """Return each row's outcome less its expectation, if the model has that."""
        return None

    @cached_property
    def facts(self) -> dict[str, Any]:
        """What the summary says of the data and the method."""
        model = self.model
        sample, design = model.sample, model.design
        facts: dict[str, Any] = {"Outcome": model.outcome} if model.outcome else {}
        facts["Design"] = "none (full cohort)"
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
            self.model = self.model.without_data()
            kept = self._state()
            self.__dict__.clear()
            self.__dict__.update(kept)
            self._restored()

    def _drop_subjects(self) -> None:
        """Drop what the results themselves hold of single subjects."""
        if isinstance(self.degrees, Degrees):
            self.degrees = self.degrees.without_subjects(self.term_positions.values())


populate_wrapper(ResultsWrapper, Results)
