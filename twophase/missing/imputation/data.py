"""A cohort with values to impute, and the chain that they are drawn by."""

from __future__ import annotations

from functools import cache, cached_property

import numpy as np
from statsmodels.genmod import families

from twophase._numerics.arrays import Bools, Floats
from twophase._numerics.glm import is_linear
from twophase._numerics.spread import relative_precision
from twophase.designs.base import Design
from twophase.diagnostics.findings import Finding
from twophase.missing.conditioning import check_selection, unexplained
from twophase.missing.imputation.chain import Chain
from twophase.missing.imputation.predictors import ImputationPredictors
from twophase.missing.imputation.template import ImputedCohort
from twophase.missing.imputation.within_sample import as_cohort, matched_sets
from twophase.missing.linear_errors import check_errors, unless_refused
from twophase.models.base import Model
from twophase.models.results import NotValidError
from twophase.protocols.outcome_likelihood import OutcomeLikelihood


class ImputationData(Model):
    """What an imputation holds. ``MultipleImputation`` reads it, and draws and pools."""

    cohort: ImputedCohort
    predictors: ImputationPredictors
    given_design: Design | None
    analysis_title: str
    check_selection: bool

    @property
    def title(self) -> str:  # type: ignore[override]
        """The title of the summary."""
        return f"{self.analysis_title}, by multiple imputation"

    @property
    def design(self) -> Design | None:
        """The design, or None if the measured subjects are simply those who have values."""
        self.sample  # noqa: B018 (refuses once the data is removed)
        return self.given_design

    @property
    def family(self) -> families.Family:
        """The family of a generalized linear model."""
        if self.kind is None:
            raise NotValidError("Only a generalized linear model has a family.")
        return self.kind.family

    @property
    def is_likelihood(self) -> bool:
        """Always false: pooled estimates maximise nothing."""
        return False

    @property
    def _effect_names(self) -> list[str]:
        assert self.terms is not None
        return self.param_names[: len(self.terms.names)]

    @property
    def within_sample(self) -> bool:
        """Whether only the sampled are analysed."""
        self.sample  # noqa: B018 (refuses once the data is removed)
        return bool(self.options.get("within_sample"))

    @cached_property
    def likelihood(self) -> OutcomeLikelihood[Model]:
        """The likelihood of the outcome, as a function of the imputed variables."""
        decoders = {variable.name: variable.decode for variable in self.cohort.variables}
        return as_cohort(self.cohort.template).outcome_likelihood(decoders)

    @cached_property
    def chain(self) -> Chain:
        """The fitted models that imputations come from."""
        cohort, likelihood = self.cohort, self.likelihood
        return Chain(
            likelihood,
            cohort.variables,
            self.predictors.values[1:],
            np.argsort(cohort.ranks),
            likelihood.model.sample.given_weights,
            matched_sets(cohort.template),
        )

    def completed(self, values: dict[str, Floats]) -> Model:
        """Return the analysis model with a value of each variable for every subject."""
        cohort, likelihood = self.cohort, self.likelihood
        if likelihood.model is not cohort.template:
            return cohort.completed_sample(values)
        for own in cohort.variables:
            if len(gaps := np.flatnonzero(~own.known)):
                likelihood = likelihood.holding(own.name, values[own.name][gaps], gaps)
        return likelihood.completed()

    def findings(self) -> list[Finding]:
        """Check what the draws assume, and refuse on strong evidence against it."""
        return [*self._selection_findings(), *self._error_findings()]

    def _error_findings(self) -> list[Finding]:
        if self.kind is None or not is_linear(self.kind.family):
            return []
        outcome = self.likelihood.model
        response = outcome.endog - (0.0 if outcome.offset is None else outcome.offset)
        cheap = self.predictors.values[1:]
        residuals = unexplained(response, cheap)

        @cache
        def errors() -> Floats:
            completed = next(self.chain.at_estimates(1)).outcome.completed()
            return unexplained(response, completed.exog.T)

        def check(measured: Bools) -> Finding:
            precision = relative_precision(residuals**2, cheap, np.flatnonzero(measured))
            scale, ones = 1.0 if precision is None else np.sqrt(precision), np.ones(len(response))
            return check_errors(
                residuals * scale, measured, lambda: (errors() * scale, ones), uses_unmeasured=False
            )

        used = self.require_formula().formula.columns
        each = [check(own.measured) for own in self.cohort.variables if own.name in used]
        return [max(map(unless_refused, each), key=lambda own: own.is_concern)]

    def _selection_findings(self) -> list[Finding]:
        """Test whether a selection variable predicts the measured values, given all that is modelled.

        It does so only if selection used some variable that the imputation model lacks.
        """
        findings, dependent = [], self.predictors.outcome_dependent
        advice = "imputation model", "in impute=", "check_selection=False"
        for number, imputer in enumerate(self.chain.imputers):
            name, is_tested = (
                imputer.variable.name,
                self.check_selection and imputer.joint.converged,
            )
            if is_tested and dependent and name not in self.options["cheap"]:
                tests, subjects = imputer.tests(self.chain.given(number))
                findings += [
                    check_selection(used, tests.pvalue(values[:, subjects]), repr(name), *advice)
                    for used, values in dependent.items()
                ]
        return findings
