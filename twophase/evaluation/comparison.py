"""The paired differences between two sets of predictions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from twophase._numerics.arrays import Floats
from twophase._numerics.measures import risks
from twophase._numerics.measures.linearized import Linearized
from twophase._numerics.measures.status import Status
from twophase._support.parallel import Seed, draw_entropy
from twophase.evaluation.estimators import observed_risk
from twophase.evaluation.fits import Predictor
from twophase.evaluation.predictions import EvaluatedPredictions
from twophase.evaluation.results import label
from twophase.evaluation.study import EvaluatedStudy
from twophase.protocols.estimator import run_bootstrap


@dataclass(frozen=True)
class Change:
    """A measure's difference, and its value for each of the two where it has one."""

    difference: Linearized
    base: float = np.nan
    extended: float = np.nan

    @classmethod
    def between(cls, base: Linearized, extended: Linearized) -> Change:
        """Take the difference of two estimates."""
        return cls(extended - base, base.value, extended.value)


@dataclass(frozen=True)
class Comparison:
    """What to compare: the times, each with its thresholds of net benefit, and other settings."""

    thresholds: dict[float | None, Floats]
    fprs: Floats
    categories: Floats | None

    @classmethod
    def choose(
        cls,
        study: EvaluatedStudy,
        times: list[float | None],
        thresholds: Floats | None,
        fprs: Floats,
        categories: Floats | None,
    ) -> Comparison:
        """Without thresholds, take each time's overall risk, to two digits."""

        def overall(time: float | None) -> Floats:
            study.require_cases(time)
            return np.array([min(float(f"{observed_risk(study.status(time)).value:.2g}"), 0.99)])

        chosen = {time: overall(time) if thresholds is None else thresholds for time in times}
        return cls(chosen, fprs, categories)

    def changes(
        self,
        study: EvaluatedStudy,
        pair: Sequence[EvaluatedPredictions],
        fitted: Sequence[Predictor] | None = None,
    ) -> dict[str, Change]:
        """Return the differences; ``fitted`` adds the effect of having estimated the risks."""
        tables = [dict(each.overall(study)) for each in pair]
        changes = _paired(tables)
        for time in self.thresholds:
            status = study.status(time)
            changes |= _paired(
                [dict(p.discrimination(study, time, status, self.fprs)) for p in pair]
            )
            if pair[0].risks:
                chains = [each.through_fit(time) for each in fitted] if fitted else [None, None]
                old, new = (
                    risks.Risk(each.risks[time], chain)
                    for each, chain in zip(pair, chains, strict=True)
                )
                of_risks = self._of_risks(status, old, new, self.thresholds[time])
                changes |= {label(name, time): change for name, change in of_risks.items()}
        return changes

    def _of_risks(
        self, status: Status, old: risks.Risk, new: risks.Risk, thresholds: Floats
    ) -> dict[str, Change]:
        def change(measure: Callable[..., Linearized], *settings: float) -> Change:
            return Change.between(measure(status, old, *settings), measure(status, new, *settings))

        changes = {"brier": change(risks.brier)}
        changes |= {f"net_benefit({cut:g})": change(risks.net_benefit, cut) for cut in thresholds}
        events = risks.net_moved_up(status, old, new, status.is_case, self.categories)
        others = risks.net_moved_up(status, old, new, ~status.is_case, self.categories) * -1.0
        return changes | {
            "idi": change(risks.discrimination_slope),
            "nri": Change(events + others),
            "nri_events": Change(events),
            "nri_nonevents": Change(others),
        }


def _paired(tables: list[dict[str, Linearized]]) -> dict[str, Change]:
    base, extended = tables
    return {name: Change.between(base[name], extended[name]) for name in base}


@dataclass(frozen=True)
class Resampling:
    """The bootstrap of a comparison: of ``fitted`` models, which are refitted, or of a fixed pair."""

    study: EvaluatedStudy
    comparison: Comparison
    pair: Sequence[EvaluatedPredictions]
    fitted: Sequence[Predictor] | None

    def __call__(self, rng: np.random.Generator) -> list[float] | None:
        """Return one replicate's differences, or None if it has none."""
        replicate = self.study.sample.replicate(rng)
        study, pair, times = (
            self.study.reweighted(replicate.weights),
            [],
            [*self.comparison.thresholds],
        )
        for predictor in self.fitted or ():
            refitted = predictor.results.resampled_risks(
                predictor.covariates, predictor.origin, replicate
            )
            if refitted is None:
                return None
            pair.append(EvaluatedPredictions.of_fit("", study, refitted, times, True))
        try:
            changes = self.comparison.changes(study, pair or self.pair)
        except ValueError:  # the replicate has no case, or no control, by one of the times
            return None
        return [change.difference.value for change in changes.values()]

    def errors(self, count: int, rng: Seed, n_jobs: int | None, progress: bool | None) -> Floats:
        """Return each difference's standard deviation over the replicates."""
        kept, notes = run_bootstrap(
            self,
            count,
            draw_entropy(rng),
            n_jobs=n_jobs,
            progress=progress,
            needed="every measure",
            advice="Use method='influence', smaller models, or other times.",
        )
        self.study.notes.extend(notes)
        return np.std(list(kept.values()), axis=0, ddof=1)
