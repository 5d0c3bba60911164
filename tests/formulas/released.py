"""Write version-1.pickle: fits whose formulas the first release read in its own way.

Run it once, with that release imported, as ``python released.py`` in this folder.
"""

import pickle

import pandas as pd

import twophase as tp

FORMULAS = [
    "Surv(time, (event == 1) & time < 200) ~ x",
    "Surv(time, event) ~ I(count > 2 & (stage == 4))",
    "Surv(time, event) ~ I((age > 50) + (stage > 2)) + I(treated * (x > 0))",
    "Surv(time, event) ~ scale(age) + center(x) * standardize(z)",
    "Surv(time, event) ~ I((age - age.mean()) / np.std(age)) + I(x > x.quantile(0.3))",
    "Surv(time, event) ~ I(np.max([x, z], axis=0) - center(age).max()) + poly(x - x.min(), 2)",
    "Surv(time, event) ~ bs(age, df=5) + cr(x, df=3) + factor(site, Treatment('west'))",
    "Surv(time, event) ~ x %in% sex + I(abs(z)) + C(stage, levels=[4, 3, 2, 1])",
    "Surv(time, event) ~ x:z + x:C(stage)",
    # These placed a row among the others.
    "Surv(time, event) ~ pd.qcut(age, 3) + scale(x)",
    "Surv(time, event) ~ pd.cut(age, 2, labels=False) + I(x.rank())",
    "Surv(time, event) ~ I(age / np.ptp(age))",
    "Surv(time, event) ~ I(age / tumor.size)",
    "Surv(time, event) ~ pd.get_dummies(stage, drop_first=True)",
]

if __name__ == "__main__":
    data = pd.read_csv("reference.csv")
    design = tp.CaseCohort.draw(data, "smoker", size=100, rng=1)
    saved = {}
    for formula in FORMULAS:
        fit = tp.CoxPH.from_formula(formula, data, design).fit()
        numbers = [fit.params.tolist(), fit.predict(data.iloc[design.sample]).tolist()]
        fit.remove_data()
        saved[formula] = pickle.dumps(fit, protocol=4), *numbers
    with open("version-1.pickle", "wb") as file:
        pickle.dump((design.sample.tolist(), saved), file, protocol=4)
