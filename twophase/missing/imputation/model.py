"""Multiple imputation that is compatible with the analysis model."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self, cast

import numpy as np
import pandas as pd

from twophase._inputs.columns import as_list
from twophase._inputs.formulas.formula import Formula
from twophase._numerics.arrays import Floats
from twophase._support.messages import check_choice, some
from twophase._support.parallel import Seed, check_replicates, draw_entropy, run_replicates
from twophase._support.warnings import ImputationWarning
from twophase.designs.base import Design
from twophase.missing.imputation.checks import (
    check_errors,
    given_outcome,
    with_curves,
)
from twophase.missing.imputation.data import ImputationData
from twophase.missing.imputation.distribution import fitted_distribution
from twophase.missing.imputation.joint import Joint
from twophase.missing.imputation.markers import choose_scale
from twophase.missing.imputation.predictors import choose_predictors
from twophase.missing.imputation.results import PooledCoxPHResults, PooledResults
from twophase.missing.imputation.template import read_cohort
from twophase.missing.imputation.variables import ImputedVariable
from twophase.missing.pooling import Pooled
from twophase.models.base import METHODS, Model
from twophase.models.outcome_likelihood import columns_without
from twophase.models.results import Results
from twophase.models.wrapper import ResultsWrapper
from twophase.protocols.estimator import Solution
from twophase.protocols.outcome_likelihood import Refit

MAX_IMPUTED_VALUES = 200_000_000
_FEWEST_BY_DEFAULT = 20


class MultipleImputation(ImputationData, tag="imputation model"):
    """Fit a model to the whole cohort, with the expensive variables imputed.

    Values are drawn from their distribution given the cheap variables, times the analysis model's
    own likelihood, so that imputations agree with its interactions, transforms and outcome. The
    estimates are pooled by Rubin's rules. No weights are used, so every design is valid.

    Parameters
    ----------
    formula : str
        The analysis model.
    data : DataFrame
        The whole cohort. A sampled subject with no value, as after a failed assay, is unmeasured.
    design : design, optional
        How the measured subjects were chosen. Values outside its sample are ignored. With no
        design, whatever is empty is imputed, and is taken as missing at random.
    model : {CoxPH, GLM, MarginalizedTransition}
        The class of the analysis model.
    impute : str or list of str
        ``"x ~ z + w"`` for each variable. Name surrogates and other auxiliaries on the right, and
        never the outcome. The model's cheap covariates, the entry time, early censoring, what
        selection depended on and the other imputed variables are added. Text, flags and numbers
        with up to five values are categories. Other numbers are normal: as they are, or in their
        log or cube root if that fits clearly better. ``C(x)``, ``I(x)`` or ``log(x)`` on the left
        makes that choice. A subject has one value.
    detection_limit : float, str or mapping, optional
        The limit, or its column, by variable. Values at or below it, and text such as ``"<0.5"``,
        are imputed as lying somewhere below it.
    below_limit : str or mapping, optional
        The column that flags the values below the limit, for data that leaves them empty.
    cheap : str or list of str, optional
        Imputed variables that were recorded outside the sample too, and keep those values.
    independent : str or list of str, optional
        Covariates, design variables or ``"censoring"``, where known to be unrelated to the imputed
        variables. They are left out of their model.
    check_selection : bool
        Where selection used something that involves the outcome, such as a probability or a
        residual, test whether it also used a variable that the imputation model lacks. False says
        that ``impute`` has them all.
    **options
        The analysis model's own, such as ``family``, ``ties``, ``id``, ``visit`` and ``subset``.

    Examples
    --------
    >>> fit = MultipleImputation.from_formula(
    ...     "Surv(time, event) ~ unfavorable * advanced + age",
    ...     cohort,
    ...     design,
    ...     model=CoxPH,
    ...     impute="unfavorable ~ local_unfavorable",
    ... ).fit(rng=1)  # doctest: +SKIP
    """

    _renamed: ClassVar[dict[str, str]] = {"design": "given_design"}

    _data_names = ("cohort", "predictors", "given_design")

    def __init__(
        self,
        formula: str | Formula,
        data: pd.DataFrame,
        design: Design | None = None,
        *,
        model: type[Model],
        impute: str | Formula | Sequence[str | Formula],
        detection_limit: Any = None,
        below_limit: Any = None,
        cheap: str | Sequence[str] | None = None,
        independent: str | Sequence[str] | None = None,
        check_selection: bool = True,
        **options: Any,
    ) -> None:
        _check_model(model, options)
        formulas = [Formula.read(text, data) for text in as_list(impute)]  # type: ignore[arg-type]
        if not formulas:
            raise ValueError("impute must give a formula, such as 'x ~ z', for each variable.")
        settings: dict[str, Any] = {"detection_limit": detection_limit, "below_limit": below_limit}
        settings |= {"cheap": as_list(cheap), "independent": as_list(independent)}
        given = {"data": data, "design": design, "model": model, "impute": formulas}
        build = partial(MultipleImputation, **given, **settings, **options)
        fitted = partial(fitted_distribution, build, data)
        self.cohort = cohort = read_cohort(
            model, formula, data, design, formulas, settings, options, fitted
        )
        self.given_design, template = design, cohort.template
        straight = choose_predictors(
            cohort, self.likelihood, design, formulas, settings["independent"], not check_selection
        )
        linear = given_outcome(straight, self.likelihood.response)
        variables = [choose_scale(v, linear) if v.scale == "auto" else v for v in cohort.variables]
        self.cohort = replace(cohort, variables=variables)
        self.predictors = with_curves(straight, self.likelihood.response, variables)
        self.kind = template.kind
        self.analysis_title, self.check_selection = template.title, bool(check_selection)
        own = {name: template.options[name] for name in options if name != "subset"}
        own |= {"impute": formulas, "check_selection": check_selection}
        self._attach(
            template.endog,
            self._known_exog(),
            template.sample,
            outcome=template.outcome,
            names=template.param_names,
            terms=template.terms,
            frame=data,
            options=own | settings | {"subset": options.get("subset")},
        )

    @classmethod
    def from_formula(
        cls,
        formula: str | Formula,
        data: pd.DataFrame,
        design: Design | None = None,
        **options: Any,
    ) -> Self:
        """Make the model. The arguments are those of the class."""
        return cls(formula, data, design, **options)

    def _known_exog(self) -> Floats:
        """Return the covariates, with no stand-in values among them."""
        template, names = self.cohort.template, [v.name for v in self.cohort.variables]
        known = np.logical_and.reduce([variable.known for variable in self.cohort.variables])
        exog = template.exog * np.where(known, 1.0, np.nan)[template.sample.subjects, None]
        cheap = columns_without(template.require_formula(), names)
        exog[:, cheap] = template.exog[:, cheap]
        return np.asarray(exog)

    def rebuild(self, data: pd.DataFrame | None = None, **changes: Any) -> Self:
        """Return the same model on other data, or with other arguments, such as ``design=``."""
        self.sample  # noqa: B018 (refuses once the data is removed)
        return super().rebuild(data, **{"model": type(self.cohort.template)} | changes)

    def fit(  # type: ignore[override]
        self,
        imputations: int | None = None,
        *,
        rng: Seed = None,
        cov_type: str = "nonrobust",
        n_jobs: int | None = None,
        progress: bool | None = None,
        method: str = "newton",
        disp: bool = False,
        use_t: bool = True,
    ) -> ResultsWrapper:
        """Impute, fit each completed data set, and pool.

        Parameters
        ----------
        imputations : int, optional
            By default 100 times the largest fraction of missing information, and at least 20. That
            keeps each Monte Carlo error near a tenth of the standard error, or below.
        rng : int or Generator, optional
            The same seed gives the same result, for any ``n_jobs`` and any order of the rows.
        cov_type : {"nonrobust", "robust"}
            The variance within each completed data set.
        n_jobs, progress
            The number of joblib workers, and whether to show a bar (by default, after a second).
        method, disp, use_t
            As in the other models' ``fit``.
        """
        check_choice("method", str(method).lower(), METHODS)
        cov_type = "robust" if cov_type == "HC0" else cov_type
        check_choice("cov_type", cov_type, ("nonrobust", "robust"))
        self.sample  # noqa: B018 (refuses once the data is removed)
        if imputations is not None:
            self._check_size(check_replicates("imputations", imputations))
        joint, variables = self.joint, self.cohort.variables
        doubts = [note for own in self.findings() for note in own.report(ImputationWarning)]
        if imputations is None:
            by_information = 5 * math.ceil(20 * min(joint.missing_fraction.max(), 1.0))
            imputations = self._check_size(max(by_information, _FEWEST_BY_DEFAULT))
        task = partial(_impute_and_fit, joint, variables, cov_type)
        numbers, entropy = range(int(imputations)), draw_entropy(rng)
        runs = run_replicates(
            task, numbers, entropy, n_jobs=n_jobs, progress=progress, label="imputations"
        )
        imputed = {v.name: np.empty((len(numbers), (~v.known).sum())) for v in variables}
        fits = []
        for number, (values, fit) in enumerate(runs):
            fits.append(fit)
            for every, own in zip(imputed.values(), values, strict=True):
                every[number] = own
        results = self._pool(fits, imputed, cov_type, doubts)
        results.report_far_rows()
        results.use_t = bool(use_t)
        if disp:
            print(results.describe_search())
        return results.wrapped()

    def _check_size(self, imputations: int) -> int:
        unknown = sum(int((~own.known).sum()) for own in self.cohort.variables)
        count = imputations * (unknown + len(self.param_names) ** 2)  # each has a covariance too
        if count > MAX_IMPUTED_VALUES:
            raise ValueError(
                f"{imputations:,} imputations have {count:,} values; the limit is "
                f"{MAX_IMPUTED_VALUES:,}. Give fewer imputations=."
            )
        return imputations

    def _pool(
        self, fits: list[Refit], imputed: dict[str, Floats], cov_type: str, doubts: list[str]
    ) -> PooledResults:
        joint = self.joint
        estimates = np.array([fit.params for fit in fits])
        degrees = max(self.likelihood.degrees - estimates.shape[1], 1)
        pooled = Pooled(estimates, np.mean([fit.covariance for fit in fits], axis=0), degrees)
        # The worst completed data set is fitted again, for its model to say what is wrong with it.
        worst = max(range(len(fits)), key=lambda n: (fits[n].withheld.sum(), not fits[n].converged))
        model = self.likelihood.completed(self.cohort.completed_values(imputed, worst))
        example = cast(Results, model._fit_again(cov_type, estimates[worst]))

        if self.kind is not None and self.kind.name == "Gaussian":
            measured = np.logical_and.reduce([own.measured for own in self.cohort.variables])
            errors = model.endog - model.predict(example.params)
            doubts = doubts + check_errors(errors, measured).report(ImputationWarning)

        solution = Solution(self, estimates.mean(axis=0), np.nan)
        solution.converged, solution.iterations = joint.converged, joint.iterations
        withheld = np.logical_or.reduce([joint.diverging, *(fit.withheld for fit in fits)])
        solution.diverging = withheld & ~example.withheld
        self._report_failures(solution)
        solution.diverging = withheld | example.withheld
        solution.converged &= all(fit.converged for fit in fits)
        own = example.notes[len(self.sample.notes) :]
        solution.notes += [*own, *doubts, *self.predictors.notes]
        kind = PooledCoxPHResults if model.has_baseline else PooledResults
        example.remove_data()
        analysis = example._replace(
            params=solution.params, covariance=pooled.total, withheld=solution.diverging
        )
        return kind(self, solution, pooled, analysis, imputed)

    def solution_at(self, params: Floats) -> Solution:
        """Describe the model at known estimates."""
        return Solution(self, params, np.nan)

    def _facts(self) -> dict[str, Any]:
        facts = self.cohort.template._facts()
        facts.pop("Estimator", None)
        facts |= {f"Imputed, {own.name}": self._describe(own) for own in self.cohort.variables}
        return facts | {"Imputed from": ", ".join(["the outcome", *self.predictors.names])}

    def _describe(self, variable: ImputedVariable) -> str:
        unmeasured = ~variable.measured
        text = f"{variable.shape}; {unmeasured.sum():,} unmeasured ({unmeasured.mean():.1%})"
        if self.design is not None:
            failed = np.count_nonzero(
                unmeasured & self.design.unadjusted.is_sampled[self.cohort.numbers]
            )
            text += f", {failed:,} of them sampled" * bool(failed)
        return text + f"; {variable.below.sum():,} below the limit" * bool(variable.below.any())


def _impute_and_fit(
    joint: Joint, variables: list[ImputedVariable], cov_type: str, rng: np.random.Generator
) -> tuple[list[Floats], Refit]:
    draw = joint.draw(rng)
    imputed = [draw.values[variable.name][0, ~variable.known] for variable in variables]
    return imputed, joint.outcome.refit(draw, cov_type)


def _check_model(model: object, options: dict[str, Any]) -> None:
    is_model = isinstance(model, type) and issubclass(model, Model)
    if not is_model or cast(type[Model], model).outcome_likelihood is Model.outcome_likelihood:
        raise TypeError(
            f"model must be the class CoxPH, GLM or MarginalizedTransition; got {some([model])}."
        )
    if "estimator" in options:
        raise TypeError(
            "Imputation fits the whole cohort with no weights, so it takes no estimator=."
        )
