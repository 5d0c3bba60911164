"""The words and tables that describe a nested case-control sample."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from twophase._support.messages import counted
from twophase.designs.base import Design
from twophase.designs.nested.matching import MatchingRules
from twophase.designs.nested.sets import SampledRiskSets

_TABULATED_STRATA = 30


def describe_rules(rules: MatchingRules) -> str:
    """Name the design in a few words."""
    matched = [*rules.strata.names, *(f"{c.name} within {c.half_width:g}" for c in rules.calipers)]
    parts = ["nested case-control"]
    if matched:
        parts.append(f"matched on {', '.join(matched)}")
    if rules.levels.names:
        parts.append(f"counter-matched on {', '.join(rules.levels.names)}")
    if not rules.reuse:
        parts.append("no control reused")
    if not rules.future_cases:
        parts.append("no case as a control")
    return ", ".join(parts)


def list_members(risk_sets: SampledRiskSets, ids: pd.Index, *, counts: bool) -> pd.DataFrame:
    """Return a row for each member of each set, with or without the ``counts`` at risk."""
    sets, members, is_case = risk_sets.members()
    table = {
        "set": risk_sets.labels.take(sets),
        "id": ids.take(members).to_flat_index(),
        "case": is_case.astype(np.int64),
        "set_time": risk_sets.times[sets],
    }
    if counts:
        pools = risk_sets.rules.pools_of(sets, members)
        table["at_risk"] = risk_sets.at_risk[pools]
        if risk_sets.rules.levels.names:
            table["offset"] = np.log(table["at_risk"] / risk_sets.sizes[pools])
    return pd.DataFrame(table)


def count_sets(sets: SampledRiskSets, random_cases: bool) -> dict[str, Any]:
    """Count the cases, the sets and their controls."""
    is_case, controls = sets.rules.is_case, sets.by_set(sets.drawn).sum(axis=1)
    fewest, most = controls.min(), controls.max()
    facts: dict[str, Any] = {"Cases": is_case.sum(), "Sets": len(sets)}
    if len(sets.cases) < is_case.sum():
        how = "at random" if random_cases else "by a rule"
        facts["Sets"] = f"{len(sets):,}, for {counted(len(sets.cases), 'case')} chosen {how}"
    if sets.controls is None and not sets.rules.reuse:  # which pools ran out is not known
        return facts | {"Controls in a set": f"up to {most:,}"}
    facts |= {
        "Controls in a set": fewest if fewest == most else f"{fewest:,} to {most:,}",
        "Short sets": f"{sets.short.sum():,}, of which {(sets.short & (controls == 0)).sum():,} "
        "have no control",
    }
    if sets.controls is not None:
        distinct, uses = np.unique(sets.controls, return_counts=True)
        facts["Distinct controls"] = (
            f"{len(distinct):,}, of whom {(uses > 1).sum():,} are in several sets and "
            f"{is_case[distinct].sum():,} are also cases"
        )
    return facts


def tabulate_strata(design: Design, rules: MatchingRules) -> list[pd.DataFrame]:
    """Count the subjects of each matching stratum, if there are a few strata."""
    strata = rules.strata
    if not 1 < len(strata) <= _TABULATED_STRATA:
        return []
    table = {
        "cohort": strata.counts(),
        "cases": strata.counts(rules.is_case),
        "sampled": strata.counts(design.is_sampled),
        "no chance": strata.counts(design.inclusion == 0),
        "sum of weights": np.bincount(
            strata.codes[design.sample], design.sample_weights, len(strata)
        ),
    }
    return [pd.DataFrame(table, strata.to_index())]
