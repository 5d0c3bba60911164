import pytest

from twophase._numerics.arrays import weighted_gram
from twophase._numerics.newton import solve_information
from twophase.designs.adjusted.calibrated import Calibrated


@pytest.fixture
def surveys_residuals(monkeypatch):
    """Take residuals as R's survey does: under the weights before raking, and with no leverage."""

    def slopes(design):
        weights = design.parent.sample_weights
        return solve_information(weighted_gram(design._x, weights), design._x * weights)

    monkeypatch.setattr("twophase.designs.adjusted.calibrated._MOST_LEVERAGE", 0.0)
    monkeypatch.setattr(Calibrated, "_slopes", property(slopes))
