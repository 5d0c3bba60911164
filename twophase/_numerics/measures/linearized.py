"""Estimates that carry their influence values through arithmetic."""

from __future__ import annotations

from dataclasses import dataclass

from twophase._numerics.arrays import Floats


@dataclass(frozen=True)
class Linearized:
    """An estimate, and its derivative in the weight of each row."""

    value: float
    influence: Floats

    def __add__(self, other: Linearized) -> Linearized:
        return Linearized(self.value + other.value, self.influence + other.influence)

    def __sub__(self, other: Linearized) -> Linearized:
        return Linearized(self.value - other.value, self.influence - other.influence)

    def __mul__(self, factor: float) -> Linearized:
        return Linearized(self.value * factor, self.influence * factor)

    def __truediv__(self, other: Linearized) -> Linearized:
        ratio = self.value / other.value
        return Linearized(ratio, (self.influence - ratio * other.influence) / other.value)

    def complement(self) -> Linearized:
        """Return one minus the estimate."""
        return Linearized(1 - self.value, -self.influence)


def weighted_mean(values: Floats, weights: Floats) -> Linearized:
    """Return the weighted mean of a value per row."""
    total = weights.sum()
    mean = float(weights @ values / total)
    return Linearized(mean, (values - mean) / total)
