"""What every design offers: weights, the variance of any estimator, replicates and saving."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, NoReturn

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from twophase._inputs.columns import Column, Columns, as_list
from twophase._inputs.not_a_column import NotAColumn
from twophase._inputs.subjects import Subjects
from twophase._numerics.arrays import Bools, Floats, Ints
from twophase._storage.files import load_json, to_json, write_atomically
from twophase._storage.stored import Stored
from twophase._support.messages import refuse_unused
from twophase._support.parallel import Seed
from twophase._support.report import Contents, Report
from twophase.designs.cohort import Cohort
from twophase.designs.influence import per_sampled_subject
from twophase.designs.reach import Analysis, Reach
from twophase.diagnostics.balance import check_balance
from twophase.diagnostics.diagnosis import Diagnosis
from twophase.diagnostics.findings import Finding
from twophase.protocols.estimator import Replicate
from twophase.protocols.selection import WORKING_RISK, Selection

MAX_COHORT = 100_000_000
# The adjusted designs are subclasses of Design, so each enters here what makes it.
ADJUSTMENTS: dict[str, Callable[..., Design]] = {}


class PhaseCovariances(NamedTuple):
    """The cohort's own variance, and what sampling from it adds."""

    phase_one: Any
    phase_two: Any


def draw_multiplicity(size: int, rng: np.random.Generator) -> Floats:
    """Resample ``size`` subjects with replacement, and count each."""
    return np.bincount(rng.integers(size, size=size), minlength=size).astype(np.float64)


class Design(Stored, NotAColumn, ABC, tag="design"):
    """How the measured subjects were chosen from the cohort.

    Attributes
    ----------
    cohort_size : int
        The number of subjects in the cohort, listed in the data or not.
    notes : list of str
        What the summaries of this design, and of fits on it, must say.
    """

    valid_estimators: ClassVar[str] = "CoxPH and GLM with their default, weighted estimator"
    _as_column = "Its flags are .sampled, as in design.sampled or design.subcohort.sampled."

    def __init__(
        self,
        cohort: Cohort,
        is_sampled: Bools,
        inclusion: Floats,
        *,
        cohort_size: int | None = None,
        selected_on: dict[str, Any] | None = None,
        outcome_names: tuple[str, ...] = (),
    ) -> None:
        """Take a value per subject: whether sampled, with what probability, and on what basis.

        ``selected_on`` holds the variables that selection depended on, other than the outcome,
        whose columns are named in ``outcome_names``.
        """
        if not is_sampled.any():
            raise ValueError("No subject is sampled.")
        self.cohort = cohort
        self.is_sampled = is_sampled
        self.inclusion = inclusion
        self.cohort_size = len(is_sampled) if cohort_size is None else cohort_size
        self.selected_on = selected_on or {}
        self.outcome_names = outcome_names
        self.notes: list[str] = []

    def __repr__(self) -> str:
        return f"<{self.description}: {self.sample_size:,} of {self.cohort_size:,} subjects>"

    @property
    @abstractmethod
    def description(self) -> str:
        """The design in a few words."""

    @abstractmethod
    def phase_two(self, influence: Floats) -> Floats:
        """Return M u, where u' M u is the phase-two variance of influence values u.

        Both arrays have a row per sampled subject. As an operator the variance costs O(n) a
        column, and gives covariances between any two sets of estimates.
        """

    def phase_two_for_bias(self, influence: Floats) -> Floats:
        """Apply the phase-two variance from which an estimate's bias is worked out."""
        return self.phase_two(influence)

    def phase_one(self, influence: Floats) -> Floats:
        """Return M u, where u' M u is the variance that the whole cohort would have had."""
        return self.sample_weights[:, None] * influence

    def both_phases(self, influence: Floats) -> Floats:
        """Return M u, where u' M u is the total variance."""
        return self.phase_one(influence) + self.phase_two(influence)

    def replicate(self, rng: np.random.Generator) -> Replicate:
        """Resample the cohort, and weight the result as this design would."""
        multiplicity = draw_multiplicity(self.cohort_size, rng)
        return Replicate(multiplicity, self.reweight(multiplicity))

    def reweight(self, multiplicity: Floats) -> Floats:
        """Return the sampled subjects' weights in a resampled cohort; known ones stay as they are."""
        return multiplicity[self.sample] * self.sample_weights

    def require_weights(self) -> None:
        """Refuse weighting if some subjects could not have been sampled, by construction."""
        if (self.inclusion == 0).any():
            raise ValueError(
                f"Weights cannot represent the cohort: the design gives "
                f"{self.subjects.describe(self.inclusion == 0)} no chance of selection. Use an "
                "estimator that models everyone: SieveCoxPH, SieveGLM or MultipleImputation."
            )

    @property
    def has_weights(self) -> bool:
        """Whether weights can represent the cohort."""
        try:
            self.require_weights()
        except ValueError:
            return False
        return True

    @property
    def reach(self) -> Reach | None:
        """Those who by the luck of the cases had no chance of selection; None if nobody can."""
        return None

    def require_reach(self, analysis: Analysis) -> None:
        """Refuse a weighted analysis that would be biased without those who had no chance."""
        reach = self.reach
        if reach is None or not (shift := reach.shift(analysis, self)).matters:
            return
        valid = self.unadjusted._valid_without_reach(analysis)
        valid.append("the whole cohort with no design, for variables that are known for everyone")
        raise ValueError(f"{reach.describe(shift)} Valid instead: {'; '.join(valid)}.")

    def _valid_without_reach(self, analysis: Analysis) -> list[str]:
        """Name what can take the place of an analysis that ``require_reach`` refuses."""
        return []

    def require_trait(self, flagged: Ints, what: str) -> None:
        """Refuse an outcome or a group, held by the ``flagged`` subjects, that follows the draw."""

    def require_subcohort(
        self, who: str, members: Ints, is_case: Bools, *, failed_assays: bool = False
    ) -> Design:
        """Return the subcohort as a design, if ``is_case`` of those in ``sample[members]`` fits.

        ``failed_assays`` says whether the estimator can take a design that is adjusted for them.
        """
        kind = "not calibrated" if failed_assays else "neither calibrated nor adjusted"
        self.refuse(who, f"a CaseCohort design that is {kind}")

    @cached_property
    def selection(self) -> Selection:
        """What selection depended on, for estimators that model the whole cohort."""
        baseline = dict(self.selected_on)
        score = baseline.pop(WORKING_RISK, None)
        known = Selection(self.outcome_names, baseline=baseline, working_score=score)
        return self._declare(known)

    def _declare(self, known: Selection) -> Selection:
        """Add what this kind of design knows to what every design does."""
        return known

    @property
    def baseline_strata(self) -> Ints | None:
        """Each subject's sampling stratum, where those are known not to depend on any outcome."""
        return None

    def require_outcome_fractions(self, who: str, members: Ints, is_case: Bools) -> Floats:
        """Return the sampling fractions of ``sample[members]``, had each been a control or a case."""
        self.refuse(who, "a CaseControl, CaseCohort or Stratified design drawn on the outcome")

    def require_matched_sets(self, who: str) -> Design:
        """Return the nested case-control design whose sets an estimator conditions on."""
        self.refuse(who, "a NestedCaseControl design that is neither calibrated nor adjusted")

    def sampling_of(self, members: Ints, visits: Ints, events: Floats) -> Floats:
        """Return some subjects' ``pattern_probabilities``, if they were drawn on these responses."""
        raise ValueError(
            "estimator='acml' needs a ResponsePattern design that is neither calibrated nor "
            "adjusted for nonresponse. Use estimator='weighted'."
        )

    def refuse(self, who: str, need: str) -> NoReturn:
        """Raise the error for an estimator that needs something that this design lacks."""
        unreached = self.reach is not None and len(self.reach.unreached) > 0
        proviso = ", unless the subjects who had no chance of selection matter to the model"
        raise ValueError(
            f"{who} needs {need}. Valid for this design ({self.description}): "
            f"{self.valid_estimators}{proviso * unreached}."
        )

    @property
    def subjects(self) -> Subjects:
        """The subjects that the design lists."""
        return self.cohort.subjects

    @cached_property
    def sample(self) -> Ints:
        """The sampled subjects' numbers, in the order that influence values have."""
        return np.flatnonzero(self.is_sampled)

    @cached_property
    def sample_weights(self) -> Floats:
        """The sampled subjects' weights."""
        return 1 / self.inclusion[self.sample]

    @property
    def sample_size(self) -> int:
        """The number of sampled subjects."""
        return len(self.sample)

    @property
    def effective_sample_size(self) -> float:
        """Kish's effective sample size: the squared sum of the weights over their sum of squares."""
        weights = self.sample_weights
        return float(weights.sum() ** 2 / (weights @ weights))

    @property
    def selection_variables(self) -> list[str]:
        """The names of the variables that selection depended on."""
        return list(dict.fromkeys([*self.outcome_names, *self.selected_on]))

    @property
    def sampled(self) -> pd.Series:
        """Whether each row's subject is sampled, indexed like the data."""
        return self.subjects.expand(self.is_sampled, False, "sampled")

    @property
    def probabilities(self) -> pd.Series:
        """Each row's probability of being sampled, indexed like the data."""
        return self.subjects.expand(self.inclusion, np.nan, "probability")

    @property
    def weights(self) -> pd.Series:
        """Each row's weight, 0 if it is not sampled, indexed like the data."""
        return self.subjects.expand(self._for_everyone(self.sample_weights), 0.0, "weight")

    def resample(self, rng: Seed = None) -> pd.Series:
        """Return the weights of one bootstrap replicate, indexed like the data.

        The cohort's subjects are resampled, and weights that depend on counts are recomputed.
        """
        weights = self.replicate(np.random.default_rng(rng)).weights
        return self.subjects.expand(self._for_everyone(weights), 0.0, "weight")

    @property
    def unadjusted(self) -> Design:
        """The design that the sample was drawn by, before any calibration or adjustment."""
        return self

    @property
    def as_drawn(self) -> Design:
        """The same, and before any smoothing of its probabilities too."""
        return self if self.unadjusted is self else self.unadjusted.as_drawn

    def is_same(self, other: Design) -> bool:
        """Say whether another design is this one, as after saving and loading."""
        return self is other or (
            self.description == other.description
            and self.subjects.ids[self.sample].equals(other.subjects.ids[other.sample])
            and np.array_equal(self.sample_weights, other.sample_weights)
        )

    def calibrate(self, formula: str, data: pd.DataFrame) -> Design:
        """Return this design with its weights raked to the cohort's totals of cheap variables.

        Every estimate then gains as much precision as those variables explain of it.

        Parameters
        ----------
        formula : str
            The auxiliaries, as in ``"~ age + C(stage) + event"``. The cohort's size is always one.
        data : DataFrame
            The whole cohort, with the auxiliaries known for everyone.
        """
        return ADJUSTMENTS["calibration"](self, formula, data)

    def adjust_for_nonresponse(
        self,
        data: pd.DataFrame,
        observed: Column,
        strata: Columns | None = None,
        *,
        model: str | None = None,
    ) -> Design:
        """Return this design with failed assays as a further phase of sampling.

        The new design's sample is the subjects with a result, who stand for the others too.

        Parameters
        ----------
        data : DataFrame
            The cohort, or its sampled rows.
        observed : str or Series
            Whether a sampled subject has a result, as in ``data["marker"].notna()``.
        strata : str, Series or list of them, optional
            The groups within which assays fail at random; include the outcome. The default is the
            design's own cells, if it was drawn on an outcome that it knows. Any other must be told.
        model : str, optional
            In place of ``strata``, a logistic model for having a result: ``"~ event + storage"``.
        """
        return ADJUSTMENTS["nonresponse"](self, data, observed, strata, model)

    def _for_everyone(self, values: Floats) -> Floats:
        every = np.zeros(len(self.subjects))
        every[self.sample] = values
        return every

    def covariance(self, influence: ArrayLike | pd.Series | pd.DataFrame) -> Any:
        """Return the covariance matrix of estimates, from their influence values.

        Parameters
        ----------
        influence : Series, DataFrame or array
            Unweighted influence values, a column per estimate: the estimate's error is about
            their weighted sum. Pandas objects are aligned by index, or by id if their index is
            named as the id column is. An array has a row for each row of the data, each subject or
            each sampled subject. Unsampled rows are ignored.
        """
        phase_one, phase_two = self.covariance_by_phase(influence)
        return phase_one + phase_two

    def covariance_by_phase(
        self, influence: ArrayLike | pd.Series | pd.DataFrame
    ) -> PhaseCovariances:
        """Return ``covariance(influence)`` split into ``phase_one`` and ``phase_two``."""
        self.require_weights()
        values = per_sampled_subject(influence, self.subjects, self.sample)
        parts = [values.T @ phase(values) for phase in (self.phase_one, self.phase_two)]
        if isinstance(influence, pd.DataFrame):
            parts = [pd.DataFrame(part, influence.columns, influence.columns) for part in parts]
        return PhaseCovariances(*parts)

    def to_frame(self) -> pd.DataFrame:
        """Return a row per subject: id, design variables, ``sampled``, ``probability``, ``weight``."""
        ids = self.subjects.ids
        columns: dict[Any, Any] = {
            self.subjects.id_name or "id": ids.to_flat_index(),
            **self.selected_on,
            **self._own_columns(),
            "sampled": self.is_sampled,
            "probability": self.inclusion,
            "weight": self._for_everyone(self.sample_weights),
        }
        one_row_each = self.subjects.one_row_each
        return pd.DataFrame(
            columns, self.subjects.index[self.subjects.rows] if one_row_each else None
        )

    def _own_columns(self) -> dict[str, Any]:
        """Return further columns for ``to_frame``."""
        return {}

    def summary(self) -> Report:
        """Return the counts, sampling fractions, range of weights and effective sample size."""
        weights = self.sample_weights
        facts = {
            "Cohort": self.cohort_size,
            **self._own_facts(),
            "Sampled": f"{self.sample_size:,} ({self.sample_size / self.cohort_size:.1%})",
            "Weights": f"{weights.min():,.2f} to {weights.max():,.2f}",
            "Sum of weights": f"{weights.sum():,.1f}",
            "Effective sample size": f"{self.effective_sample_size:,.1f}",
        }
        title = self.description[0].upper() + self.description[1:]
        return Report(Contents(title, facts, self._own_tables(), self.notes))

    def _own_facts(self) -> dict[str, Any]:
        """Return further lines for the top of the summary."""
        return {}

    def _own_tables(self) -> list[pd.DataFrame]:
        """Return the summary's tables."""
        return []

    def diagnose(
        self, data: pd.DataFrame | None = None, columns: Columns | None = None
    ) -> Diagnosis:
        """Check the design against the data, for what its declaration may have left out.

        Parameters
        ----------
        data : DataFrame, optional
            The cohort. Without it, only the weights are described.
        columns : str or list of str, optional
            The columns to check; by default all. Those with gaps are passed over.

        Returns
        -------
        Diagnosis
            Whether the weighted sample is like the cohort, whether matched sets are closer than
            their declared matching explains, and whether assays failed at random.

        Examples
        --------
        >>> cohort = tp.datasets.wilms()
        >>> design = tp.CaseCohort(cohort, "event", "subcohort", id="id")
        >>> list(design.diagnose(cohort).to_frame().index)
        ['weights', 'balance']
        """
        findings = [self._check_weights()]
        if data is None:
            refuse_unused("data=", columns=columns)
        else:
            findings += self.check_columns(data, None if columns is None else as_list(columns))
        return Diagnosis(
            f"Checks of the design: {self.description}", findings, [], list(self.notes)
        )

    def _check_weights(self) -> Finding:
        if not self.has_weights:
            return Finding("weights", f"There are no valid weights; use {self.valid_estimators}.")
        weights = self.sample_weights
        return Finding(
            "weights",
            f"The weights sum to {weights.sum():,.0f} for a cohort of {self.cohort_size:,}. The "
            f"largest is {weights.max() / weights.sum():.1%} of that, and the effective sample "
            f"size is {self.effective_sample_size:,.0f}.",
        )

    def check_columns(self, data: pd.DataFrame, specs: list[Column] | None) -> list[Finding]:
        """Return what some columns, or all but the id and the flags of the draw, say of the design."""
        if specs is None:
            flags = [name for name, own in self.cohort.recorded.items() if own[0] == "indicator"]
            specs = list(data.columns.drop_duplicates(keep=False).difference(flags, sort=False))
            specs = [name for name in specs if name != self.subjects.id_name]
        values = self.cohort.by_subject(data, self.is_sampled, specs)
        # The draw is what may be declared wrongly, and adjusted weights would hide that.
        return [*self.as_drawn._check_balance(values), *self._check_own_rules(values)]

    def _check_own_rules(self, values: pd.DataFrame) -> list[Finding]:
        """Return the checks that are this kind of design's own, given a row for each subject."""
        return []

    def report_columns(self, data: pd.DataFrame, names: list[str]) -> list[str]:
        """Warn if an analysis's own columns show that the design was declared wrongly."""
        return []

    def _check_balance(self, values: pd.DataFrame) -> list[Finding]:
        if not self.has_weights or len(self.subjects) < self.cohort_size:
            return []
        fraction, reached = self.effective_sample_size / self.cohort_size, self.inclusion != 0
        return check_balance(
            values, reached, self.sample, self.sample_weights, self.phase_two, fraction
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the design as JSON, for ``load_design``. The file holds ids and design variables."""
        if self.subjects.id_name is None:
            raise ValueError(
                "Saving needs a design with id= naming a column, since an index does not survive "
                "a merge."
            )
        write_atomically(path, to_json(self).encode())


def load_design(path: str | os.PathLike[str]) -> Design:
    """Reopen a design that was written by ``design.save(path)``.

    Models check that their data still lines up with it: the same ids, with the same values in
    the columns that the design was made from.
    """
    return load_json(path, Design, "design")  # type: ignore[type-abstract]
