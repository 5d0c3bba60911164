"""The numbers that are read from saved files.

Released archives hold the results of these functions by name, so add to them and never change one.
Nothing here may come from the other tests, whose choice of fits changes.
"""

import json
import pickle
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import twophase as tp

TIMES = [2.0, 4.0]
# In the last row x and z are both positive, which tells a sum of comparisons from their union.
PROFILES = pd.DataFrame(
    {"x": [-0.5, 0.5, 1.0], "z": [-1.0, -0.5, 0.8], "high": [0, 0, 1], "visit": [0, 1, 2]}
).assign(site=["north", "south", "north"], centre=[0, 1, 2], age=[50.0, 55.0, 60.0])
INTERVAL = ["se", "lower", "upper"]


# Saved fits name the next three, as a user's would name their own code.
def capped(x):
    return np.minimum(x, 0.8)


def mean_of_x(params, rows):
    return [rows["x"] - params["mean"], (rows["x"] - params["mean"]) ** 2 - params["variance"]]


class Exponential(tp.RegressionModel):
    outcome_kind = "survival"

    def score_rows(self, params, linear):
        return self.exog * (self.status - np.exp(linear) * self.endog)[:, None]

    def risk(self, params, linear, time):
        return -np.expm1(-np.exp(linear) * time)


def load(file):
    """Open a member of an archive as its user would."""
    if file.suffix == ".pickle":
        return pickle.loads(file.read_bytes())
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, file.name)
        path.write_bytes(file.read_bytes())
        return (tp.load_pull_list if file.name == "pull list.json" else tp.load_design)(path)


def undecoded(file):
    """Return a member's document, as it was written."""

    class Undecoded(pickle.Unpickler):
        def find_class(self, module, name):
            return dict if module == "twophase" else super().find_class(module, name)

    with file.open("rb") as stream:
        return Undecoded(stream).load() if file.suffix == ".pickle" else json.load(stream)


def classes_in(file):
    """Return the tags, or in format 1 the names of the classes, that a member holds."""

    def walk(node):
        if isinstance(node, dict):
            yield from (node[key] for key in ("class", "record") if key in node)
        if isinstance(node, (dict, list)):
            for item in node.values() if isinstance(node, dict) else node:
                yield from walk(item)

    return set(walk(undecoded(file)))


def design_numbers(design):
    influence = np.sin(np.arange(design.sample_size))
    by_weights = not isinstance(design, tp.ResidualExtremes)
    variances = np.ravel(design.covariance_by_phase(influence)) if by_weights else []
    return [design.probabilities @ np.arange(len(design.sampled)), *variances]


def weights_and_variances(design):
    influence = np.sin(np.arange(design.sample_size))
    return [design.sample_weights @ influence, *np.ravel(design.covariance_by_phase(influence))]


def fit_numbers(fit):
    table = np.array([fit.params, fit.bse])
    if hasattr(fit, "absolute_risk"):
        risk = fit.absolute_risk({"x": 0.0, "z": 0.0, "site": "north", "high": 0}, 4.0)
        table = np.hstack([table, risk[["risk", "se"]].to_numpy().T])
    new = {"x": 0.5, "z": -0.5, "visit": 1, "site": "north", "high": 0}
    return [*table.ravel(), *fit.predict(new)]


def joint_test(fit):
    test = fit.wald_test(np.eye(len(fit.params))[-2:])
    return [test.statistic, test.pvalue]


def contrast(fit):
    test = fit.t_test(np.ones(len(fit.params)))
    return np.hstack([np.ravel(part) for part in (test.effect, test.pvalue, test.conf_int())])


def risks(fit, **options):
    return fit.absolute_risk(PROFILES, TIMES, **options)[["risk", *INTERVAL]]


def measured(*measures):
    return [[each.estimate, each.bse, *each.conf_int(), *each.conf_int(0.2)] for each in measures]


def columns(table, names):
    return table[names.split()]


OF_FITS = {
    "estimates": lambda fit: [fit.params, fit.bse],
    "covariance": lambda fit: fit.cov_params(),
    "intervals": lambda fit: [fit.conf_int(), fit.conf_int(0.2)],
    "p-values": lambda fit: fit.pvalues,
    "joint test": joint_test,
    "contrast": contrast,
    "predictions": lambda fit: fit.predict(PROFILES),
    "risks": risks,
    "risks alone": lambda fit: fit.absolute_risk(PROFILES, TIMES, intervals=False)["risk"],
    "hazards": lambda fit: fit.cumulative_hazard(PROFILES, TIMES)[["hazard", *INTERVAL]],
    "proportional hazards": lambda fit: columns(
        fit.test_proportional_hazards(), "statistic df pvalue"
    ),
    "prediction limits": lambda fit: fit.get_prediction(PROFILES).conf_int(),
    "own risks": lambda fit: fit.predict_risk(PROFILES, TIMES[0]),
    "marginal effects": lambda fit: fit.get_margeff().summary_frame().iloc[:, :6],
}
OF_OTHERS = {
    "design": weights_and_variances,
    "competing risks": lambda fits: risks(fits[0], competing=fits[1]),
    "measure": measured,
    "measures": lambda table: measured(*(table[name] for name in table)),
    "evaluation's curves": lambda evaluation: measured(
        evaluation.roc().tpr(0.1),
        evaluation.calibration(groups=3).observed,
        evaluation.decision_curve().net_benefit(0.1),
    ),
    "added terms": lambda added: [added.test.statistic, added.test.df, added.test.pvalue],
    "differences": lambda added: columns(added.to_frame(), "estimate pvalue"),
    "roc": lambda curve: measured(curve.auc, curve.tpr(0.2)),
    "calibration": lambda curve: measured(curve.observed_to_expected, curve.observed, curve.slope),
    "net benefit": lambda curve: measured(curve.net_benefit(0.1)),
    "survival": lambda curves: curves.to_frame(TIMES)[["survival", *INTERVAL]],
    "incidence": lambda curves: curves.to_frame(TIMES)[["risk", *INTERVAL]],
    "characteristics": lambda table: columns(table.to_frame(), "estimate se"),
    "simulation": lambda simulation: columns(simulation.to_frame(), "bias sd mean_se coverage"),
    "comparison": lambda comparison: columns(comparison.to_frame(), "assays se power"),
    "pull list": lambda pulls: columns(pulls.key, "id batch position"),
}


def read(item, reading):
    return np.asarray((OF_FITS | OF_OTHERS)[reading](item), dtype=float).ravel()
