"""Saved designs and fits of every kind, beside the numbers that they gave when saved.

`python -m tests.storage.archive` writes the archive of a new format version. An archive that was
released is never written again.
"""

import json
import tempfile
import warnings
import zipfile
from pathlib import Path

import numpy as np

import twophase as tp
from tests.matrix.cells import DESIGNS, MODELS, SURVIVAL, documented_cells, make_study
from tests.storage.readings import design_numbers, fit_numbers
from tests.storage.supplement import add_supplement
from twophase._storage.schema import FORMAT_VERSION

HERE = Path(__file__).parent
RICH = "Surv(time, event) ~ bs(x, df=4) + center(z) * C(high, Sum) + offset(z / 10) + strata(site)"


def make_contents():
    rng = np.random.default_rng(1)
    whole = make_study(600, rng)
    designs = {name: draw(whole, rng) for name, draw in DESIGNS.items()}
    allowed, fits = documented_cells(), {}
    for name, analysis in MODELS.items():
        design = next(designs[kind] for kind in DESIGNS if name in allowed[kind])
        fits[name] = analysis(whole.under(design))
    fits["rich formula"] = tp.CoxPH.from_formula(RICH, whole.data).fit()
    model = tp.CoxPH.from_formula(SURVIVAL, whole.data, designs["CaseCohort"])
    fits["bootstrap"] = model.fit("bootstrap", replicates=20, rng=1)
    return whole.data, designs, fits


def write():
    data, designs, fits = make_contents()
    numbers = {}
    target = HERE / f"version-{FORMAT_VERSION}.zip"
    with (
        tempfile.TemporaryDirectory() as folder,
        zipfile.ZipFile(target, "x", zipfile.ZIP_LZMA) as archive,
    ):
        for suffix, items, describe in [
            ("json", designs, design_numbers),
            ("pickle", fits, fit_numbers),
        ]:
            for name, item in items.items():
                path = Path(folder, f"{name}.{suffix}")
                item.save(path)
                archive.write(path, path.name)
                numbers[path.name] = describe(item)
        archive.writestr("cohort.csv", data.to_csv(index=False))
        archive.writestr("numbers", json.dumps(numbers))
        add_supplement(archive)


if __name__ == "__main__":
    warnings.simplefilter("ignore", tp.TwoPhaseWarning)
    write()
