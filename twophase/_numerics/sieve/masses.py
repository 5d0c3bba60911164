"""The sieve's masses as parameters, and the few directions in which they meet the others.

A mass is positive only in a *cell*: a support point and a basis function that some measured subject
shares. The measured subjects' information on the log masses is diagonal. All else depends on the
masses through their totals at the nodes, which a few directions for each basis function span.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from twophase._numerics.arrays import Floats, Ints, group_sums
from twophase._numerics.sieve.nodes import Nodes
from twophase._numerics.sieve.problem import Basis


@dataclass(frozen=True)
class Cells:
    """The cells, ordered by basis function, and the measured subjects' total weight in each."""

    point: Ints
    function: Ints
    counts: Floats
    spans: list[slice]

    @classmethod
    def occupied(cls, basis: Basis, point: Ints) -> Cells:
        """Find the cells. Every basis function must be positive for some measured subject."""
        size = int(point.max()) + 1
        present = (basis.values > 0) & (point >= 0)
        keys, cell = np.unique((basis.functions * size + point)[present], return_inverse=True)
        function = keys // size
        edges = np.searchsorted(function, np.arange(basis.size + 1))
        spans = [slice(*span) for span in pairwise(edges)]
        return cls(keys % size, function, group_sums(cell, basis.values[present], len(keys)), spans)

    def totals(self, values: Floats) -> Floats:
        """Give each cell the sum over its basis function's cells."""
        return group_sums(self.function, values, len(self.spans))[self.function]

    def normalise(self, log_masses: Floats) -> Floats:
        """Return masses that sum to one for each basis function."""
        masses = np.exp(log_masses - log_masses.max())
        return masses / self.totals(masses)

    def tangent(self, masses: Floats, change: Floats) -> Floats:
        """Project a change of ``sqrt(counts) * log(masses)`` on those that keep the sums at one."""
        normal = masses / np.sqrt(self.counts)
        return change - normal * self.totals(normal * change) / self.totals(normal**2)


@dataclass(frozen=True)
class MassDirections:
    """One basis function's masses as the nodes see them.

    The directions are orthonormal changes of ``sqrt(counts) * log(masses)`` that keep the sum of
    the masses at one.
    """

    to_nodes: Floats  # cells by nodes: each cell's contribution to the nodes' masses
    node_masses: Floats
    directions: Floats  # cells by directions
    derivative: Floats  # directions by nodes: the change in the nodes' masses
    place: Ints  # among the directions of all basis functions


def mass_directions(cells: Cells, masses: Floats, nodes: Nodes) -> list[MassDirections]:
    """Reduce each basis function's masses to no more directions than there are nodes."""
    reduced, start = [], 0
    for span in cells.spans:
        own = masses[span, None]
        to_nodes = own * nodes.interpolation_at(cells.point[span])
        node_masses = to_nodes.sum(axis=0)
        root = np.sqrt(cells.counts[span, None])
        derivative, normal = to_nodes / root, own / root
        derivative -= normal * (normal.T @ derivative / (normal.T @ normal))
        if len(derivative) > len(node_masses):
            directions, derivative = np.linalg.qr(derivative)
        else:
            directions = np.eye(len(derivative))
        place = np.arange(start, start + len(derivative))
        reduced.append(MassDirections(to_nodes, node_masses, directions, derivative, place))
        start += len(place)
    return reduced
