"""Every design with every estimator and measure works, or refuses, as the manual's table says."""

from functools import cache

import numpy as np
import pytest

from tests.matrix.cells import ANALYSES, COLUMNS, DESIGNS, documented_cells, make_study, read

ALLOWED = documented_cells()


@cache
def study(design=None):
    if design is None:
        return make_study(3000, np.random.default_rng(0))
    return study().under(DESIGNS[design](study(), np.random.default_rng(1)))


@cache
def cohort_value(analysis):
    return read(ANALYSES[analysis](study()))[0]


def test_the_table_is_complete():
    assert list(ALLOWED) == list(DESIGNS)
    assert sorted(name for names in COLUMNS.values() for name in names) == sorted(ANALYSES)


@pytest.mark.parametrize("analysis", ANALYSES)
@pytest.mark.parametrize("design", DESIGNS)
def test_cell(design, analysis):
    if analysis in ALLOWED[design]:
        estimate, error = read(ANALYSES[analysis](study(design)))
        assert (np.abs(estimate - cohort_value(analysis)) < 4 * error).all()
    else:
        with pytest.raises(ValueError, match=r"Valid for this design .*: \w|Use estimator="):
            ANALYSES[analysis](study(design))
