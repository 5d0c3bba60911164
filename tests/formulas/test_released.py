"""A fit of format version 1 keeps its numbers, and predicts as it did or refuses."""

import pickle

import pytest
from numpy.testing import assert_allclose

from tests.formulas.released import FORMULAS
from tests.formulas.test_against_r import DATA, HERE

SAMPLE, SAVED = pickle.loads((HERE / "version-1.pickle").read_bytes())
ROWS = DATA.iloc[SAMPLE]
ALONE, AMONG_OTHERS = FORMULAS[:9], FORMULAS[9:]


def reopened(formula):
    content, params, predictions = SAVED[formula]
    fit = pickle.loads(pickle.dumps(pickle.loads(content)))
    assert_allclose(fit.params, params, rtol=1e-14)
    return fit, predictions


@pytest.mark.parametrize("formula", ALONE)
def test_it_predicts_as_it_did(formula):
    fit, predictions = reopened(formula)
    assert_allclose(fit.predict(ROWS), predictions, atol=1e-10)
    assert_allclose(fit.predict(ROWS[:1]), predictions[:1], atol=1e-10)


@pytest.mark.parametrize("formula", AMONG_OTHERS[:2])
def test_ranks_predict_for_the_fitted_rows(formula):
    fit, predictions = reopened(formula)
    assert_allclose(fit.predict(ROWS), predictions, atol=1e-10)


@pytest.mark.parametrize("rows", [1, 2, 9])
@pytest.mark.parametrize("formula", AMONG_OTHERS)
def test_it_refuses_where_other_rows_would_change_a_term(formula, rows):
    with pytest.raises(ValueError, match="depends on the other rows"):
        reopened(formula)[0].predict(ROWS[:rows])
