import json
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import twophase as tp
from tests.planning.toy import first_ten, normal_cohort, sample_mean, sometimes_fails

pytestmark = pytest.mark.filterwarnings("ignore:Some replicates failed")
FIXTURE = Path(__file__).with_name(
    "checkpoint_v1.jsonl"
)  # written by release 0.1; never regenerate it

KILLED_HALFWAY = """
import itertools, os, signal, sys
import twophase as tp
from tests.planning.toy import normal_cohort, sample_mean, sometimes_fails

calls = itertools.count()

def make_cohort(rng):
    if next(calls) == 15:
        os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
    return normal_cohort(rng)

analyses = {"all": sample_mean, "some": sometimes_fails}
tp.simulate(make_cohort, analyses, replicates=30, rng=1, checkpoint=sys.argv[1])
"""


def run(path, cohort=normal_cohort, **options):
    defaults = {
        "analyses": {"all": sample_mean, "some": sometimes_fails},
        "replicates": 30,
        "rng": 1,
    }
    return tp.simulate(cohort, **defaults | options, checkpoint=path, progress=False)


def assert_same(first, second):
    pd.testing.assert_frame_equal(first.estimates, second.estimates, check_exact=True)
    pd.testing.assert_frame_equal(first.failures, second.failures)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.jsonl"


def test_a_killed_run_resumes_to_the_same_numbers(path):
    killed = subprocess.run(
        [sys.executable, "-c", KILLED_HALFWAY, path],
        cwd=Path(__file__).parents[2],
        capture_output=True,
    )
    assert killed.returncode
    assert len(path.read_bytes().splitlines()) == 1 + 15, killed.stderr
    made = []
    resumed = run(path, lambda rng: made.append(1) or normal_cohort(rng))
    assert len(made) == 15 + 2  # the rest, and the two that are redone as a check
    assert_same(resumed, run(None))


@pytest.mark.parametrize("lost", [1, 40, 700])
def test_a_line_that_was_cut_short_is_redone(path, lost):
    whole = run(path)
    content = path.read_bytes()
    path.write_bytes(content[:-lost])
    assert_same(run(path), whole)
    assert path.read_bytes() == content


def test_more_or_fewer_replicates_equal_a_fresh_run(path):
    run(path, replicates=10)
    assert_same(run(path), run(None))
    assert_same(run(path, replicates=5), run(None, replicates=5))
    assert len(path.read_bytes().splitlines()) == 31


def test_an_unseeded_run_resumes_with_its_own_seed(path):
    path.touch()
    assert_same(run(path, rng=None), run(path, rng=None))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"rng": 2}, "differ in rng"),
        ({"alpha": 0.1}, "differ in alpha"),
        ({"analyses": {"all": sample_mean}}, "differ in analyses"),
        (
            {"analyses": {"all": first_ten, "some": sometimes_fails}},
            "'all' now gives other numbers",
        ),
        ({"cohort": partial(normal_cohort, mean=0.41)}, "now gives other numbers"),
    ],
)
def test_other_settings_are_refused(path, options, reason):
    run(path, replicates=5)
    content = path.read_bytes()
    with pytest.raises(ValueError, match=f"other settings.*{reason}"):
        run(path, **options)
    assert path.read_bytes() == content


def test_another_real_cohort_is_refused(path):
    cohort = normal_cohort(np.random.default_rng(0))
    assert_same(run(path, cohort), run(path, cohort))
    with pytest.raises(ValueError, match="differ in data"):
        run(path, cohort.assign(y=cohort["y"].mask(cohort.index == 3, 0.0)))


def test_a_file_that_is_not_a_checkpoint_is_left_alone(path):
    path.write_text("id,age\n1,50\n")
    with pytest.raises(ValueError, match="is not a checkpoint"):
        run(path)
    assert path.read_text() == "id,age\n1,50\n"


def test_damage_and_later_versions_are_refused(path):
    run(path)
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join([*lines[:3], "oops\n", *lines[4:]]))
    with pytest.raises(ValueError, match="damaged at line 4"):
        run(path)
    path.write_text("".join(lines).replace('"version":1', '"version":99'))
    with pytest.raises(ValueError, match="Upgrade twophase"):
        run(path)


def test_lines_repeated_by_two_runs_at_once_count_once(path):
    whole = run(path)
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join([*lines[:9], *lines[5:12]]))
    assert_same(run(path), whole)


def unusual(cohort, rng):
    mean = cohort["y"].mean()
    return {
        "bare": mean,
        "withheld": np.nan if mean > 0.4 else mean,
        "fit": sample_mean(cohort, rng),
    }


def test_the_first_format_still_resumes(path):
    analyses = {"some": sometimes_fails, "unusual": unusual}
    shutil.copy(FIXTURE, path)
    resumed, fresh = (run(file, analyses=analyses, replicates=12) for file in (path, None))
    pd.testing.assert_frame_equal(resumed.estimates, fresh.estimates)
    assert path.read_bytes().startswith(FIXTURE.read_bytes())
    for line in path.read_text().splitlines():
        json.loads(line, parse_constant=pytest.fail)
