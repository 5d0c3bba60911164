import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import twophase as tp

FIXTURE = Path(__file__).with_name(
    "pull_list_v1.json"
)  # written by release 0.1; never regenerate it


@pytest.fixture
def design(wilms):
    return tp.CaseCohort.draw(wilms, "event", 500, strata="local_unfavorable", id="id", rng=1)


@pytest.fixture
def pulls(design):
    return tp.pull_list(design, 80, rng=2)


def assay(pulls):
    """What a laboratory sends back: the list, in another order, with a marker that reveals the id."""
    return pulls.to_frame().assign(marker=pulls.key["id"] * 0.5).sample(frac=1, random_state=0)


def test_batches_are_balanced_and_blind(wilms, design, pulls):
    key = pulls.key.merge(wilms, on="id")
    assert sorted(key["id"]) == wilms["id"][design.sampled].tolist()
    assert (key["case"] == key["event"]).all()
    assert key.groupby("batch").size().max() <= 80
    assert key["batch"].max() == -(-len(key) // 80)
    for groups in (0 * key["event"], key["event"], 2 * key["event"] + key["local_unfavorable"]):
        assert (np.ptp(pd.crosstab(key["batch"], groups).to_numpy(), axis=0) <= 1).all()
    assert list(pulls.to_frame()) == ["batch", "position", "code"]
    assert key["code"].is_unique
    ranks = key[["position", "code"]].rank()
    assert (ranks.corrwith(key["event"]).abs() < 0.1).all()
    assert (ranks.corrwith(key["id"]).abs() < 0.1).all()


@pytest.mark.parametrize(("controls", "batch_size"), [(1, 40), (2, 3), (2, 90), (5, 40)])
def test_every_matched_set_is_whole_in_some_batch(wilms, controls, batch_size):
    design = tp.NestedCaseControl.draw(
        wilms, "time", "event", controls_per_case=controls, id="id", rng=3
    )
    pulls = tp.pull_list(design, batch_size, rng=1)
    key, sets = pulls.key, design.sets
    together = sets.merge(key, on="id").groupby(["set", "batch"]).size().groupby("set").max()
    assert together.equals(sets.groupby("set").size())
    assert key.groupby("batch").size().max() <= batch_size
    assert not key.duplicated(["batch", "id"]).any()
    assert ("further aliquot" in pulls.summary().as_text()) == (len(key) > design.sample_size)
    if controls == 1:
        assert len(key) == design.sample_size
        assert key.groupby("batch")["case"].mean().between(0.45, 0.62).all()
    merged = pulls.merge(wilms, assay(pulls))
    pd.testing.assert_series_equal(
        merged["marker"], (wilms["id"] * 0.5).where(design.sampled), check_names=False
    )


def test_the_two_tails_of_residuals_are_balanced(wilms):
    working = tp.GLM.from_formula("event ~ age", wilms, family="binomial").fit()
    design = tp.ResidualExtremes.draw(wilms, working, 400, id="id", rng=1)
    key = tp.pull_list(design, 40, rng=1).key.merge(wilms, on="id")
    cases = key.groupby("batch")["event"].sum()
    assert cases.max() - cases.min() <= 1


def test_the_seed_alone_decides_the_list(wilms):
    def key(cohort, rng):
        design = tp.NestedCaseControl.draw(cohort, "time", "event", id="id", rng=3)
        return tp.pull_list(design, 50, rng=rng).key

    pd.testing.assert_frame_equal(key(wilms, 1), key(wilms.sample(frac=1, random_state=0), 1))
    assert not set(key(wilms, 1)["code"]) & set(key(wilms, 2)["code"])


def test_results_merge_back_after_a_round_trip(wilms, design, pulls, tmp_path):
    pulls.save(tmp_path / "key.json")
    results = assay(pulls).assign(code=lambda d: " " + d["code"].str.lower(), genotype="AT")
    results = pd.read_csv(io.StringIO(results.to_csv(index=False) + ",,,,\n"))
    cohort = wilms.sample(frac=1, random_state=1).assign(marker=np.nan)
    merged = tp.load_pull_list(tmp_path / "key.json").merge(cohort, results)
    assert merged.index.equals(cohort.index)
    assert cohort["marker"].isna().all()
    merged = merged.loc[wilms.index]
    pd.testing.assert_series_equal(
        merged["marker"], (wilms["id"] * 0.5).where(design.sampled), check_names=False
    )
    assert merged["genotype"].notna().equals(design.sampled)
    assert (
        merged.dropna().set_index("id")["batch"].to_dict()
        == pulls.key.set_index("id")["batch"].to_dict()
    )


def test_results_that_do_not_fit_the_list(wilms, design, pulls):
    results = assay(pulls)
    with pytest.warns(tp.MissingDataWarning, match="no result for 3 subjects"):
        assert pulls.merge(wilms, results.iloc[3:])["marker"].count() == len(results) - 3
    for cohort, sent, message in [
        (wilms, assay(tp.pull_list(design, 80, rng=9)), "that this list does not"),
        (wilms, pd.concat([results, results.iloc[:1]]), "several rows for 1 code"),
        (wilms.assign(marker=1.0), results, "already has values in 'marker'"),
        (wilms.iloc[100:], results, "The data lacks"),
        (wilms, pulls.to_frame(), "no columns other than"),
    ]:
        with pytest.raises(ValueError, match=message):
            pulls.merge(cohort, sent)


def test_a_repeated_aliquot_stands_in_for_a_failed_one(wilms):
    design = tp.NestedCaseControl.draw(wilms, "time", "event", controls_per_case=2, id="id", rng=3)
    pulls = tp.pull_list(design, 6, rng=1)
    results = assay(pulls).sort_index()
    failed = pulls.key.duplicated("id", keep="last")
    assert failed.any()
    merged = pulls.merge(wilms, results.assign(marker=results["marker"].mask(failed)))
    assert merged["marker"].notna().equals(design.sampled)


def test_specimen_columns_and_cases_come_from_the_data(tmp_path):
    visits = tp.datasets.lung_cohort(200, rng=1).sample(frac=1, random_state=0)
    visits["box"] = "=A" + visits["id"].astype(str)
    design = tp.Stratified.draw(visits, 60, id="id", rng=1)
    visits["box"] = visits["box"].where(design.sampled)
    pulls = tp.pull_list(design, 20, visits, specimen="box", case="y", rng=1)
    key = pulls.key
    assert (key["box"] == "=A" + key["id"].astype(str)).all()
    assert key["case"].tolist() == visits.groupby("id")["y"].max()[key["id"]].tolist()
    assert np.ptp(key.groupby("batch")["case"].sum()) <= 1
    pulls.to_csv(tmp_path / "list.csv")
    sheet = pd.read_csv(tmp_path / "list.csv")
    assert list(sheet) == ["batch", "position", "code", "box"]
    assert (sheet["box"] == "'" + key["box"]).all()
    merged = pulls.merge(visits, assay(pulls))
    assert merged["marker"].equals((visits["id"] * 0.5).where(design.sampled))


def test_a_key_is_not_overwritten_by_another(design, pulls, tmp_path):
    path, other = tmp_path / "key.json", tp.pull_list(design, 80)
    pulls.save(path)
    pulls.save(path)
    with pytest.raises(ValueError, match="may be the only key"):
        other.save(path)
    other.save(path, overwrite=True)
    assert tp.load_pull_list(path).key.to_dict() == other.key.to_dict()


def test_the_first_format_still_merges():
    pulls = tp.load_pull_list(FIXTURE)
    cohort = pd.DataFrame({"id": list("abcdefgh"), "sick": [1, 1, 0, 0, 0, 0, 0, 0]})
    merged = pulls.merge(cohort, pulls.to_frame().assign(seen=pulls.key["id"])).dropna()
    assert len(merged) == 4
    assert (merged["seen"] == merged["id"]).all()


def test_refusals(wilms, design):
    nested = tp.NestedCaseControl.draw(wilms, "time", "event", controls_per_case=4, rng=1)
    with pytest.raises(ValueError, match="a matched set has 5 members"):
        tp.pull_list(nested, 4)
    with pytest.raises(ValueError, match="Saving needs a design with id="):
        tp.pull_list(nested, 40).save("unused.json")
    with pytest.raises(ValueError, match="may not show 'event'"):
        tp.pull_list(design, 40, wilms, specimen="event")
    with pytest.raises(ValueError, match="give data= too"):
        tp.pull_list(design, 40, specimen="id")
