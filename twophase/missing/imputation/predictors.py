"""What the imputed variables are regressed on.

Leaving out a covariate of the analysis biases its coefficient, and leaving out a variable that
selection depended on biases every coefficient. So both are added to the user's own terms.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from twophase._inputs.columns import Groups, has_column
from twophase._inputs.formulas.formula import Formula
from twophase._inputs.formulas.terms import Terms
from twophase._inputs.rows import Rows
from twophase._numerics.arrays import Floats
from twophase._numerics.scaling import first_dependent, standardize
from twophase._numerics.tilt.terms import is_indicator
from twophase._storage.stored import Stored
from twophase._support.messages import some, without_levels
from twophase.designs.base import Design
from twophase.missing.conditioning import (
    Observed,
    Selected,
    Variable,
    gather_conditions,
    unexplained,
)
from twophase.missing.imputation.recodings import refuse_locked_pairs, refuse_strata_of_gaps
from twophase.missing.imputation.template import ImputedCohort, outcome_columns, refuse_gaps
from twophase.models.base import Model
from twophase.models.outcome_likelihood import columns_without
from twophase.protocols.outcome_likelihood import OutcomeLikelihood

_MEASURED_PER_PREDICTOR = 3
_FEWEST_CENSORED = 10
_NEGLIGIBLE_SPREAD = 0.1  # of a log weight
CENSORING = "censoring"


@dataclass(frozen=True, eq=False)
class ImputationPredictors(Stored, tag="imputation predictors"):
    """``values`` is q-by-n, and starts with a constant.

    ``outcome_dependent`` holds the selection variables that involve the outcome, and so cannot be
    predictors.
    """

    values: Floats
    columns: list[str]  # the variable behind each row of ``values``
    outcome_dependent: dict[str, Floats]
    notes: list[str]

    @property
    def names(self) -> list[str]:
        """The variables, each once, without the levels of a category."""
        return list(dict.fromkeys(map(without_levels, self.columns[1:])))


def choose_predictors(
    cohort: ImputedCohort,
    outcome: OutcomeLikelihood[Model],
    design: Design | None,
    impute: Sequence[Formula],
    independent: list[str],
    is_vouched: bool,
) -> ImputationPredictors:
    """Gather the user's terms, the model's cheap covariates and the selection variables."""
    template = outcome.model
    measured = min((variable.measured for variable in cohort.variables), key=np.count_nonzero)
    for variable in cohort.variables:
        if variable.name in independent:
            raise ValueError(
                f"independent= lists {variable.name!r}, but the imputed variables always predict "
                "each other."
            )
        if np.ptp(outcome.response[variable.measured]) == 0 < np.ptp(outcome.response):
            raise ValueError(
                f"Everyone with a value of {variable.name!r} has the same outcome, so its effect "
                "cannot be estimated. Measure some subjects with other outcomes."
            )
    own = [*_model_variables(outcome), *_named_variables(outcome, impute)]
    follow_up = template.follow_up if template.sample.one_row_each else None
    observed = Observed(outcome.response, follow_up)
    columns = outcome_columns(template.require_formula().formula)
    selected = Selected(design, cohort.numbers, observed, columns)
    endpoint = selected.other_endpoint()
    if endpoint is not None and endpoint.relation != "within":
        own.append(endpoint.variable)
    early_exit = outcome.early_exit
    if early_exit is not None:
        own.append(Variable(CENSORING, (CENSORING,), early_exit[None]))
        if np.count_nonzero(early_exit[measured] > 0) < _FEWEST_CENSORED:
            independent = [*independent, CENSORING]
    _refuse_recodings(cohort, selected, {n for each in own for n in each.sources}, independent)
    is_vouched |= cohort.template.design is not None  # the weights stand for the rest
    declare = (
        "Name those variables in impute=, and pass check_selection=False to say that it has all."
    )
    rows, names, merged, outcome_dependent = gather_conditions(
        own, independent, selected, measured, None if is_vouched else declare
    )
    if cohort.template.design is not None:
        weights = _beyond(np.log(template.sample.weights), np.vstack([rows, outcome.response]))
        rows, outcome_dependent = np.vstack([rows, weights]), {}
        names += ["the weights"] * len(weights)
    distinct = _independent(rows)
    seen = [set(_independent(rows[:, variable.measured])) for variable in cohort.variables]
    unseen = [row for row in distinct if not all(row in each for each in seen)]
    # The model's own columns stay, with slopes from the prior, so that their errors show the doubt.
    guessed = [row for row in unseen if names[row] in outcome.covariates]
    kept = [row for row in distinct if row in guessed or any(row in each for each in seen)]
    merged += [names[row] for row in unseen if row not in kept]
    used = list(dict.fromkeys(names[row] for row in kept))
    if _MEASURED_PER_PREDICTOR * len(kept) > measured.sum():
        raise ValueError(
            f"The imputation model has {len(kept):,} columns ({some(used)}) and only "
            f"{measured.sum():,} measured subjects. List in independent= the variables that are "
            "unrelated to those imputed, or use a smaller model."
        )
    sentences = {
        "Levels with few measured subjects are merged in the imputation model: {}.": merged,
        "An imputed variable is wholly missing where it would show the effect of {}. The data say "
        "little of that coefficient.": [names[row] for row in guessed],
        "Selection used {}, which involves the outcome and so is not a predictor. Any other variable "
        "behind it must be named in impute=.": list(outcome_dependent),
    }
    notes = [text.format(", ".join(dict.fromkeys(n))) for text, n in sentences.items() if n]
    if early_exit is not None and early_exit.max() > 0 and CENSORING not in used:
        notes.append("Censoring is assumed unrelated to the imputed variables, given the others.")
    behind = ["Intercept", *(names[row] for row in kept)]
    return ImputationPredictors(_scaled(rows[kept]), behind, outcome_dependent, notes)


def _refuse_recodings(
    cohort: ImputedCohort, selected: Selected, named: set[str], independent: list[str]
) -> None:
    """Take a variable of the design that the user has ``named`` as recorded in its own right."""
    variables, design = cohort.variables, selected.design
    refuse_locked_pairs(variables)
    if design is None:
        return
    strata = [own for own in selected.variables()[0] if own.name not in named]
    within_sample = cohort.template.design is not None
    if not within_sample:  # the gaps of an expensive variable follow the strata by design
        outside = ~design.is_sampled[cohort.numbers]
        variables = [own for own in variables if own.measured[outside].any()]
        strata = [own for own in strata if own.name not in independent]
    refuse_strata_of_gaps(variables, strata, within_sample)


def _beyond(values: Floats, known: Floats) -> Floats:
    """Return, as a row, what some rows leave unexplained of a variable; none if that is little."""
    left = unexplained(values, known)
    return left[None][: int(left.std() > _NEGLIGIBLE_SPREAD)]


def _model_variables(outcome: OutcomeLikelihood[Model]) -> list[Variable]:
    """Return the model's cheap covariates, those that occur only beside an imputed one included."""
    model, imputed = outcome.model, outcome.decoders.keys()
    columns = [
        name for formula in (terms.formula for terms in outcome.terms) for name in formula.columns
    ]
    variables = [_variable(name, values, columns) for name, values in outcome.covariates.items()]
    alone, beside = set(imputed), dict[str, None]()
    for formula in (terms.formula for terms in outcome.terms):
        for term in formula.parsed.terms:
            read = formula.columns_of(term)
            if imputed & set(read):
                beside |= dict.fromkeys(read)
            else:
                alone.update(read)
    rows = Rows(model.frame, model.sample.rows)
    for name in (name for name in beside if name not in alone and has_column(rows.data, name)):
        if not rows.missing([name]):
            variables += _variables_of(outcome, Formula.read(f"~ `{name}`", rows.data), rows)
    return variables


def _variable(name: str, values: Floats | Groups, columns: list[str]) -> Variable:
    sources = [c for c in columns if re.search(rf"(?<!\w){re.escape(c)}(?!\w)", name)]
    if isinstance(values, Groups):
        return Variable(name, (name, *values.names), codes=values.codes)
    return Variable(name, tuple(sources or [name]), values[None])


def _variables_of(
    outcome: OutcomeLikelihood[Model], formula: Formula, rows: Rows
) -> list[Variable]:
    terms, covariates = Terms.learn(formula, rows)
    if covariates.offset is not None:
        raise ValueError(f"impute={formula.text!r} cannot have an offset.")
    return [
        _variable(
            terms.names[p],
            outcome.model.sample.subject_means(covariates.exog[:, p]),
            formula.columns,
        )
        for p in columns_without(terms, outcome.decoders)
    ]


def _named_variables(
    outcome: OutcomeLikelihood[Model], impute: Sequence[Formula]
) -> list[Variable]:
    """Return the terms of the user's formulas. The chain already has the other imputed variables."""
    model, variables = outcome.model, []
    rows = Rows(model.frame, model.sample.rows)
    for formula in impute:
        for term in formula.parsed.terms:
            read = formula.columns_of(term)
            is_plain = len(term) == 1 and (
                term[0].is_name or re.match(r"(C|(np\.)?log)\(", term[0].text)
            )
            if outcome.decoders.keys() & set(read) and not (is_plain and len(read) == 1):
                raise ValueError(
                    f"In impute={formula.text!r}, {':'.join(f.text for f in term)} uses an imputed "
                    "variable. Those predict each other as main effects, whether named or not."
                )
        if not all(
            len(term) == 1 and term[0].text in outcome.covariates for term in formula.parsed.terms
        ):
            refuse_gaps(formula.missing(rows, response=False), rows)
            variables += _variables_of(outcome, formula, rows)
    return [variable for variable in variables if variable.name not in outcome.covariates]


def _independent(rows: Floats) -> list[int]:
    """Return the rows that say something that the earlier ones and a constant do not."""
    scaled = standardize(rows)[0]
    gram, kept = scaled @ scaled.T / rows.shape[1], list(range(len(rows)))
    while found := first_dependent(gram[np.ix_(kept, kept)], 1e3):
        del kept[found[0]]
    return kept


def _scaled(rows: Floats) -> Floats:
    """Add a constant, and give an indicator a range of one and anything else a spread of a half."""
    scaled = standardize(rows)[0]
    for own in scaled:
        own /= np.ptp(own) if is_indicator(own) else 2.0
    return np.vstack([np.ones(rows.shape[1]), scaled])
