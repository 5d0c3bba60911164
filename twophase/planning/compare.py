"""Compare designs and estimators on the user's own cohort, before any assay is bought."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from twophase._inputs.columns import Column
from twophase._support.messages import check_alpha, check_choice, check_count, counted
from twophase._support.parallel import Seed, check_replicates, draw_entropy
from twophase._support.warnings import TwoPhaseWarning, warn
from twophase.designs.base import Design
from twophase.planning.built_in_designs import SMALLEST_BUDGET, BuiltInDesigns, Sampler
from twophase.planning.comparison import DesignComparison
from twophase.planning.marker import AssumedMarker, MarkerGivenCohort
from twophase.planning.planned_model import PlannedModel, plan_model
from twophase.planning.search import find_budgets
from twophase.planning.trial import ESTIMATORS, FULL_COHORT, Analyst, Figures, Pair, Trial

OwnDesign = Callable[[pd.DataFrame, int, np.random.Generator], Design]
_DEFAULT_ESTIMATORS = ("weighted", "conditional", "sieve", "ACML")
_DEFAULT_POWER = 0.8


def compare_designs(
    data: pd.DataFrame,
    formula: str,
    marker: AssumedMarker,
    budget: int | None = None,
    *,
    power: float | None = None,
    term: str | None = None,
    designs: str | Sequence[str] | None = None,
    estimators: str | Sequence[str] | None = None,
    own_designs: Mapping[str, OwnDesign] | None = None,
    id: Column | None = None,
    visit: Column | None = None,
    options: Mapping[str, Any] | None = None,
    alpha: float = 0.05,
    replicates: int = 100,
    rng: Seed = None,
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> DesignComparison:
    """Rank designs and estimators for a marker that is yet to be measured in this cohort.

    Each replicate draws the marker given every subject's covariates and observed outcome, draws
    each design, and fits each estimator. Power is that of the two-sided Wald test at the standard
    errors found.

    Parameters
    ----------
    data : DataFrame
        The cohort, with its outcomes and cheap covariates. A column of the marker is ignored.
    formula : str
        The model, with the marker in it: a Cox model for ``Surv(...) ~``, a marginalized
        transition model if ``visit`` is given, and otherwise a logistic one.
    marker : AssumedMarker
    budget : int, optional
        The number of assays. Without it, each row has the assays needed for ``power``.
    power : float, optional
        The power wanted. With a budget it defines the smallest detectable effect, and is 0.8 by
        default.
    term : str, optional
        The coefficient of interest, if the marker has an effect in several.
    designs : list of str, optional
        Some of "random", "case-control", "case-cohort", "nested case-control", "optimal
        allocation", "goodness-of-fit" and "extreme residuals"; or, for a longitudinal outcome, of
        "random", "patterns 1:1:1", "patterns 1:4:1", "patterns 1:14:1" and "optimal allocation".
        The default is all that suit the outcome.
    estimators : list of str, optional
        Some of "weighted", "conditional", "sieve" and "ACML", which are the default, and the
        slower "raked" and "imputation". Each is used with the designs for which it is valid.
    own_designs : mapping, optional
        Further designs by name, each a function of ``(data, budget, rng)``.
    id, visit : str or Series, optional
        The subject and, for a longitudinal outcome, the visit of each row.
    options : mapping, optional
        Further arguments of the model, such as ``{"latent": None}``.
    alpha : float
        The level of the test.
    replicates, rng, n_jobs, progress
        As in ``simulate``. Standard errors vary little, so few replicates are needed.
    """
    if not isinstance(marker, AssumedMarker):
        raise TypeError(f"marker must be an AssumedMarker; got {type(marker).__name__}.")
    if budget is None and power is None:
        raise ValueError("Give budget=, to find the power, or power=, to find the assays needed.")
    power, alpha = _DEFAULT_POWER if power is None else power, check_alpha(alpha)
    if not alpha < power < 1:
        raise ValueError(f"power must be between alpha and 1, as 0.8 is; got {power!r}.")
    replicates, generator = check_replicates("replicates", replicates), np.random.default_rng(rng)
    model = plan_model(data, formula, marker.name, marker.effect, id, visit, options)
    term, size = _read_term(model, term), len(model.subjects)
    if budget is not None:
        budget = check_count("budget", budget, SMALLEST_BUDGET)
        if budget > size:
            raise ValueError(f"budget is {budget:,}, but the cohort has {size:,} subjects.")
    markers = MarkerGivenCohort(marker, model, generator)
    built_in_designs = BuiltInDesigns(markers, term, generator)
    samplers, pairs = _choose(
        built_in_designs, designs, estimators, own_designs or {}, budget or size // 2
    )
    analyst = Analyst(model, list(marker.correlation))
    trial = Trial(
        markers, analyst, samplers, term, alpha, draw_entropy(generator), n_jobs, progress
    )

    smallest, notes = _affordable(built_in_designs, pairs, budget or size)
    found = trial.run(dict.fromkeys(smallest, budget) if budget else {}, replicates)
    full = found.pop(FULL_COHORT)
    notes += _check_full_cohort(trial, full, None if budget else power)
    if budget is None:
        found = find_budgets(trial, smallest, full.se[0], power, replicates)
    notes += [note for figures in (*found.values(), full) for note in figures.notes]
    troubled = [str(pair) for pair, figures in found.items() if figures.failed]
    if troubled:
        warn(
            TwoPhaseWarning,
            "Some replicates failed, and count as not detecting the effect, for: "
            f"{'; '.join(troubled)}. See summary().",
        )
    if len(model.rows) < len(data):
        notes.append(f"Left out for missing values: {counted(len(data) - len(model.rows), 'row')}.")
    facts = {
        "Model": formula,
        "Cohort": f"{size:,} subjects, of whom {built_in_designs.cases:,} have an event",
        "Marker": str(marker),
        "Assumed effect": f"{trial.effect:.4g} for {term}",
        **({"Budget": budget} if budget else {"Power wanted": f"{power:g}"}),
        "Test": f"two-sided, at {alpha:g}",
        "Replicates": replicates,
    }
    table = _tabulate(_ranked(found, budget is None) | {FULL_COHORT: full}, power, trial.effect)
    return DesignComparison(table, facts, notes, power, budget is None, samplers)


def _affordable(
    built_in_designs: BuiltInDesigns, pairs: list[Pair], budget: int
) -> tuple[dict[Pair, int], list[str]]:
    """Return the smallest budget of each pair that this one allows, and notes on the others."""
    fewest = {pair.design: built_in_designs.smallest_budget(pair.design) for pair in pairs}
    notes = [
        f"{name!r} is left out: it takes every case, and so needs at least {count:,} assays."
        for name, count in fewest.items()
        if count > budget
    ]
    if len(notes) == len(fewest):
        raise ValueError(" ".join([*notes, "Try 'case-control', which samples the cases."]))
    return {pair: fewest[pair.design] for pair in pairs if fewest[pair.design] <= budget}, notes


def _read_term(model: PlannedModel, term: str | None) -> str:
    effects = model.effects
    possible = [name for name, effect in effects.items() if effect] or list(effects)
    if term is None and len(possible) > 1:
        raise ValueError(f"Say with term= which coefficient to plan for: {', '.join(possible)}.")
    check_choice("term", term or possible[0], effects)
    return term or possible[0]


def _choose(
    built_in_designs: BuiltInDesigns,
    designs: str | Sequence[str] | None,
    estimators: str | Sequence[str] | None,
    own_designs: Mapping[str, OwnDesign],
    budget: int,
) -> tuple[dict[str, Callable[[int], Sampler]], list[Pair]]:
    """Return the samplers of the chosen designs, and the pairs of those with a valid estimator."""
    built_in, model = built_in_designs.samplers(), built_in_designs.model
    names = _read_names(f"For a {model.kind} outcome, each of designs", designs, built_in, built_in)
    wanted = _read_names("Each of estimators", estimators, ESTIMATORS, _DEFAULT_ESTIMATORS)
    chosen = {name: built_in[name] for name in names}
    for name, function in own_designs.items():
        if name in (*built_in, FULL_COHORT.design):
            raise ValueError(f"own_designs has {name!r}, which is a built-in design's name.")
        sampler = partial(_own_sampler, function, model.data)
        chosen[name] = sampler, _valid_for(sampler(budget)(rng=np.random.default_rng(0)), model)
    if estimators is None and not model.subjects.one_row_each:
        wanted.remove("sieve")  # it takes one row a subject
    pairs = [
        Pair(name, each) for name, (_, valid) in chosen.items() for each in valid if each in wanted
    ]
    if not pairs:
        valid_ones = "; ".join(f"{name}: {', '.join(valid)}" for name, (_, valid) in chosen.items())
        raise ValueError(
            f"None of the estimators suits any of the designs. Valid are {valid_ones}."
        )
    return {name: sampler for name, (sampler, _) in chosen.items()}, pairs


def _read_names(
    name: str, given: str | Sequence[str] | None, choices: Collection[str], default: Collection[str]
) -> list[str]:
    names = [given] if isinstance(given, str) else list(default if given is None else given)
    for each in names:
        check_choice(name, each, choices)
    return names


def _own_sampler(function: OwnDesign, data: pd.DataFrame, budget: int) -> Sampler:
    return lambda rng: function(data.copy(), budget, rng)


def _valid_for(design: object, model: PlannedModel) -> tuple[str, ...]:
    """Ask an example of the user's own design which estimators it allows."""
    if not isinstance(design, Design):
        raise TypeError(f"Each of own_designs must return a design; got {type(design).__name__}.")
    repeated = model.kind == "longitudinal"
    allowed = {
        "conditional": model.kind == "survival" and model.strata is None and _has_sets(design),
        "ACML": repeated and design.selection.pattern_probabilities is not None,
        "weighted": design.has_weights,
        "raked": design.has_weights and not repeated,
        "sieve": not repeated,
        "imputation": True,
    }
    return tuple(name for name, valid in allowed.items() if valid)


def _has_sets(design: Design) -> bool:
    try:
        design.require_matched_sets("ConditionalLogit")
    except ValueError:
        return False
    return True


def _check_full_cohort(trial: Trial, full: Figures, power: float | None) -> list[str]:
    """Refuse what measuring everyone cannot achieve, and report a marker at odds with the cohort."""
    estimate, se = full.estimate, full.se[0]
    if np.isnan(se):
        raise ValueError(
            " ".join(["The model cannot be fitted even to the full cohort.", *full.notes])
        )
    if power is not None and full.power[0] < power:
        raise ValueError(
            f"Measuring the whole cohort gives a power of only {full.power[0]:.2f}, so no design "
            f"reaches {power:g}. The smallest effect that it could detect is "
            f"{full.curve.detectable(power, trial.effect):.3g}."
        )
    if abs(estimate - trial.effect) <= se * (1 + 4 / len(full.curve.precisions) ** 0.5):
        return []
    message = (
        f"The assumed marker is at odds with the cohort: drawn to agree with the outcomes, it gives "
        f"a full-cohort estimate of {estimate:.3g}, and not {trial.effect:.4g}. A surrogate may predict "
        "the outcome more, or less, than is assumed; the outcomes may vary too little for so strong "
        "a marker; or the model may fit badly."
    )
    return [warn(TwoPhaseWarning, message)]


def _ranked(found: dict[Pair, Figures], by_assays: bool) -> dict[Pair, Figures]:
    """Put the best first, and last those whose intervals cannot be trusted."""

    def rank(pair: Pair) -> list[float]:
        figures = found[pair]
        # Power rounds to 1 in a large study, and is the level with no effect; the error then decides.
        merit = figures.assays if by_assays else -round(figures.power[0], 4)
        return np.nan_to_num([figures.unreliable, merit, figures.se[0]], nan=np.inf).tolist()

    return {pair: found[pair] for pair in sorted(found, key=rank)}


def _tabulate(found: dict[Pair, Figures], power: float, effect: float) -> pd.DataFrame:
    return pd.DataFrame(
        {
            **pair._asdict(),
            "assays": figures.assays,
            "se": figures.se[0],
            "se_mcse": figures.se[1],
            "power": figures.power[0],
            "power_mcse": figures.power[1],
            "detectable": figures.curve.detectable(power, effect),
            "efficiency": (found[FULL_COHORT].se[0] / figures.se[0]) ** 2,
            "failed": figures.failed,
            "budget": figures.budget,
        }
        for pair, figures in found.items()
    )
