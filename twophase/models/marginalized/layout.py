"""What the model needs of the visits and the design."""

from __future__ import annotations

from typing import Any

import numpy as np

from twophase._numerics.arrays import Floats
from twophase._support.messages import some
from twophase.designs.base import Design
from twophase.designs.sample import Sample
from twophase.models.marginalized.visits import VisitOrder


def require_layout(id: Any, visit: Any, design: Design | None, has_transition: bool) -> None:
    """Refuse rows whose subject, or whose order where it matters, is not given."""
    if id is None and design is None:
        raise ValueError("Give id=, which says whose visit each row is.")
    if visit is None and has_transition:
        raise ValueError("Give visit=, which puts each subject's rows in order for the transition.")


def sampling_chances(
    design: Design, sample: Sample, visits: VisitOrder, response: Floats
) -> Floats:
    """Return each subject's chance of selection had it responded at no, some and all visits."""
    present = sample.present
    members = design.subjects.ids.get_indexer(sample.ids[present])
    if (members < 0).any():
        raise ValueError(f"The design does not know id {some(sample.ids[present][members < 0])}.")
    events = np.add.reduceat(response[visits.order], visits.starts)
    return design.sampling_of(members, visits.counts, events)
