"""A request just under a size limit fits in 6 GB, judging by how the memory of small ones grows."""

import gc
import tracemalloc

import numpy as np
import pandas as pd
import pytest

import twophase as tp
from tests.contract.case import cohort
from tests.contract.cases.marginalized import LAYOUT, _visits, by_pattern
from twophase._inputs.formulas.limits import MAX_CELLS
from twophase._support.parallel import MAX_REPLICATES
from twophase.datasets import breast, lung
from twophase.designs.base import MAX_COHORT
from twophase.designs.nested.sets import MAX_MEMBERS
from twophase.missing.imputation.imputer import MAX_CANDIDATE_CELLS, row_width
from twophase.missing.imputation.model import MAX_IMPUTED_VALUES
from twophase.missing.imputation.results import MAX_COMPLETED_CELLS
from twophase.missing.sieve.base import MAX_SIEVE_CELLS
from twophase.models.base import MAX_BOOTSTRAP_VALUES
from twophase.models.cox.episodes import MAX_EPISODE_CELLS
from twophase.models.survival.results import MAX_PREDICTIONS
from twophase.planning.replicate import MAX_RESAMPLED_CELLS

BUDGET = 5e9  # which leaves a gigabyte for Python and the user's own data
SURVIVAL = "Surv(time, event)"


def assert_fits(limit, prepare, size):
    """``prepare(size)`` returns a request, which runs and returns its count of the limit's units."""
    prepare(size)()  # so that imports and caches are not counted
    points = []
    for request in (prepare(size), prepare(2 * size)):
        gc.collect()
        tracemalloc.start()
        try:
            points.append((request(), tracemalloc.get_traced_memory()[1]))
        finally:
            tracemalloc.stop()
    (few, low), (many, high) = points
    at_limit = high + (high - low) / (many - few) * (limit - many)
    print(f"{at_limit / 1e9:.1f} GB at the limit")
    assert high < at_limit < BUDGET


def with_columns(data, count):
    extra = pd.DataFrame(np.random.default_rng(1).normal(size=(len(data), count))).add_prefix("m")
    return pd.concat([data, extra], axis=1), "".join(f" + {name}" for name in extra)


def widest(model):
    model.fit(2, rng=1, progress=False)
    first, given = model.chain.imputers[0], model.chain.given(0)
    return row_width(
        given.outcome, first.variable.name, len(first.marker.nodes), len(given.conditions)
    )


def case_cohort(data):
    return tp.CaseCohort.draw(data, "event", fraction=0.3, id="id", rng=1)


@pytest.mark.parametrize("times", [1, 50])
def test_predictions(times):
    fit = tp.CoxPH.from_formula(f"{SURVIVAL} ~ x + z", cohort(), case_cohort(cohort())).fit()

    def prepare(size):
        profiles = cohort(size // times)
        return lambda: len(fit.absolute_risk(profiles, np.linspace(1, 9, times)))

    assert_fits(MAX_PREDICTIONS, prepare, 100_000)


@pytest.mark.parametrize("columns", [0, 30])
def test_episodes(columns):
    data = with_columns(cohort()[["id", "time", "event"]].assign(time=9.5), columns)[0]

    def prepare(size):
        cuts = np.linspace(1, 9, size)
        return lambda: len(tp.split_follow_up(data, "time", "event", cuts))

    assert_fits(MAX_EPISODE_CELLS / (data.shape[1] + 5), prepare, 50)


@pytest.mark.parametrize("columns", [1, 98])
def test_bootstrap(columns):
    data, terms = with_columns(cohort(400), columns)
    model = tp.GLM.from_formula(f"y ~ x{terms}", data)

    def prepare(size):
        options = {"replicates": size, "rng": 1, "progress": False}
        return lambda: len(model.fit("bootstrap", **options).bootstrap.numbers)

    assert_fits(min(MAX_REPLICATES, MAX_BOOTSTRAP_VALUES / (columns + 2)), prepare, 300)


@pytest.mark.parametrize(
    ("terms", "impute", "columns", "size"),
    [
        ("x", "x ~ z", 20, 8000),
        ("x * (m0 + m1 + m2 + m3 + m4 + m5)", "x ~ z", 6, 8000),
        ("group", "group ~ z", 0, 8000),
        ("bs(x, df=4)", "x ~ z", 0, 8000),
        ("x + y + m0", ["x ~ z", "y ~ z", "m0 ~ z"], 1, 8000),
    ],
)
def test_candidates_of_imputation(terms, impute, columns, size):
    def prepare(size):
        data, more = with_columns(cohort(size), columns)
        formula, design = f"{SURVIVAL} ~ {terms}{more}", case_cohort(data)

        def request():
            model = tp.MultipleImputation(formula, data, design, model=tp.CoxPH, impute=impute)
            return size * widest(model)

        return request

    assert_fits(MAX_CANDIDATE_CELLS, prepare, size)


def test_candidates_of_a_longitudinal_imputation():
    def prepare(size):
        data, more = with_columns(_visits(size), 10)
        options = LAYOUT | {"model": tp.MarginalizedTransition, "impute": "x ~ 1", "latent": None}
        design = by_pattern(data)
        return lambda: (
            len(data) * widest(tp.MultipleImputation(f"y ~ x{more}", data, design, **options))
        )

    assert_fits(MAX_CANDIDATE_CELLS, prepare, 500)


def test_imputations():
    data = cohort(3000)
    model = tp.MultipleImputation("y ~ x", data, case_cohort(data), model=tp.GLM, impute="x ~ z")

    def impute(size):
        return lambda: model.fit(size, rng=1, progress=False).imputed["x"].size

    def complete(size):
        fit = model.fit(size, rng=1, progress=False)
        return lambda: fit.completed_long().size

    assert_fits(MAX_IMPUTED_VALUES, impute, 40)
    assert_fits(MAX_COMPLETED_CELLS, complete, 10)


@pytest.mark.parametrize("columns", [0, 6])
def test_sieve(columns):
    def prepare(size):
        data, more = with_columns(cohort(size), columns)
        formula, design = f"{SURVIVAL} ~ x + z{more}", case_cohort(data)
        model = tp.SieveCoxPH.from_formula(formula, data, design, expensive="x")
        return lambda: model.fit().nobs * model._width

    assert_fits(MAX_SIEVE_CELLS, prepare, 6000)


@pytest.mark.parametrize("columns", [0, 49])
@pytest.mark.parametrize("kind", ["cox", "logistic", "conditional"])
def test_cells(kind, columns):
    def prepare(size):
        data, more = with_columns(cohort(size), columns)
        formula, design = f"{SURVIVAL} ~ x{more}", case_cohort(data)
        if kind == "cox":
            return lambda: tp.CoxPH.from_formula(formula, data, design).fit().nobs
        if kind == "logistic":
            formula = f"event ~ x{more}"
            return lambda: tp.GLM.from_formula(formula, data, design, family="binomial").fit().nobs
        design = tp.NestedCaseControl.draw(data, "time", "event", controls_per_case=2, rng=1)
        make = tp.ConditionalLogit.from_formula
        return lambda: len(make(formula, data, design).fit().model.matched.rows)

    assert_fits(MAX_CELLS / (columns + 1 + 4), prepare, 10_000)


def test_designs_and_cohorts():
    data = cohort(3000)
    fit = tp.CoxPH.from_formula(f"{SURVIVAL} ~ x", data).fit()

    def controls(size):
        draw = tp.NestedCaseControl.draw
        return lambda: len(draw(data, "time", "event", controls_per_case=size, rng=1).sets)

    def unlisted(size):
        def request():
            design = tp.Stratified(data.assign(sampled=1), "sampled", cohort_size=size)
            fit.model.rebuild(design=design).fit("bootstrap", replicates=2, rng=1)
            return size

        return request

    def resampled(size):
        def request():
            tp.simulate(data, {"cox": lambda cohort, rng: fit}, replicates=2, size=size, rng=1)
            return size

        return request

    assert_fits(MAX_MEMBERS, controls, 50)
    assert_fits(MAX_COHORT, unlisted, 500_000)
    assert_fits(MAX_RESAMPLED_CELLS / (data.shape[1] + 3), resampled, 50_000)
    assert_fits(breast.MAX_SIZE, lambda n: lambda: len(breast.breast_cohort(n, rng=1)), 50_000)
    assert_fits(
        lung._MAX_SIZE, lambda n: lambda: lung.lung_cohort(n, rng=1)["id"].nunique(), 20_000
    )
