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
from twophase._numerics.degrees import column_degrees
from twophase._numerics.tilt.terms import standardise
from twophase._support.messages import check_choice, check_count, some
from twophase._support.parallel import Seed, check_replicates, draw_entropy, run_replicates
from twophase._support.warnings import ConvergenceWarning, ImputationWarning
from twophase.designs.base import Design
from twophase.missing.imputation.chain import MAX_CYCLES, Chain
from twophase.missing.imputation.convergence import Convergence
from twophase.missing.imputation.data import ImputationData
from twophase.missing.imputation.distribution import fitted_distribution
from twophase.missing.imputation.predictors import choose_predictors
from twophase.missing.imputation.results import PooledCoxPHResults, PooledResults
from twophase.missing.imputation.tail import choose_scale
from twophase.missing.imputation.template import ImputedCohort, read_cohort, read_impute
from twophase.missing.imputation.variables import SHAPES, ImputedVariable
from twophase.missing.imputation.within_sample import matched_sets, subject_codes
from twophase.missing.pooling.results import at_pooled
from twophase.missing.pooling.rubin import Pooled
from twophase.models.base import METHODS, Model
from twophase.models.conditional_logit.model import ConditionalLogit
from twophase.models.outcome_likelihood import columns_without
from twophase.models.results import Results
from twophase.models.wrapper import ResultsWrapper
from twophase.protocols.estimator import Solution
from twophase.protocols.outcome_likelihood import Refit

MAX_IMPUTED_VALUES = 200_000_000
_FEWEST_BY_DEFAULT = 20


class MultipleImputation(ImputationData, tag="imputation model"):
    """Fit a model with the expensive variables, and any gaps in the cheap ones, imputed.

    Values are drawn from their distribution given the other variables, times the analysis model's
    own likelihood, so that imputations agree with its interactions, transforms and outcome. That
    distribution is the sieve's, and has no assumed shape. The estimates are pooled by Rubin's rules.

    Parameters
    ----------
    formula : str
        The analysis model.
    data : DataFrame
        The whole cohort or, ``within_sample``, at least its sampled rows. A sampled subject with no
        value, as after a failed assay, is unmeasured.
    design : design, optional
        How the measured subjects were chosen. With no design, whatever is empty is imputed, and is
        taken as missing at random.
    model : {CoxPH, GLM, MarginalizedTransition, ConditionalLogit}
        The class of the analysis model. The last needs ``within_sample``.
    impute : str or list of str
        ``"x ~ w"`` for an expensive variable, whose values outside the sample are ignored, and a
        bare name for a cheap one with gaps. Name surrogates and other auxiliaries on the right, and
        never the outcome. The model's other covariates, the entry time, early censoring, what
        selection depended on and the other imputed variables are added. Text, flags and numbers
        with up to five values are categories; ``C(x)`` or ``I(x)`` on the left makes that choice,
        and ``log(x)`` says that it is the logarithm which follows the others. A subject has one value.
    within_sample : bool
        Fill only the gaps among the sampled, and fit each completed sample under the design, with
        the model's ``estimator``. By default the whole cohort is analysed, with no weights.
    detection_limit : float, str or mapping, optional
        The limit, or its column, by variable. Values at or below it, and text such as ``"<0.5"``,
        are imputed as lying below it. There the variable is taken as normal: on the scale that the
        model or ``impute`` gives it, or else in its log or cube root if that fits clearly better.
    below_limit : str or mapping, optional
        The column that flags the values below the limit, for data that leaves them empty.
    cheap : str or list of str, optional
        Variables with gaps that were recorded outside the sample too, and keep those values. They
        need no place in ``impute``.
    independent : str or list of str, optional
        Covariates, design variables or ``"censoring"``, where known to be unrelated to the imputed
        variables. They are left out of their model.
    check_selection : bool
        Where selection used something that involves the outcome, such as a probability or a
        residual, test whether it also used a variable that the imputation model lacks. False says
        that ``impute`` has them all.
    **options
        The analysis model's own, such as ``family``, ``ties``, ``id``, ``visit``, ``groups`` and
        ``subset``.

    Examples
    --------
    >>> fit = MultipleImputation.from_formula(
    ...     "Surv(time, event) ~ unfavorable * advanced + age",
    ...     cohort,
    ...     design,
    ...     model=CoxPH,
    ...     impute=["unfavorable ~ local_unfavorable", "age"],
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
        impute: str | Formula | Sequence[str | Formula] | None = None,
        within_sample: bool = False,
        detection_limit: Any = None,
        below_limit: Any = None,
        cheap: str | Sequence[str] | None = None,
        independent: str | Sequence[str] | None = None,
        check_selection: bool = True,
        **options: Any,
    ) -> None:
        _check_model(model, options, within_sample)
        formulas, cheap = read_impute(impute, cheap, data)
        settings: dict[str, Any] = {"detection_limit": detection_limit, "below_limit": below_limit}
        settings |= {"cheap": cheap, "independent": as_list(independent)}
        settings["within_sample"] = bool(within_sample)
        given = {"data": data, "design": design, "model": model, "impute": formulas}
        build = partial(MultipleImputation, **given, **settings, **options)
        fitted = partial(fitted_distribution, build, data)
        self.cohort = cohort = read_cohort(
            model, formula, data, design, formulas, settings, options, fitted
        )
        self.given_design, template = design, cohort.template
        self.predictors = choose_predictors(
            cohort, self.likelihood, design, formulas, settings["independent"], not check_selection
        )
        known = np.vstack([self.predictors.values[1:], standardise(self.likelihood.response[None])])
        variables = [choose_scale(v, known) if v.scale == "auto" else v for v in cohort.variables]
        self.cohort = replace(cohort, variables=variables)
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
        exog = template.exog * np.where(known, 1.0, np.nan)[subject_codes(template.sample), None]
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
        cycles: int | None = None,
        cov_type: str | None = None,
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
        cycles : int, optional
            With several variables, the turns that each takes for one imputation. The default is as
            many as the chain needs to forget its start, and at least 3; see ``fit.convergence``.
        cov_type : {"nonrobust", "robust", "design"}, optional
            The variance within each completed data set. The default is the analysis model's.
        n_jobs, progress
            The number of joblib workers, and whether to show a bar (by default, after a second).
        method, disp, use_t
            As in the other models' ``fit``.
        """
        check_choice("method", str(method).lower(), METHODS)
        self.sample  # noqa: B018 (refuses once the data is removed)
        cov_type = self._choose_cov_type("robust" if cov_type == "HC0" else cov_type)
        if imputations is not None:
            self._check_size(check_replicates("imputations", imputations))
        if cycles is not None:
            check_count("cycles", cycles, 1, MAX_CYCLES * 10)
        chain = self.chain
        doubts = [note for own in self.findings() for note in own.report(ImputationWarning)]
        if imputations is None:
            imputations = self._check_size(self._default_count())
        cycles = chain.cycles if cycles is None or not chain.is_chained else int(cycles)
        direct = self.likelihood.model is self.cohort.template
        task = partial(_impute_and_fit, chain, cycles, cov_type, None if direct else self.cohort)
        numbers, entropy = range(int(imputations)), draw_entropy(rng)
        runs = run_replicates(
            task, numbers, entropy, n_jobs=n_jobs, progress=progress, label="imputations"
        )
        variables = self.cohort.variables
        imputed = {v.name: np.empty((len(numbers), (~v.known).sum())) for v in variables}
        fits, means = [], []
        for number, (values, own_means, fit) in enumerate(runs):
            fits.append(fit)
            means.append(own_means)
            for name, own in values.items():
                imputed[name][number] = own
        convergence = chain.describe(np.array(means))
        doubts += convergence.finding.report(ConvergenceWarning)
        results = self._pool(fits, imputed, cov_type, doubts, convergence)
        results.report_far_rows()
        results.use_t = bool(use_t)
        if disp:
            print(results.describe_search())
        return results.wrapped()

    def _choose_cov_type(self, cov_type: str | None) -> str:
        if cov_type is not None:
            check_choice(
                "cov_type", cov_type, ("nonrobust", "robust", *["design"] * self.within_sample)
            )
        return self.cohort.template._choose_cov_type(cov_type)

    def _default_count(self) -> int:
        shares = [1 - own.known.mean() for own in self.cohort.variables]
        missing = max(shares) if self.within_sample else self.chain.missing_fraction.max()
        return max(5 * math.ceil(20 * min(missing, 1.0)), _FEWEST_BY_DEFAULT)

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
        self,
        fits: list[Refit],
        imputed: dict[str, Floats],
        cov_type: str,
        doubts: list[str],
        convergence: Convergence,
    ) -> PooledResults:
        chain, pooled = self.chain, Pooled.of(fits, self.likelihood.degrees - len(self.param_names))
        # The worst completed data set is fitted again, for its model to say what is wrong with it.
        worst = max(range(len(fits)), key=lambda n: (fits[n].withheld.sum(), not fits[n].converged))
        model = self.completed(self.cohort.completed_values(imputed, worst))
        example = cast(Results, model._fit_again(cov_type, pooled.estimates[worst]))

        solution = Solution(self, pooled.estimates.mean(axis=0), np.nan)
        solution.converged = all(own.joint.converged for own in chain.imputers)
        solution.iterations = sum(own.joint.iterations for own in chain.imputers)
        withheld = np.logical_or.reduce([chain.infinite, *(fit.withheld for fit in fits)])
        solution.diverging = withheld & ~example.withheld
        self._report_failures(solution)
        solution.diverging = withheld | example.withheld
        solution.converged &= all(fit.converged for fit in fits)
        solution.converged &= not convergence.finding.is_concern
        known = [*(self.design.notes if self.design else ()), *self.sample.notes]
        own = [note for note in example.notes if note not in known]
        solution.notes += [*own, *doubts, *self.predictors.notes]
        kind = PooledCoxPHResults if model.has_baseline else PooledResults
        analysis = at_pooled(example, pooled, solution.diverging)
        results = kind(self, solution, pooled, analysis, imputed, convergence)
        if chain.is_chained:
            results.facts["Cycles"] = convergence.description
        return results

    def solution_at(self, params: Floats) -> Solution:
        """Describe the model at known estimates."""
        return Solution(self, params, np.nan)

    def _facts(self) -> dict[str, Any]:
        facts = self.cohort.template._facts()
        facts |= {f"Imputed, {own.name}": self._describe(own) for own in self.cohort.variables}
        sources = ["the outcome", *["each other"] * (len(self.cohort.variables) > 1)]
        sources += ["the set's other members"] * (matched_sets(self.cohort.template) is not None)
        return facts | {"Imputed from": ", ".join([*sources, *self.predictors.names])}

    def _describe(self, variable: ImputedVariable) -> str:
        unmeasured = ~variable.measured
        text = f"{variable.shape}; {unmeasured.sum():,} unmeasured ({unmeasured.mean():.1%})"
        if self.design is not None and not self.within_sample:
            failed = np.count_nonzero(
                unmeasured & self.design.unadjusted.is_sampled[self.cohort.numbers]
            )
            text += f", {failed:,} of them sampled" * bool(failed)
        if variable.below.any():
            text += f"; {variable.below.sum():,} below the limit, taken as {SHAPES[variable.scale]}"
        return text


def _impute_and_fit(
    chain: Chain,
    cycles: int,
    cov_type: str,
    sample: ImputedCohort | None,
    rng: np.random.Generator,
) -> tuple[dict[str, Floats], Floats, Refit]:
    """Fit the model that values are drawn from or, given the ``sample``, its own analysis model."""
    drawn = chain.impute(rng, cycles)
    if sample is None:
        return drawn.values, drawn.means, drawn.outcome.refit(drawn.params, cov_type)
    model = sample.completed_sample(sample.with_gaps_filled(drawn.values))
    solution = model.solve()
    fit = Refit.of(solution, cov_type)
    if model.uses_t:
        fit = replace(
            fit, degrees=column_degrees(solution.influence * model.sample.weights[:, None])
        )
    return drawn.values, drawn.means, fit


def _check_model(model: object, options: dict[str, Any], within_sample: bool) -> None:
    is_model = isinstance(model, type) and issubclass(model, Model)
    has_likelihood = (
        is_model and cast(type[Model], model).outcome_likelihood is not Model.outcome_likelihood
    )
    if not (has_likelihood or (within_sample and is_model and model is ConditionalLogit)):
        raise TypeError(
            "model must be the class CoxPH, GLM or MarginalizedTransition or, with "
            f"within_sample=True, ConditionalLogit; got {some([model])}."
        )
    if "estimator" in options and not within_sample:
        raise TypeError(
            "Imputation fits the whole cohort with no weights, so it takes no estimator=. To fill "
            "only the sample's gaps and then use that estimator, pass within_sample=True."
        )
