"""The calls that all mixed models share, for each kind of term, family and error; and those of genetic evaluations."""

import numpy as np
import pandas as pd

import hbcore as hb
from bench.calls import Fresh, lazily

_PLAIN = " ~ x + arm + (1 | g)"
_KINDS = {
    "smooth": {"formula": "y ~ arm + s(x) + s(east, by=arm) + (1 | g)"},
    "tensor": {"formula": "y ~ x + arm + te(east, north)"},
    "walk": {"formula": "y ~ x + arm + rw2(day)"},
    "series": {"formula": "count ~ x + arm + ar1(day)", "family": "poisson"},
    "areas": {"formula": "count ~ x + arm + bym2(area)", "family": "poisson"},
    "matern": {"formula": "y ~ x + arm + matern(east, north)"},
    "members": {"formula": "y ~ x + arm + (1 | mm(g, other))"},
    "structured": {"formula": "y ~ x + arm + ar1(0 + factor(visit) | g)"},
    "factors": {"formula": "y ~ x + arm + rr(0 + factor(visit) | g, d=1)"},
    "visits": {"formula": "y ~ x + arm", "residual": "us(visit | g)"},
    "serial": {"formula": "y" + _PLAIN, "ar1": ("visit", "g"), "variance_by": "arm"},
    "traits": {"formula": "cbind(y, second)" + _PLAIN},
    "tails": {"formula": "y" + _PLAIN, "family": "student_t"},
    "ordinal": {"formula": "grade" + _PLAIN, "family": "ordinal"},
    "categorical": {"formula": "grade" + _PLAIN, "family": "categorical"},
    "inflated": {"formula": "zeros" + _PLAIN, "family": "negative_binomial", "zero_inflation": "~ x"},
    "gamma": {"formula": "time" + _PLAIN, "family": "gamma", "dispersion": "~ arm"},
    "tweedie": {"formula": "amount" + _PLAIN, "family": "tweedie"},
    "beta": {"formula": "share" + _PLAIN, "family": "beta"},
    "censored": {"formula": "Surv(time, died)" + _PLAIN, "family": "weibull"},
}
_UNDEFINED = ("traits.anova", "traits.marginal_means", "categorical.predict_interval(new")


def _beside_predict(kind, uses):
    return [(call, f"{kind}.predict(frame)") for use in uses if not (call := f"{kind}.{use}").startswith(_UNDEFINED)]


def _study(n):
    """Five visits of each subject g, on n / 20 sites and days."""
    rng, (g, visit), m = np.random.default_rng(11), np.divmod(np.arange(n), 5), max(n // 20, 25)
    x, site, day = rng.normal(size=n), rng.integers(m, size=n), rng.integers(m, size=n)
    east, north = rng.uniform(0, 6, (2, m))[:, site]
    eta = np.sin(x) + rng.normal(0, 0.6, n)[g] + np.sin(east) * np.cos(north) / 2 + np.sin(9 * day / m) / 2
    y, count = eta + rng.standard_t(6, n), rng.poisson(np.exp(1 + eta / 2))
    ids = {"g": [f"subject {i}" for i in g], "other": [f"subject {i}" for i in rng.permutation(g)], "visit": visit}
    places = {"east": east, "north": north, "area": (m * east / 6).astype(int), "day": day}
    responses = {"y": y, "second": y / 2 + rng.normal(size=n), "count": count, "grade": np.digitize(y, [-1, 0, 1])}
    responses |= {"zeros": count * (rng.random(n) < 0.7), "time": rng.gamma(3, np.exp(eta)), "died": x < 1}
    responses |= {"amount": rng.gamma(rng.poisson(np.exp(eta / 2))), "share": rng.beta(4 * np.exp(eta / 2), 4)}
    graph = [(i, i + step) for i in range(m) for step in (1, 5) if i + step < m]
    return pd.DataFrame(ids | places | responses | {"x": x, "arm": rng.choice(list("abc"), n)}), graph


def _models(n):
    import polars as pl
    import pyarrow as pa

    frame, graph = _study(n)

    def model(kind, table=frame):
        return hb.MixedModel(data=table, **_KINDS[kind], relations={"area": graph} if kind == "areas" else None)

    tables = {"frame": frame, "polars": pl.from_pandas(frame), "arrow": pa.Table.from_pandas(frame), "row": frame[:1]}
    new = frame.assign(g="new " + frame["g"], east=frame["east"] + 0.01, day=frame["day"] + 3)[: n // 10]
    return model, tables | {"new": new, "model": model}


def kinds_of_fit(large):
    """300 rows or 20,000. Other tables are beside pandas, and the uses of a fit beside its own `predict`."""
    model, variables = _models(20_000 if large else 300)
    table = []
    for kind in _KINDS:
        variables[kind] = lazily(lambda kind=kind: model(kind).fit())
        table += [f"model({kind!r})", f"model({kind!r}).fit().tests()", f"{kind}.predict(frame)"]
        for other in "polars", "arrow":
            table += [(f"model({kind!r}, {other})", f"model({kind!r})")]
            table += [(f"{kind}.predict({other})", f"{kind}.predict(frame)")]
        uses = ["summary()", "predict(row)", "predict(new)", "predict_interval(frame)", "predict_interval(row)"]
        uses += ["predict_interval(new, kind='observation', rng=1)", "simulate(10, rng=1)", "anova()"]
        uses += ["residuals('quantile', rng=1)", "marginal_means('arm').pairs()", "confint(method='wald')"]
        table += _beside_predict(kind, uses)
        table.append((f"{kind}.save('fit.hb'), hb.load('fit.hb')", f"{kind}.predict(frame)"))
    own = ["smooth.smooths()", "smooth.curve('s(x)')", "tensor.smooths()", "factors.loadings('g'), factors.scores('g')"]
    own += [
        "tails.row_weights",
        "serial.ranking('g')",
        "serial.coef",
        "ordinal.thresholds_se",
        "areas.field_parameters",
    ]
    return variables, [*table, *own, "structured.refit_many(structured.simulate(5, rng=1).T)"]


def kinds_of_posterior(large):
    """400 draws, given 150 rows or 1,500. Each use of them is beside `predict`."""
    model, variables = _models(1500 if large else 150)
    variables["sample"] = sample = lambda kind: model(kind).sample(200, warmup=200, chains=2, rng=1, progress=False)
    table = []
    for kind in _KINDS:
        variables[kind] = lazily(lambda kind=kind: sample(kind))
        uses = ["summary()", "predict(row)", "predict_interval(frame)", "simulate(10, rng=1)", "log_likelihood()"]
        uses += ["predict_interval(new, kind='observation', rng=1)", "loo()", "marginal_means('arm').pairs()"]
        table += [f"{kind}.predict(frame)", *_beside_predict(kind, uses)]
    more = variables["frame"][:20].assign(g=lambda rows: "new " + rows["g"])
    table += [(f"{kind}.update(more, rng=1, progress=False)", f"sample({kind!r})") for kind in ("smooth", "ordinal")]
    return variables | {"more": more}, table


def evaluations(large):
    """300 or 20,000 animals, of which 100 or 1,000 have 200 or 2,000 markers."""
    herd = hb.datasets.simulate_herd(20_000 if large else 300, n_herds=8, lactations=2, genetic_correlation=0.5, rng=2)
    pedigree, records, (n, m) = herd.pedigree, herd.records, (1000, 2000) if large else (100, 200)
    ids, markers = pedigree.ids[-n:], np.random.default_rng(1).integers(3, size=(n, m), dtype=np.int8)

    def model(rows=records, response="milk", relation=pedigree):
        return hb.MixedModel(f"{response} ~ diet + (1 | animal) + (1 | herd)", rows, relations={"animal": relation})

    parents = pedigree.to_frame().fillna({"sire": "bulls", "dam": "cows"})
    variables = {"pedigree": pedigree, "ids": ids, "markers": markers, "model": model, "fit": Fresh(model().fit)}
    variables |= {"earlier": lazily(model(records[: len(records) * 4 // 5]).fit), "parents": parents}
    variables |= {"genomic": Fresh(lambda: hb.GenomicRelationship(markers, ids))}
    variables["typed"] = records[records["animal"].astype(str).isin(ids)]
    variables["given"] = {"sd_animal": 3, "sd_herd": 2, "sigma": 4}
    return variables, [
        "hb.datasets.simulate_herd(len(pedigree), rng=1)",
        "model().fit()",
        "model().fit(given=given)",
        "fit.heritability(), fit.repeatability()",
        "fit.breeding_values()",
        "fit.validation(earlier)",
        "fit.single_step(genomic, blend=0.05, tune=True)",
        "model(typed, 'cbind(milk, fat)').fit().genetic_correlations()",
        "model(typed, relation=genomic).fit().marker_effects()",
        "model(typed, relation=hb.BayesC(genomic)).sample(100, warmup=100, rng=1, progress=False).inclusion()",
        "model(typed, relation=hb.BayesR(genomic)).sample(100, warmup=100, rng=1, progress=False)",
        "genomic.dominance().to_frame()",
        "genomic.epistasis().to_frame()",
        "genomic.predict(markers, np.ones(markers.shape[1]), ids)",
        "pedigree.dominance(ids)",
        "pedigree.with_founders(['a', 'b'])",
        "hb.Pedigree(parents, groups=['bulls', 'cows']).group_shares()",
    ]
