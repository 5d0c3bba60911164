"""A conditional fit takes any time scale that keeps the design's risk sets, and no other."""

import io

import numpy as np
import pytest
from numpy.testing import assert_allclose

import twophase as tp
from tests.nested.cohorts import cohort, draw, split_rows

pytestmark = pytest.mark.filterwarnings("ignore::twophase.WeightWarning")
conditional = tp.ConditionalLogit.from_formula
DATA = cohort(600)
SCALES = {
    "larger units": lambda t: t / 365.25,
    "smaller units": lambda t: t * 86_400,
    "calendar years": lambda t: 1990 + t,
    "4-byte floats": lambda t: np.float32(t / 365.25),
    "logarithm": np.log1p,
    "square": np.square,
}


def assert_same(fit, expected, scale, start=None):
    assert_allclose([fit.params, fit.bse], [expected.params, expected.bse])
    times, columns = np.array([3.05, 8.05]), ["risk", "se"]
    risks = fit.absolute_risk(DATA.head(), scale(times), start and float(scale(start)))
    assert_allclose(risks[columns], expected.absolute_risk(DATA.head(), times, start)[columns])
    assert risks[columns].notna().all(axis=None)


def test_years_on_a_design_drawn_in_days(wilms):
    design = draw(wilms)
    days, years = (
        conditional(f"Surv({time}, event) ~ unfavorable + age", wilms, design).fit()
        for time in ("time", "time / 365.25")
    )
    assert_allclose([years.params, years.bse], [days.params, days.bse])
    file = io.BytesIO()
    years.save(file)
    expected = days.absolute_risk(wilms.head(), 5 * 365.25).iloc[:, 1:]
    for fit in (years, tp.load_results(io.BytesIO(file.getvalue()))):
        assert_allclose(fit.absolute_risk(wilms.head(), 5).iloc[:, 1:], expected)
    assert_allclose(years.baseline.observed * 365.25, days.baseline.observed)
    with pytest.warns(tp.ExtrapolationWarning):
        assert years.absolute_risk(wilms.head(), 1826)["risk"].isna().all()
    measures = [tp.evaluate(*pair).to_frame() for pair in ((years, 5), (days, 5 * 365.25))]
    assert_allclose(*(each[["estimate", "se"]] for each in measures))


@pytest.mark.parametrize("name", SCALES)
@pytest.mark.parametrize("layout", ["from zero", "delayed", "split", "some cases"])
def test_a_scale_that_keeps_the_risk_sets(name, layout):
    scale, data = SCALES[name], split_rows(DATA) if layout == "split" else DATA
    data = data.assign(start=scale(data["entry"]), stop=scale(data["time"]))
    entry = None if layout == "from zero" else "entry"
    design = draw(data, entry=entry, match="sex", cases=0.5 if layout == "some cases" else None)
    for subset in (None, data["sex"].isin(["f", "m"])):
        fit, expected = (
            conditional(
                f"Surv({', '.join(times[not entry :])}, event) ~ x + z", data, design, subset=subset
            ).fit()
            for times in (["start", "stop"], ["entry", "time"])
        )
        assert_same(fit, expected, scale, entry and 1.05)


def test_the_entry_times_may_be_left_to_the_design():
    design = draw(DATA, entry="entry")
    fit, expected = (
        conditional(f"Surv({time}, event) ~ x", DATA, design).fit()
        for time in ("time * 12", "time")
    )
    assert_same(fit, expected, lambda t: t * 12, 1.05)
    with pytest.raises(ValueError, match="start="):
        fit.absolute_risk(DATA, 60)


def test_age_is_such_a_scale_in_sets_matched_on_the_age_at_entry():
    data = DATA.assign(age=40 + 3 * DATA["site"])
    design, profile = draw(data, match="age"), {"x": 1, "age": 43}
    fit = conditional("Surv(age, age + time, event) ~ x", data, design).fit()
    expected = conditional("Surv(time, event) ~ x", data, design).fit()
    risks = fit.absolute_risk(profile, 49.05, 43), expected.absolute_risk(profile, 6.05)
    assert_allclose(*(each.iloc[:, 1:] for each in risks))
    with pytest.raises(ValueError, match="keeps its risk sets"):
        conditional("Surv(age, age + time, event) ~ x", data, draw(data))


def test_a_subset_of_the_rows_of_subjects():
    data = split_rows(DATA)
    design, early = draw(data, entry="entry"), data["time"] < 7
    fits = [
        conditional(f"Surv({times}, event) ~ x", data, design, subset=early).fit()
        for times in ("entry * 12, time * 12", "entry, time")
    ]
    assert_allclose(*(fit.params for fit in fits))
    assert_allclose(*(fit.baseline_cumulative_hazard() for fit in fits))


def test_times_that_only_rounding_makes_equal():
    data = DATA.assign(time=DATA["time"] + 1e-6 * np.random.default_rng(0).integers(2, size=600))
    design = draw(data)
    fits = [
        conditional(f"Surv({t}, event) ~ x", data, design).fit() for t in ("time", "time + 1990")
    ]
    assert_allclose(*(fit.params for fit in fits))


@pytest.mark.parametrize(
    ("response", "message"),
    [
        ("time / 12, death", "own endpoint"),
        ("time / 12, event * (site > 0)", "own endpoint"),
        ("np.minimum(time, 5) / 12, event * (time <= 5)", "own endpoint"),
        ("np.ceil(time), event", "keeps its risk sets"),
        ("20 - time, event", "keeps its risk sets"),
        ("time * (1 + site), event", "keeps its risk sets"),
        ("(time + 1 - event) / 12, event", "keeps its risk sets"),
        ("entry / 12, time / 12, event", "keeps its risk sets"),
        ("0 * time + 1, event", "keeps its risk sets"),
    ],
)
def test_another_endpoint_or_other_risk_sets_are_refused(response, message):
    with pytest.raises(ValueError, match=f"{message}.*CoxPH"):
        conditional(f"Surv({response}) ~ x", DATA, draw(DATA))
