import io
from contextlib import nullcontext
from itertools import permutations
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


def test_codes_belong_to_one_list(wilms, design):
    wilms = wilms.assign(tube="T" + wilms["id"].astype(str), box=wilms["id"] // 81)
    other = tp.CaseCohort.draw(wilms, "event", 500, strata="local_unfavorable", id="id", rng=1)
    alike = [tp.Stratified.draw(wilms, 300, id="id", rng=rng) for rng in (1, 2)]
    lists = [
        *(tp.pull_list(design, size, rng=3) for size in (88, 89, 96)),
        *(tp.pull_list(design, 88, wilms, specimen=name, rng=3) for name in ("tube", "box")),
        tp.pull_list(design, 88, wilms, case="advanced", rng=3),
        *(tp.pull_list(each, 88, rng=3) for each in alike),
    ]
    for sent, used in permutations(lists, 2):
        with pytest.raises(ValueError, match="Codes belong to one list"):
            used.merge(wilms, assay(sent)[["code", "marker"]])
    assert tp.pull_list(other, 88, rng=3).key.equals(lists[0].key)


def test_codes_do_not_depend_on_how_the_ids_were_read(wilms):
    def codes(dtype):
        design = tp.Stratified.draw(wilms.astype({"id": dtype}), 50, id="id", rng=1)
        return tp.pull_list(design, 20, rng=1).key["code"].tolist()

    assert codes(int) == codes(float) == codes("Int64")


def test_no_slip_of_the_hand_gives_a_code_of_any_list(pulls):
    codes = pulls.key["code"]
    assert codes.str.fullmatch(r"S[1-9]\d{10}").all()
    assert (codes.str[1:].map(int) % 97 == 1).all()
    for code in codes[:20]:
        digits = code[1:]
        slips = {digits[:i] + d + digits[i + 1 :] for i in range(11) for d in "0123456789"}
        slips |= {digits[:i] + digits[i + 1] + digits[i] + digits[i + 2 :] for i in range(10)}
        assert all(int(slip) % 97 != 1 for slip in slips - {digits})


def test_the_list_survives_a_spreadsheet(wilms, design, tmp_path):
    wilms = wilms.assign(
        tube=wilms["id"].astype(str).str.zfill(8),
        Position="-A" + (wilms["id"] % 7).astype(str),
        frozen=pd.Timestamp("2001-01-01") + pd.to_timedelta(wilms["id"], "D"),
    )
    pulls = tp.pull_list(design, 80, wilms, specimen=["tube", "Position", "frozen"], rng=1)
    pulls.to_csv(tmp_path / "list.csv")
    sheet = pd.read_csv(tmp_path / "list.csv").assign(marker=pulls.key["id"] * 0.5)
    sheet.astype({"batch": float}).to_excel(tmp_path / "results.xlsx", index=False)
    merged = pulls.merge(wilms, pd.read_excel(tmp_path / "results.xlsx")[::-1])
    assert merged["marker"].equals((wilms["id"] * 0.5).where(design.sampled))


@pytest.mark.parametrize("returned", ["batch", "position", "tube", " Batch"])
def test_a_column_that_contradicts_the_codes_is_refused(wilms, design, returned):
    wilms = wilms.assign(tube="T" + wilms["id"].astype(str))
    pulls = tp.pull_list(design, 80, wilms, specimen="tube", rng=1)
    results = assay(pulls).rename(columns={returned.strip().lower(): returned})
    results = results[["code", returned, "marker"]]
    assert pulls.merge(wilms, results)["marker"].count() == len(results)
    with pytest.raises(ValueError, match=f"{returned!r} contradicts the list.*sorted"):
        pulls.merge(wilms, results.assign(code=np.sort(results["code"])))


def test_the_laboratory_may_have_its_own_labels_for_batches(wilms, pulls):
    results = assay(pulls).drop(columns="position")
    results["batch"] = ("Plate " + results["batch"].astype(str)).mask(results.index % 9 == 0)
    assert pulls.merge(wilms, results).equals(pulls.merge(wilms, assay(pulls)))
    with pytest.raises(ValueError, match="'batch' contradicts"):
        pulls.merge(wilms, results.assign(code=np.sort(results["code"])))


def test_the_laboratory_may_number_from_elsewhere(wilms, pulls):
    results = assay(pulls).assign(
        position=lambda d: d["position"] + 8, batch=lambda d: d["batch"] + 5
    )
    assert pulls.merge(wilms, results).equals(pulls.merge(wilms, assay(pulls)))
    with pytest.raises(ValueError, match="contradicts"):
        pulls.merge(wilms, results.assign(code=np.roll(results["code"], 1)))


@pytest.fixture
def repeated(wilms):
    """A list with repeated aliquots, its results, and which of them are not a subject's last."""
    design = tp.NestedCaseControl.draw(wilms, "time", "event", controls_per_case=2, id="id", rng=3)
    pulls = tp.pull_list(design, 6, rng=1)
    earlier = pulls.key.duplicated("id", keep="last")
    assert earlier.sum() > 50
    return pulls, assay(pulls).sort_index(), earlier


FAILURES = {
    "empty": lambda r, bad: r.assign(marker=r["marker"].mask(bad)),
    "no row": lambda r, bad: r[~bad],
    "comments": lambda r, bad: r.assign(
        marker=r["marker"].mask(bad),
        comment=bad.map({True: "QNS"}),
        action=bad.map({True: "rerun"}),
        error=bad.map({True: 12}),
    ),
    "a word for the value": lambda r, bad: r.assign(
        marker=r["marker"].astype(str).mask(bad, "QNS")
    ),
    "blank text": lambda r, bad: r.assign(marker=r["marker"].astype(object).mask(bad, " ")),
    "a flagged zero": lambda r, bad: r.assign(
        marker=r["marker"].mask(bad, 0), status=bad.map({True: "failed", False: "ok"})
    ),
}


@pytest.mark.parametrize("failure", FAILURES)
def test_a_failed_aliquot_never_displaces_a_good_one(wilms, repeated, failure):
    pulls, results, failed = repeated
    with pytest.warns(tp.BatchWarning) if failure == "a flagged zero" else nullcontext():
        merged = pulls.merge(wilms, FAILURES[failure](results, failed)).set_index("id")
    good = pulls.key[~failed].set_index("id")
    assert merged["marker"].count() == len(good)
    assert merged.loc[good.index, "marker"].tolist() == (good.index * 0.5).tolist()
    assert merged.loc[good.index, "batch"].tolist() == good["batch"].tolist()


def test_each_column_has_its_own_good_aliquot(wilms, repeated):
    pulls, results, earlier = repeated
    later = pulls.key.duplicated("id")
    results = results.assign(
        marker=results["marker"].mask(earlier),
        second=results["marker"].mask(later),
        genotype=pd.Series("AT", results.index).mask(later),
        limited=results["marker"].astype(str).mask(later, "<0.5").mask(earlier, "QNS"),
    )
    merged = pulls.merge(wilms, results).set_index("id").loc[pulls.key["id"]]
    assert (merged["marker"] == merged.index * 0.5).all()
    assert (merged["second"] == merged.index * 0.5).all()
    assert (merged["genotype"] == "AT").all()
    assert (merged["limited"][earlier.to_numpy()] == "<0.5").all()


def test_a_second_panel_is_merged_beside_the_first(wilms, repeated):
    pulls, results, _ = repeated
    first = pulls.merge(wilms, results)
    both = pulls.merge(first.drop(columns="batch"), results.rename(columns={"marker": "second"}))
    pd.testing.assert_frame_equal(both[first.columns], first)
    assert both["aliquots_of_second"].equals(first["aliquots_of_marker"])


def test_the_merged_frame_is_its_own(wilms, design, pulls):
    cohort, results = wilms.copy(), assay(pulls)
    cohort.attrs["source"] = "registry"
    merged = pulls.merge(cohort, results)
    before = merged.copy()
    cohort.loc[:, "age"] *= 12
    results.loc[:, "marker"] = 0.0
    pd.testing.assert_frame_equal(merged, before)
    assert merged.attrs == cohort.attrs


def test_the_key_keeps_both_the_codes_and_ids_that_are_called_code(wilms):
    design = tp.Stratified.draw(wilms.rename(columns={"id": "code"}), 50, id="code", rng=1)
    pulls = tp.pull_list(design, 20, rng=1)
    assert pulls.key["code"].equals(pulls.to_frame()["code"])
    assert sorted(pulls.key["subject_code"]) == wilms["id"][design.sampled].tolist()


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
    results = pulls.to_frame().assign(marker=1.0)
    with pytest.raises(ValueError, match="'batch' contradicts"):
        pulls.merge(cohort, results.assign(code=np.sort(results["code"])))
    for codes in (results["code"].str[1:].astype(int), results["code"].str.replace("S0", "S")):
        with pytest.raises(ValueError, match="'S085739277' without its S or its leading zeros"):
            pulls.merge(cohort, results.assign(code=codes))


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
    with pytest.raises(ValueError, match="data= is read only for"):
        tp.pull_list(design, 40, wilms)
    with pytest.raises(ValueError, match="may not show 'advanced'"):
        tp.pull_list(design, 40, wilms, specimen="advanced", case="advanced")
    with pytest.raises(ValueError, match="two columns of one name"):
        tp.pull_list(design, 40, wilms, specimen=[wilms["age"], wilms["age"] + 1])
