"""Fits whose formulas have changed in meaning since version 0.1.0. That version wrote the files, by running this."""

import datetime
import json
from pathlib import Path

import numpy as np
import pandas as pd

import hbcore as hb

HERE = Path(__file__).parent


def table():
    generator, k = np.random.default_rng(0), np.arange(60)
    day = pd.date_range("2021-03-01", periods=6, freq="7D", tz="Europe/Berlin")[k % 6]
    data = pd.DataFrame({"y": generator.normal(size=60), "day": day, "id": [b"id%d" % i for i in k // 6]})
    data["x"], data["f"] = generator.choice([0.15, 0.35, 0.7], 60), generator.choice(list("abcd"), 60)
    data["start"] = [datetime.time(hour) for hour in generator.choice([8, 9, 14], 60)]
    data["month"] = pd.period_range("2020-01", periods=3, freq="M")[generator.integers(3, size=60)]
    return data


def figures(fit):
    return [fit.loglik, fit.phi, *fit.predict(table())]


if __name__ == "__main__":
    formula = "y ~ day + round(x, 1) + C(f, contr.treatment, 2) + start + month + (1 | id)"
    models = {
        "rows": hb.MixedModel(formula, table(), ar1=("day", "id")),
        "chunks": hb.MixedModel(f"{formula} + (1 | day)", iter([table()[:45], table()[45:]])),
    }
    for name, model in models.items():
        model.fit().save(HERE / f"{name}.hb")
    hb.CrossProducts(formula).update(table()[:45]).save(HERE / "sums.hb")
    found = {name: figures(model.fit()) for name, model in models.items()}
    found["sums"] = hb.MixedModel(formula, table()).fit().fixed.to_dict()
    (HERE / "figures.json").write_text(json.dumps(found) + "\n")
