"""What the sieve models share: setting up the sieve, and the fit."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from twophase._inputs.formulas.formula import Formula
from twophase._inputs.formulas.memory import FITTED, Represented
from twophase._inputs.rows import Rows
from twophase._numerics.arrays import Floats, group_representatives
from twophase._numerics.newton import collapsed, invert_information
from twophase._numerics.scaling import standardize
from twophase._numerics.sieve.fit import SieveFit, fit_sieve
from twophase._numerics.sieve.growth import fit_default_sieve
from twophase._numerics.sieve.influence import influence
from twophase._numerics.sieve.outcomes import Outcome
from twophase._numerics.sieve.problem import Basis, Products, SieveProblem
from twophase._support.messages import counted, some
from twophase._support.warnings import SieveWarning
from twophase.designs.base import Design
from twophase.designs.population import first_model, told_apart
from twophase.diagnostics.findings import Finding
from twophase.missing.conditioning import Observed, Variable
from twophase.missing.sieve.basis import crossed_basis
from twophase.missing.sieve.checks import MISFIT, judge
from twophase.missing.sieve.conditions import Conditions, choose_conditions
from twophase.missing.sieve.formulas import SieveInput, read_formula
from twophase.models.base import Model
from twophase.models.labels import read_params
from twophase.protocols.estimator import MAXITER, Solution

MAX_COEFFICIENTS = 200
_SAME_FIT = 0.01  # standard errors
MAX_SIEVE_CELLS = 7_000_000  # subjects times their ``_width``, at about 650 bytes each


class WeightedModel(NamedTuple):
    """How to make the weighted model: a constructor, the outcome's columns, and a formula to extend."""

    make: Callable[..., Model]
    columns: dict[str, Any]
    formula: str


class SieveSolution(Solution):
    """A sieve model at its estimates."""

    def __init__(self, model: SieveModel, fit: SieveFit, added: int) -> None:
        super().__init__(model, fit.params, fit.log_likelihood)
        self.fit, self.added = fit, added
        self.findings: list[Finding] = []
        self.converged, self.iterations, self.diverging = (
            fit.converged,
            fit.iterations,
            fit.diverging,
        )

    @cached_property
    def inverse_information(self) -> Floats:
        """The inverse of the profile information."""
        return self.fit.covariance

    @cached_property
    def influence(self) -> Floats:
        """Influence values, a row for each subject of the cohort, measured or not."""
        return influence(self.fit, np.eye(len(self.params)))

    def profile(self, params: Floats, held: Sequence[int]) -> SieveFit:
        """Maximise again, in the same sieve, with some coefficients held at ``params``."""
        return self.fit.sieve.profile(self.fit.maximum.params, params, tuple(held))


class SieveModel(Model):
    """The base of ``SieveCoxPH`` and ``SieveGLM``. ``exog`` is NaN where it was not measured."""

    _data_names: ClassVar[tuple[str, ...]] = ("members", "columns", "conditions", "basis", "offset")

    @classmethod
    def _from_formula(
        cls,
        formula: str | Formula,
        data: pd.DataFrame,
        design: Design | None,
        read_outcome: Callable[[Self, Formula, Rows], Observed],
        **options: Any,
    ) -> Self:
        model = cls.__new__(cls)
        build = partial(cls._from_formula, data=data, design=design, read_outcome=read_outcome)
        given, observed, outcome_columns, labels = read_formula(
            formula,
            data,
            design,
            partial(read_outcome, model),
            not cls.has_baseline,
            options,
            partial(_fitted_distribution, partial(build, **options), data),
        )
        model._set_up(given, observed, outcome_columns, **labels, options=options)
        return model

    def _set_up(
        self, given: SieveInput, observed: Observed, outcome_columns: list[str], **labels: Any
    ) -> None:
        if len(labels["names"]) > MAX_COEFFICIENTS:
            raise ValueError(
                f"The model has {len(labels['names']):,} coefficients; the limit for a sieve fit "
                f"is {MAX_COEFFICIENTS}."
            )
        self.members, self.columns, self.expensive = given.members, given.columns, given.expensive
        self.offset, self.strata = given.covariates.offset, given.covariates.strata
        self.has_offset = self.offset is not None
        measured, follow_up = self.columns.measured, observed.follow_up
        endog = observed.response if follow_up is None else follow_up.exit
        self._attach(endog, given.covariates.exog, given.members.sample, **labels)
        self._variances_at_start  # noqa: B018 (refuses collinear columns)

        variables = given.variables
        if follow_up is not None and follow_up.entry is not None:
            variables = [*variables, Variable("entry time", ("entry time",), follow_up.entry[None])]
        self.conditions: Conditions | None = None
        self.basis: list[Any] | None = None
        self.sieve_name, self.assumptions = "none needed, since everyone is measured", []
        failed = int((given.members.is_sampled & ~measured).sum()) if self.design else 0
        if given.sieve is not None:
            if given.auxiliary is not None or given.independent:
                raise ValueError(
                    "auxiliary= and independent= adjust the default sieve, not sieve=."
                )
            self._set_basis(given, variables, outcome_columns)
        elif not measured.all():
            self.conditions = choose_conditions(
                variables,
                given.auxiliary,
                given.independent,
                self.design,
                given.members.numbers,
                observed,
                outcome_columns,
                measured,
            )
            self._describe_default(self.conditions, given.independent)
        self._check_size()
        if failed:
            self.assumptions.append(
                f"Counted as unmeasured: {counted(failed, 'sampled subject')} with no value of "
                f"{some(self.expensive)}. An assay's failure is assumed not to depend on its value."
            )

    @property
    def _width(self) -> float:
        """What a subject costs: the sieve's columns or overlapping functions, and the model's."""
        sieve = len(self.conditions.values) if self.conditions else 1
        return 3 + (len(self.basis[0]) if self.basis else sieve) + len(self.param_names) / 10

    def _check_size(self) -> None:
        limit = int(MAX_SIEVE_CELLS / self._width)
        if len(self.endog) > limit:
            raise ValueError(
                f"The cohort has {len(self.endog):,} subjects; the limit for this sieve is "
                f"{limit:,}. Give a sieve= of fewer variables, or use a weighted fit."
            )

    def _set_basis(self, given: SieveInput, variables: list[Variable], outcome: list[str]) -> None:
        assert given.sieve is not None
        basis, merged = crossed_basis(given.sieve, self.columns.measured)
        self.basis = [basis.functions, basis.values]
        self.sieve_name = f"{' x '.join(given.sieve) or '1'}, {counted(basis.size, 'function')}"
        if merged:
            self.assumptions.append(
                f"Merged with a neighbour: {counted(merged, 'function')} of the sieve with no "
                "measured subject."
            )
        selection = self.design.selected_on if self.design else ()
        names = dict.fromkeys([*(name for each in variables for name in each.sources), *selection])
        left_out = [name for name in names if name not in (*given.sieve_sources, *outcome)]
        if left_out:
            self.assumptions.append(
                f"Given the sieve, {some(self.expensive)} is assumed independent of "
                f"{', '.join(left_out)}."
            )

    def _describe_default(self, conditions: Conditions, independent: list[str]) -> None:
        self.sieve_name = f"default, given {', '.join(conditions.names) or 'nothing'}"
        sentences = {
            "The outcome is assumed independent of {} given the model's covariates.": conditions.outside,
            "Declared independent of the expensive covariates: {}.": independent,
            "Levels with few measured subjects are merged in the sieve: {}.": conditions.merged,
        }
        self.assumptions += [text.format(", ".join(n)) for text, n in sentences.items() if n]
        if (
            conditions.outcome_dependent
            or self.design is None
            or not self.design.selection_variables
        ):
            self.assumptions.append(
                "Selection is assumed to depend only on the outcome and the sieve's variables. "
                "Name any other in auxiliary=."
            )

    @property
    def design(self) -> Design | None:
        """The design, or None if the measured subjects are simply those who have values."""
        self.sample  # noqa: B018 (refuses once the data is removed)
        return self.members.design

    @property
    def is_likelihood(self) -> bool:
        """Always true: the objective is the cohort's likelihood, and uses no weights."""
        return True

    @cached_property
    def _variances_at_start(self) -> Floats:
        """Least squares' variances, with every support point standing in for the unmeasured."""
        columns = self.columns
        cycle = np.resize(columns.point[columns.measured], int((~columns.measured).sum()))
        x = columns.matrix(columns.features[1:, cycle])
        if self.strata is not None:
            codes = self.strata.codes
            x = x - x[group_representatives(codes, len(self.strata))][codes]
        is_level = (np.ptp(x, axis=0) == 0) & (x[0] != 0) & (not self.has_baseline)
        scaled, scaling = standardize(x.T, center=self.has_baseline or bool(is_level.any()))
        scaled[np.flatnonzero(is_level)[:1]] = 1.0
        products = scaled @ scaled.T
        within = " within strata" if self.strata is not None else ""
        self._refuse_collinear(products, len(x), f"constant{within}")
        to_params = np.diag(1 / scaling.sd)
        to_params[is_level] -= ~is_level * scaling.center / scaling.sd
        return np.asarray((to_params @ invert_information(products) * to_params).sum(axis=1))

    def _outcome(self) -> Outcome:
        raise NotImplementedError

    def solve(self, start: Floats | None = None, maxiter: int = MAXITER) -> SieveSolution:
        """Find the estimates."""
        columns, subjects = self.columns, len(self.endog)
        problem = SieveProblem(
            self._outcome(),
            columns.products,
            np.zeros(subjects) if self.offset is None else self.offset,
            columns.point,
            Basis(*self.basis) if self.basis else Basis.histogram(np.zeros(subjects, np.intp)),
            Products.empty(subjects, columns.features.shape[1]),
        )
        if self.conditions is None:
            solution = SieveSolution(self, fit_sieve(problem, start, maxiter), 0)
        else:
            outcome_dependent = self.conditions.outcome_dependent
            grown = fit_default_sieve(
                problem, self.conditions.values, [*outcome_dependent.values()], start, maxiter
            )
            solution = SieveSolution(self, grown.fit, grown.added)
            is_costly = columns.feature_of > 0
            solution.findings = judge(grown, self.conditions, some(self.expensive), is_costly)
            for own in solution.findings:
                is_slight = own.check == MISFIT and not np.isnan(own.pvalue)
                solution.notes += own.report(SieveWarning) or [own.message] * is_slight
        if solution.converged:
            errors = np.sqrt(solution.fit.covariance.diagonal()) / solution.fit.sigma
            solution.diverging |= collapsed(
                np.diag(errors**-2.0), np.diag(1 / self._variances_at_start)
            )
        solution.notes += self.assumptions
        return solution

    def solution_at(self, params: Floats) -> SieveSolution:
        """Describe the model at known estimates."""
        solution = self._fitted
        errors = np.sqrt(solution.fit.covariance.diagonal())
        if (np.abs(solution.params - params) > _SAME_FIT * errors)[~solution.diverging].any():
            raise ValueError(
                "This needs the sieve, which is fitted again and no longer gives the saved "
                "estimates. Fit the model again."
            )
        return solution

    @cached_property
    def _fitted(self) -> SieveSolution:
        with warnings.catch_warnings(action="ignore", category=SieveWarning):
            return self.solve()

    def _profile(self, params: ArrayLike) -> SieveFit:
        names = self.param_names
        return self._fitted.profile(read_params(params, names), range(len(names)))

    def loglike(self, params: ArrayLike) -> float:
        """Return the profile log-likelihood: the maximum over everything but the coefficients."""
        return self._profile(params).log_likelihood

    def score(self, params: ArrayLike) -> Floats:
        """Return the gradient of ``loglike``."""
        return self._profile(params).score

    def hessian(self, params: ArrayLike) -> Floats:
        """Return the Hessian of ``loglike``, where it is negative definite, and otherwise NaN."""
        return np.asarray(-np.linalg.inv(self._profile(params).covariance))

    def _choose_cov_type(self, cov_type: str | None) -> str:
        if cov_type not in (None, "nonrobust"):
            raise ValueError(
                f"cov_type={cov_type!r} is not available for a sieve fit, whose variance is the "
                "inverse of the profile information ('nonrobust'). For a variance that does not "
                "rest on the model, use a weighted estimator."
            )
        return "nonrobust"

    def _facts(self) -> dict[str, Any]:
        measured = f"{self.columns.measured.sum():,} ({', '.join(self.expensive)})"
        return {"Measured": measured, "Sieve": self.sieve_name}

    def _weighted(self) -> WeightedModel:
        raise NotImplementedError

    def agrees_with(self, other: SieveModel, names: list[str]) -> bool:
        """Say whether another model has the same subjects, outcome, and columns of these names."""

        def parts(model: SieveModel) -> list[Any]:
            shared = model.exog[:, [model.param_names.index(name) for name in names]]
            strata = model.strata and model.strata.codes
            outcome = [
                model.endog,
                model._outcome().response,
                model.follow_up and model.follow_up.entry,
            ]
            return [
                0.0 if each is None else each for each in (shared, strata, model.offset, *outcome)
            ]

        pairs = zip(parts(self), parts(other), strict=True)
        return all(np.array_equal(mine, theirs, equal_nan=True) for mine, theirs in pairs)


def _fitted_distribution(
    build: Callable[..., SieveModel], data: pd.DataFrame, formula: Formula
) -> Represented:
    """Return the measured subjects, each weighted by the number in the cohort with its values.

    ``build`` makes a first model of a formula, which is fitted for this.
    """
    model = first_model(build, formula)
    rows = Rows(data, model.sample.rows[model.columns.measured])
    assert model.terms is not None
    finer = told_apart(formula, model.terms, rows, model.expensive)
    model = model if finer.text == formula.text else first_model(build, finer)
    point = model.columns.point[model.columns.measured]
    fit = model._fitted.fit
    counts = fit.sieve.likelihood.expected_counts(fit.maximum.params)
    return Represented(rows, (counts / np.bincount(point))[point], FITTED)
