"""One block of subjects' share of the likelihood, its score and its information.

A *term* is a column of the regression or of the tilt. Its complete-data score is a multiple that
belongs to the subject, times a *channel*: a feature times the outcome's score for the regression,
and the feature alone for the tilt. Moments are therefore taken once a channel, not once a term.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from twophase._numerics.arrays import Floats, Ints
from twophase._numerics.sieve.masses import MassDirections
from twophase._numerics.sieve.outcomes import Density


@dataclass(frozen=True)
class Block:
    """Subjects who share their non-zero basis functions."""

    subjects: Ints
    multiples: Floats  # terms by subjects
    functions: Ints
    basis: Floats  # functions by subjects
    times: Ints  # the cumulative hazards that the subjects involve
    incidence: sparse.csc_array | None  # those times by subjects


@dataclass
class Sums:
    """Running sums over subjects.

    The information's rows are the terms, the nuisance, and the mass directions. Only its lower
    triangle is kept up to date.
    """

    value: float
    score: Floats  # by term
    information: Floats
    node_weights: Floats  # the derivative in the nodes' masses, by basis function
    nuisance_score: Floats  # by subject
    nuisance_missing: Floats
    hazard_cross: Floats  # event times by rows of the information

    def add_nuisance_cross(self, block: Block, place: Ints, cross: Floats) -> None:
        """Add the information between each subject's nuisance and the rows in ``place``."""
        if block.incidence is not None:
            self.hazard_cross[block.times[:, None], place] += block.incidence @ cross.T
            return
        nuisance = len(self.score)
        rows, columns = np.maximum(place, nuisance), np.minimum(place, nuisance)
        self.information[rows, columns] += cross.sum(axis=1)


@dataclass(frozen=True)
class Channels:
    """The channels' features at the nodes, the regression's first, and each term's channel."""

    features: Floats
    regression: int
    of_term: Ints


def add_measured(sums: Sums, block: Block, density: Density) -> None:
    """Add the outcomes of measured subjects, whose multiples are the regression's terms."""
    columns = block.multiples
    terms = len(columns)
    sums.value += density.log.sum()
    sums.score[:terms] += columns @ density.score[0]
    sums.information[:terms, :terms] += (columns * density.curvature) @ columns.T
    if density.nuisance_score is not None and density.mixed_curvature is not None:
        sums.nuisance_score[block.subjects] = density.nuisance_score[0]
        sums.add_nuisance_cross(block, np.arange(terms), columns * density.mixed_curvature)
    if density.nuisance_curvature is not None:
        sums.information[len(sums.score), len(sums.score)] += density.nuisance_curvature.sum()


def add_unmeasured(
    sums: Sums,
    block: Block,
    channels: Channels,
    masses: list[MassDirections],
    density: Density,
    log_integrand: Floats,
) -> None:
    """Add the outcomes of unmeasured subjects, averaged over the nodes."""
    active = [masses[function] for function in block.functions]
    prior = np.array([each.node_masses for each in active]).T
    if len(active) > 1:
        prior = prior @ block.basis
    log_total, ratio = _normalise(log_integrand, prior)
    posterior = ratio * prior
    scored = posterior * density.score

    split, terms = channels.regression, len(sums.score)
    own, tilt = channels.features[:split], channels.features[split:]
    mean = np.vstack([own @ scored, tilt @ posterior])
    information = mean[:, None] * mean
    information[:split, :split] += (own[:, None] * own) @ (
        posterior * density.curvature - scored * density.score
    )
    mixed = (tilt[:, None] * own) @ scored
    information[split:, :split] -= mixed
    information[:split, split:] -= mixed.transpose(1, 0, 2)
    information[split:, split:] -= (tilt[:, None] * tilt) @ posterior

    multiples, of_term = block.multiples, channels.of_term
    expected = multiples * mean[of_term]
    sums.value += log_total.sum()
    sums.score += expected.sum(axis=1)
    sums.node_weights[block.functions] += block.basis @ ratio.T
    add_term_information(sums.information[:terms, :terms], multiples, of_term, information)

    place = terms + 1 + np.concatenate([each.place for each in active])
    mass_scores = _in_directions(active, block.basis, ratio)
    sums.information[place[:, None], place] += mass_scores @ mass_scores.T
    cross = mass_scores @ expected.T
    regression = int(np.count_nonzero(of_term < split))
    scored_ratio, on_nodes = ratio * density.score, []
    for each, value in zip(active, block.basis, strict=True):
        weighted = (multiples * value).T
        totals = np.hstack(
            [scored_ratio @ weighted[:, :regression], ratio @ weighted[:, regression:]]
        )
        on_nodes.append(each.derivative @ (totals * channels.features[of_term].T))
    sums.information[place, :terms] += cross - np.vstack(on_nodes)

    if density.nuisance_score is None or density.mixed_curvature is None:
        return
    nuisance_mean = np.einsum("rn,rn->n", posterior, density.nuisance_score)
    centred = nuisance_mean - density.nuisance_score
    weighted = posterior * centred
    missing = np.einsum("rn,rn->n", weighted, centred)
    sums.nuisance_score[block.subjects] = nuisance_mean
    sums.nuisance_missing[block.subjects] = missing
    if density.nuisance_curvature is not None:
        complete = np.einsum("rn,rn->", posterior, density.nuisance_curvature)
        sums.information[terms, terms] += complete - missing.sum()
    with_channels = np.vstack(
        [own @ (posterior * density.mixed_curvature + scored * centred), tilt @ weighted]
    )
    centred *= ratio
    cross = np.vstack(
        [multiples * with_channels[of_term], _in_directions(active, block.basis, centred)]
    )
    sums.add_nuisance_cross(block, np.concatenate([np.arange(terms), place]), cross)


def add_normaliser(
    sums: Sums, multiples: Floats, channels: Channels, masses: MassDirections, tilt: Floats
) -> None:
    """Subtract the logarithm of the constants that make the tilted masses sum to one.

    ``multiples`` are those of the tilt's terms, and ``tilt`` is its value at the nodes.
    """
    terms = len(sums.score)
    own, place = slice(terms - len(multiples), terms), slice(terms + 1, None)
    features, of_term = channels.features[channels.regression :], channels.of_term[own]
    of_term = of_term - channels.regression
    log_total, ratio = _normalise(tilt, masses.node_masses[:, None])
    weighted = features * masses.node_masses
    mean = weighted @ ratio
    covariance = (weighted[:, None] * features) @ ratio - mean[:, None] * mean
    expected = multiples * mean[of_term]
    sums.value -= log_total.sum()
    sums.score[own] -= expected.sum(axis=1)
    sums.node_weights[0] -= ratio.sum(axis=1)
    add_term_information(sums.information[own, own], multiples, of_term, covariance)
    on_nodes = (ratio @ multiples.T) * features[of_term].T - ratio @ expected.T
    sums.information[place, own] += masses.derivative @ on_nodes
    mass_scores = masses.derivative @ ratio
    sums.information[place, place] -= mass_scores @ mass_scores.T


def add_term_information(total: Floats, multiples: Floats, of_term: Ints, channels: Floats) -> None:
    """Add the terms' products, given those of their channels for each subject."""
    for channel, with_others in enumerate(channels):
        rows = of_term == channel
        total[rows] += multiples[rows] @ (multiples * with_others[of_term]).T


def _normalise(log_values: Floats, prior: Floats) -> tuple[Floats, Floats]:
    """Return the log of each column's integral against the prior, and the values divided by it.

    The logarithms are overwritten.
    """
    top = log_values.max(axis=0)
    log_values -= top
    values = np.exp(log_values, out=log_values)
    total = prior[:, 0] @ values if prior.shape[1] == 1 else np.einsum("rn,rn->n", values, prior)
    values *= 1 / total
    return top + np.log(total), values


def _in_directions(active: list[MassDirections], basis: Floats, on_nodes: Floats) -> Floats:
    """Turn derivatives in the subjects' node masses into derivatives along the directions."""
    if len(active) == 1:
        return active[0].derivative @ on_nodes
    return np.vstack(
        [(each.derivative @ on_nodes) * value for each, value in zip(active, basis, strict=True)]
    )
