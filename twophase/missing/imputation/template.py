"""The whole cohort as imputation reads it, and the analysis model on stand-in values."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np
import pandas as pd

from twophase._inputs.columns import as_indicator, as_list, check_frame, get_column, has_column
from twophase._inputs.formulas.formula import Formula, parse_for
from twophase._inputs.formulas.memory import Represented
from twophase._inputs.rows import Rows
from twophase._inputs.subjects import Subjects
from twophase._numerics.arrays import Floats, Ints, group_representatives
from twophase._storage.stored import Stored
from twophase._support.messages import counted, some
from twophase.designs.adjusted.subject_reader import refuse_placeholder
from twophase.designs.alignment import align_cohort
from twophase.designs.base import Design
from twophase.designs.population import ModelledCohort
from twophase.designs.sample import Sample, check_design
from twophase.missing.imputation.variables import (
    ImputedVariable,
    by_variable,
    check_known,
    read_target,
    read_variable,
    scale_in_model,
)
from twophase.missing.imputation.within_sample import FilledSample, subject_codes
from twophase.models.base import Model
from twophase.models.marginalized.visits import SUBJECT_FUNCTIONS

_NEEDS_COHORT = (
    "Imputation needs the whole cohort, with a row for each unmeasured subject, and the design. A "
    "subset= must be defined by cheap variables."
)
_FIT_DIRECTLY = "Fit the model to the sample as it is."


@dataclass(frozen=True, eq=False)
class ImputedCohort(Stored, tag="imputed cohort"):
    """The analysed subjects.

    Attributes
    ----------
    template : the analysis model, of the whole cohort or of the sample, with measured values
        standing in for the others. It holds the outcome, the cheap columns, and the terms.
    numbers : each subject's number in the design.
    ranks : each subject's place in the order of the ids.
    """

    template: Model
    variables: list[ImputedVariable]
    numbers: Ints
    ranks: Ints

    def completed_values(self, imputed: dict[str, Floats], number: int) -> dict[str, Floats]:
        """Return each variable, with row ``number`` of its ``imputed`` values filled in."""
        return self.with_gaps_filled({name: own[number] for name, own in imputed.items()})

    def with_gaps_filled(self, drawn: dict[str, Floats]) -> dict[str, Floats]:
        """Return each variable, given the values of the subjects who lack it."""
        values = {variable.name: variable.values.copy() for variable in self.variables}
        for variable in self.variables:
            values[variable.name][~variable.known] = drawn[variable.name]
        return values

    def fill(self, data: pd.DataFrame, values: dict[str, Any]) -> pd.DataFrame:
        """Return the data with a value for each analysed subject; other rows have none."""
        return data.assign(**self.columns(values))

    def columns(self, values: dict[str, Any]) -> dict[str, Any]:
        """Return a value of each variable for each subject as columns of the data."""
        sample = self.template.sample
        subjects = np.full(len(sample.index), -1)
        subjects[sample.rows] = subject_codes(sample)
        return {
            own.name: own.decode(np.append(values[own.name], np.nan)[subjects])
            for own in self.variables
        }

    def completed_sample(self, values: dict[str, Floats]) -> Model:
        """Return the analysis model, under its design, with a value for each analysed subject."""
        return self.template.with_covariates(self.fill(self.template.frame, values))


def read_impute(impute: Any, cheap: Any, data: pd.DataFrame) -> tuple[list[Formula], list[str]]:
    """Return a formula for each variable to impute, and the names of the cheap ones.

    A bare name, and a name that is only in ``cheap``, is cheap and needs no formula of its own.
    """
    check_frame(data)
    formulas, names = [], cast(list[str], as_list(cheap))
    for own in cast(list[str | Formula], as_list(impute)):
        if isinstance(own, str) and ("~" not in own or own in data.columns):
            names.append(own if own in data.columns else own.strip().strip("`"))
        else:
            formulas.append(Formula.read(own, data))
    names = list(dict.fromkeys(names))
    targets = [read_target(own.parsed.response, own.text)[0] for own in formulas]
    for name in (name for name in names if name not in targets):
        get_column(data, name, "impute")
        formulas.append(Formula.read(f"`{name}` ~ 1", data))
    if not formulas:
        raise ValueError("impute must name each variable to impute, as 'z' or as 'x ~ z'.")
    return formulas, names


def read_cohort(
    model: type[Model],
    formula: str | Formula,
    data: pd.DataFrame,
    design: Design | None,
    impute: Sequence[Formula],
    settings: dict[str, Any],
    options: dict[str, Any],
    fitted: Callable[[Formula], Represented],
) -> ImputedCohort:
    """Read the imputed variables, and make the analysis model with its ``options``.

    ``fitted`` gives the cohort's distribution under the imputation model of a formula.
    """
    formula = Formula.read(formula, data, SUBJECT_FUNCTIONS)
    own_design = design if settings["within_sample"] else None
    subjects, numbers, id = _find_subjects(data, design, options.get("id"), own_design is None)
    in_sample = np.ones(len(subjects), dtype=bool) if design is None else design.is_sampled[numbers]
    positions = subjects.rows
    if own_design is not None:
        positions = positions[in_sample[subjects.codes]]
    if options.get("subset") is not None:
        positions = positions[
            as_indicator(Rows(data, positions).column(options["subset"], "subset"))
        ]
    targets = _read_targets(formula, data, impute, options, settings["detection_limit"])
    names = list(targets)
    limits, below = (
        by_variable(settings[key], key, names) for key in ("detection_limit", "below_limit")
    )
    sampled, variables = positions[in_sample[subjects.of_row[positions]]], []
    for name, scale in targets.items():
        rows = Rows(data, positions if name in settings["cheap"] else sampled)
        if design is not None and len(rows) > len(sampled):
            _refuse_code_outside(
                design, rows.column(name, "impute"), numbers[subjects.of_row[positions]]
            )
        variables.append(
            read_variable(name, scale, rows, subjects, limits.get(name), below.get(name))
        )
        check_known(variables[-1])
    if design is not None:
        design.cohort.refuse_draw_flag(formula.required())
        _refuse_missing(formula, Rows(data, positions), names, not subjects.one_row_each)

    order = subjects.id_order()
    filled = data.assign(
        **{v.name: v.decode(v.stand_ins(order)[subjects.of_row]) for v in variables}
    )
    if len(subjects.rows) < len(data):  # wholly empty rows stay out, though they now have values
        options = options | {"subset": np.isin(np.arange(len(data)), positions)}
        filled = filled.assign(**{n: filled[n].where(subjects.of_row >= 0) for n in names})
    completed = partial(fitted, formula)
    if own_design is None:
        incomplete = [
            own.name for own in variables if not own.known[subjects.of_row[sampled]].all()
        ]
        formula = formula.about(ModelledCohort(data, design, names, incomplete, completed, id))
        options = options | ({} if id is None else {"id": id})
    else:
        formula = formula.about(FilledSample(filled, own_design, names, completed))
    template = model.from_formula(formula, filled, own_design, **options)
    sample = template.sample
    first_rows = group_representatives(subject_codes(sample), len(sample.present))
    analysed = subjects.of_row[sample.rows[first_rows]]
    variables = [variable.take(analysed) for variable in variables]
    if all(variable.known.all() for variable in variables):
        raise ValueError(
            f"Every subject has a value of {some(names)}, so there is nothing to impute. "
            + (_FIT_DIRECTLY if settings["within_sample"] else _NEEDS_COHORT)
        )
    ranks = np.empty(len(subjects), dtype=np.intp)
    ranks[order] = np.arange(len(order))
    if len(analysed) < len(subjects):
        ranks[analysed] = np.argsort(np.argsort(ranks[analysed]))
        for variable in variables:
            check_known(variable)
    return ImputedCohort(template, variables, numbers[analysed], ranks[analysed])


def _refuse_code_outside(design: Design, column: pd.Series, numbers: Ints) -> None:
    """Refuse a column that is declared cheap, and has one value for all of the unsampled."""
    if column[~design.is_sampled[numbers]].notna().any():
        advice = f"If only the sample has it, write impute='{column.name} ~ 1', and no cheap=."
        refuse_placeholder(design, column, numbers, advice)


def _find_subjects(
    data: pd.DataFrame, design: Design | None, id: Any, is_whole: bool
) -> tuple[Subjects, Ints, Any]:
    """Return the frame's subjects, their numbers in the design, and the id for the analysis."""
    check_design(design)
    if design is None:
        subjects = Subjects.read(data, id)
        return subjects, np.arange(len(subjects)), id
    if not is_whole:
        return *design.cohort.locate(data, design.is_sampled), id
    known = design.subjects
    subjects, numbers = align_cohort(design, data, "Imputation without within_sample=True")
    if id is not None and not (isinstance(id, str) and id == known.id_name):
        Sample.select(data, design, id=id, several_rows=True)  # refuses other subjects
    if len(subjects) > len(known):  # the design's id was computed, and is not a column
        id = subjects.expand(numbers, np.nan, "id")
        subjects = Subjects.read(data, id)
        return subjects, subjects.ids.to_numpy(np.intp), id
    return subjects, numbers, known.id_name if id is None else id


def _read_targets(
    formula: Formula,
    data: pd.DataFrame,
    impute: Sequence[Formula],
    options: dict[str, Any],
    limits: Any,
) -> dict[str, str | None]:
    """Return the scale, if one is implied, of each variable to impute."""
    given = (options.get(key) for key in ("transition", "latent"))
    others = [own.text if isinstance(own, Formula) else own for own in given]
    parsed = [formula.parsed, *(parse_for(text, data) for text in others if isinstance(text, str))]
    factors = [factor for own in parsed for factor in own.factors]
    outcome, response = outcome_columns(formula), formula.parsed.response
    auxiliaries = [factor for own in impute for factor in own.parsed.factors]
    targets: dict[str, str | None] = {}
    for own in impute:
        name, scale = read_target(own.parsed.response, own.text)
        if name in targets:
            raise ValueError(f"impute= has two formulas for {name!r}.")
        if name not in data.columns:
            raise ValueError(f"{name!r} must be a column of the data to be imputed.")
        if used := [column for column in own.columns if column in outcome]:
            raise ValueError(
                f"impute={own.text!r} uses {some(used)}, which is part of the outcome. Leave it out: "
                "the outcome enters through the analysis model's likelihood, and is not imputed."
            )
        if response is not None and name in formula.columns_of([response]):
            raise ValueError(
                f"{name!r} says when follow-up starts, and is not imputed. Leave out the rows that "
                "lack it with subset=."
            )
        if scale is None and any(factor.categorized == name for factor in auxiliaries):
            scale = "category"
        has_limit = name in limits if isinstance(limits, Mapping) else limits is not None
        needed = scale_in_model(name, factors, has_limit)
        targets[name] = needed if needed == "category" else scale or needed
    if not any(name in factor.values for name in targets for factor in factors):
        raise ValueError(f"The model {formula.text!r} does not use {some(list(targets))}.")
    return targets


def outcome_columns(formula: Formula) -> list[str]:
    """Return the columns of the outcome. An entry time is not part of it."""
    response = formula.parsed.response
    if response is None or not formula.has_entry:
        return formula.columns_of([response] if response else [])
    arguments = response.arguments()
    entry = next(key for key in (0, "entry", "time") if key in arguments)
    return formula.columns_of(own for key, own in arguments.items() if key != entry)


def _refuse_missing(formula: Formula, rows: Rows, imputed: list[str], has_visits: bool) -> None:
    """Refuse gaps in the cheap columns, other than a missed visit."""
    absent = [name for name in formula.columns if not has_column(rows.data, name)]
    lacking = formula.missing(rows, without=[*imputed, *absent])
    if has_visits and not formula.has_entry:
        missed = [lacking.pop(name) for name in outcome_columns(formula) if name in lacking]
        seen = ~np.logical_or.reduce(missed) if missed else True
        lacking = {name: own for name, flags in lacking.items() if (own := flags & seen).any()}
    refuse_gaps(lacking, rows)


def refuse_gaps(lacking: dict[str, Any], rows: Rows) -> None:
    """Refuse the cheap columns that some ``rows`` lack."""
    if lacking:
        counts = ", ".join(f"{n!r} in {counted(f.sum(), 'row')}" for n, f in lacking.items())
        where = some(rows.index[np.logical_or.reduce(list(lacking.values()))])
        raise ValueError(
            f"Values are missing: {counts} ({where}). Imputation needs the outcome and the other "
            "columns of everyone analysed. To impute a covariate too, add its name to impute= or to "
            "cheap=; or leave rows out with subset=."
        )
