"""Mixed models: their input, their results and their relations."""

import subprocess
import sys

import numpy as np
import pandas as pd

import hbcore as hb
from bench.calls import Fresh
from bench.runner import ROOT

_FORMULA = "y ~ x + arm + (x | pupil) + (1 | rater)"


def _trial(rows, pupils, raters):
    rng = np.random.default_rng(7)
    pupil, rater, x = rng.integers(pupils, size=rows), rng.integers(raters, size=rows), rng.normal(size=rows)
    eta = x / 3 + rng.normal(0, 0.7, pupils)[pupil] + rng.normal(0, 0.4, pupils)[pupil] * x
    eta += rng.normal(0, 0.5, raters)[rater]
    columns = {"y": eta + rng.normal(size=rows), "passed": 1 * (rng.logistic(size=rows) < eta), "x": x}
    return pd.DataFrame(columns | {"arm": rng.choice(list("abcd"), rows), "pupil": pupil, "rater": rater})


def _undiagnosed(post):
    return Fresh(lambda: post._diagnosed.clear() or post._means.clear() or post)


def _python(statement):
    subprocess.run([sys.executable, "-c", statement], check=True, cwd=ROOT)


def startup(large):
    """A new process, beside one that imports only the packages that the job needs."""
    data = "d = {'y': [1.0, 2, 4, 3, 7, 9], 'g': [0, 0, 1, 1, 2, 2]}"
    jobs = {
        "": "numpy",
        "hb.Normal(0, 1).logpdf(1)": "numpy",
        "hb.GIG(1, 2, 3).rvs(5, rng=1)": "numpy",
        "hb.Poisson(3).cdf(2)": "scipy.special",
        "hb.conjugate.BetaBinomial(1, 1).update(1).log_evidence": "scipy.special",
        "hb.StateSpace(transition=1, observation=1, state_cov=1, obs_cov=1).filter([1, 2])": "scipy.linalg",
        "hb.Pedigree([3], [1], [2]).inbreeding": "pandas",
        f"{data}; str(hb.MixedModel('y ~ (1 | g)', d).fit())": "scipy.linalg",
        f"{data}; str(hb.MixedModel('y ~ (1 | g)', d).sample(rng=1))": "scipy.linalg, scipy.special",
        f"{data}; hb.MixedModel('y ~ (1 | g)', d).fit().tests()": "scipy.linalg, scipy.special, pandas",
        "h = hb.Hierarchy(); h.observe('y', hb.Normal(h.add('m', hb.Normal())), 1); h.sample(rng=1)": "scipy.linalg",
    }
    table = [(f"python({'import hbcore as hb; ' + job!r})", f"python('import {needs}')") for job, needs in jobs.items()]
    return {"python": _python}, [] if large else table


def tables(large):
    """Building a model from 200 or 500,000 rows, beside encoding its text column with pandas."""
    import polars as pl
    import pyarrow as pa

    frame = _trial(500_000, 100_000, 50) if large else _trial(200, 25, 8)
    text = frame.assign(pupil="pupil " + frame["pupil"].astype(str))
    kinds = {
        "integers": frame,
        "long_integers": frame.assign(pupil=frame["pupil"] * 7919**3),
        "floats": frame.assign(pupil=frame["pupil"] * 1.0),
        "text": text,
        "objects": text.astype({"pupil": object, "arm": object}),
        "categories": text.astype({"pupil": "category", "arm": "category"}),
        "dates": frame.assign(pupil=pd.to_datetime(frame["pupil"], unit="h")),
        "nullable": text.convert_dtypes(),
        "gaps": text.mask(np.random.default_rng(1).random(text.shape) < 0.02),
        "wide": pd.concat([text, pd.DataFrame(np.zeros((len(text), 300), np.int8)).add_prefix("unused")], axis=1),
        "polars": pl.from_pandas(text),
        "polars_categories": pl.from_pandas(text).cast({"pupil": pl.Categorical}),
        "arrow": pa.Table.from_pandas(text),
        "arrays": {name: np.array(column.tolist()) for name, column in text.items()},
        "lists": text.to_dict("list"),
    }
    formulas = [
        "y ~ x + (1 | pupil:arm)",
        "y ~ x + (1 | rater/pupil)",
        "y ~ poly(x, 3) * arm + (1 | pupil)",
        "y ~ bs(x, df=6) + ns(passed + x, df=3) + (1 | pupil)",
        "y ~ scale(x) + log(x^2) + (arm || rater)",
    ]
    calls = [f"hb.MixedModel(formula, {kind})" for kind in kinds] + [f"hb.MixedModel({f!r}, text)" for f in formulas]
    calls += [f"hb.CrossProducts(formula).update({kind})" for kind in ("text", "polars", "arrow")]
    calls.append("(sums := hb.CrossProducts(formula).update(text)).merge(sums).model()")
    return kinds | {"formula": _FORMULA}, [(call, "pd.factorize(text['pupil'], sort=True)") for call in calls]


def fixed_factors(large):
    """A fixed factor of 20 levels in 400 rows, or 1,000 in 30,000, beside X'X for its dense indicators."""
    frame = _trial(30_000, 500, 1000) if large else _trial(400, 25, 20)
    formula = "y ~ x + factor(rater) + (1 | pupil)"
    model = hb.MixedModel(formula, frame)
    variables = {"formula": formula, "frame": frame, "model": model, "fit": Fresh(model.fit), "row": frame[:1]}
    return variables, [
        ("hb.MixedModel(formula, frame)", "(X := pd.get_dummies(frame['rater']).to_numpy(float)).T @ X"),
        "hb.MixedModel(formula + ' + factor(rater %/% 10)', frame)",
        "model.fit()",
        "str(fit)",
        "fit.random_se",
        "fit.predict(frame)",
        "fit.predict(row)",
        "fit.predict_interval(frame)",
        "fit.tests()",
        "fit.anova()",
        "fit.marginal_means('rater', at={'rater': range(20)}).table",
    ]


def fits(large):
    """A fit of 200 rows, or of 200,000 on 20,000 by 100 crossed levels. Predictions are beside pandas look-ups."""
    import polars as pl
    import pyarrow as pa

    frame = _trial(200_000, 20_000, 100) if large else _trial(200, 25, 8)
    frame["pupil"] = "pupil " + frame["pupil"].astype(str)
    model = hb.MixedModel(_FORMULA, frame)
    fitted, simpler = model.fit(), hb.MixedModel("y ~ x + arm + (1 | pupil)", frame).fit()

    def look_up(rows):
        arms = pd.Series([0, *fitted.fixed[2:]], list("abcd"))
        pupils, raters = (fitted.random[name].reindex(rows[name]).to_numpy() for name in ("pupil", "rater"))
        slopes = fitted.fixed["x"] + pupils[:, 1]
        return fitted.fixed["Intercept"] + rows["arm"].map(arms) + pupils[:, 0] + slopes * rows["x"] + raters[:, 0]

    variables = {"frame": frame, "row": frame[:1], "model": model, "fit": Fresh(model.fit), "simpler": simpler}
    variables |= {"polars": pl.from_pandas(frame), "arrow": pa.Table.from_pandas(frame)}
    fitted.save("fit.hb")
    frame.to_parquet("fit.parquet")
    variables |= {"fitted": fitted, "look_up": look_up, "record": frame[:1].to_dict("list")}
    return variables, [
        "model.fit()",
        "str(model)",
        "model.priors",
        "str(fit)",
        "fit.fixed, fit.se, fit.vcov, fit.cov",
        "fit.random",
        "fit.random_se",
        "fit.components",
        "fitted.refit(frame['y'])",
        ("fitted.predict()", "look_up(frame)"),
        ("fitted.predict(frame)", "look_up(frame)"),
        ("fitted.predict(row)", "look_up(row)"),
        ("fitted.predict(record)", "look_up(row)"),
        "fit.predict_interval(frame)",
        ("fitted.predict(polars)", "look_up(frame)"),
        ("fitted.predict(arrow)", "look_up(frame)"),
        "fitted.predict_interval(row)",
        "hb.MixedModel('y ~ x + (1 | pupil/arm)', frame).fit().predict_interval(frame)",
        "fitted.residuals()",
        ("fitted.simulate(20, rng=1)", "np.random.default_rng(1).normal(size=(20, len(frame)))"),
        "fitted.predictive_check(n=20, rng=1)",
        "fit.tests()",
        "simpler.tests('kenward_roger')",
        "fit.anova()",
        "fit.contrast({'x': 1})",
        "fit.marginal_means('arm').table",
        "fit.marginal_means('arm').pairs()",
        "fit.confint(method='wald')",
        "fit.confint('sigma')",
        "fit.confint()",
        "fit.icc(), fit.r2()",
        "hb.compare(a=simpler, b=fit)",
        ("fitted.save('fit.hb')", "frame.to_parquet('fit.parquet')"),
        ("hb.load('fit.hb')", "pd.read_parquet('fit.parquet')"),
    ]


def reports(large):
    """Fits of 200 rows, or of 50,000 on 2,000 pupils in 100 schools. Each call is beside the fit itself."""
    frame = _trial(50_000, 2000, 100) if large else _trial(200, 25, 8)
    frame = frame.assign(school=frame["pupil"] % (100 if large else 8), w=np.exp(frame["rater"] % 3))
    frame = frame.assign(count=np.random.default_rng(1).poisson(np.exp(frame["y"] / 3)), se=frame["w"] / 4)
    formula, studies = "y ~ x + arm + (x | pupil)", frame[: 2000 if large else 20].reset_index()
    binary = {"formula": "passed ~ x + arm + (1 | pupil)", "data": frame, "family": "binomial"}
    survey = {"sampling_weights": "w", "sampling_clusters": "school"}
    options = {
        "normal": {"formula": formula, "data": frame},
        "binary": binary,
        "counts": {"formula": "count ~ x + arm", "data": frame, "family": "poisson"},
        "meta": {"formula": "y ~ x + (1 | index)", "data": studies, "known_se": "se"},
    }
    models = {name: hb.MixedModel(**own) for name, own in options.items()}
    variables = {name: Fresh(model.fit) for name, model in models.items()}
    variables |= {"frame": frame, "formula": formula, "options": options, "survey": survey, "models": models}
    variables["post"] = hb.MixedModel(**binary | {"data": frame[:5000]}).sample(rng=1, progress=False)
    variables["census"] = frame[:10_000]
    variables["given"] = {"beta": [0, 0.1, 0, 0, 0], "sigma": 1, "var_pupil": np.eye(2)}
    calls = ["marginal_means('arm').pairs()", "slopes('x').table", "average_predictions('arm').table"]
    calls += ["average_effects()", "tests(cluster=frame['school'])", "anova(cluster=frame['school'])", "tidy()"]
    calls += ["residuals('quantile', rng=1)", "influence(frame['school'])", "cross_validate(frame['school'], rng=1)"]
    table = []
    for name in "normal", "binary", "counts":
        table += [(f"{name}.{call}", f"models[{name!r}].fit()") for call in calls]
        table.append(tuple(f"hb.MixedModel(**options[{name!r}]{more}).fit().se" for more in (", **survey", "")))
    return variables, [
        *table,
        ("counts.check_counts(rng=1)", "models['counts'].fit()"),
        ("meta.heterogeneity()", "models['meta'].fit()"),
        ("hb.power(formula, frame, given=given, replicates=20, rng=1)", "[models['normal'].fit() for _ in range(20)]"),
        ("hb.simulate(formula, frame, given=given, n=20, rng=1)", "models['normal'].fit()"),
        ("normal.confint(method='bootstrap', replicates=50, rng=1)", "[models['normal'].fit() for _ in range(50)]"),
        ("post.poststratify(census, 'w', 'arm', rng=1).table", "post.predict(census)"),
        ("post.average_effects()", "post.predict()"),
        ("post.tidy()", "post.summary()"),
    ]


def posteriors(large):
    """4,000 draws of a model of 200 rows, or of 10,000 on 1,000 by 50 crossed levels."""
    import arviz

    frame = _trial(10_000, 1000, 50) if large else _trial(200, 25, 8)
    model = hb.MixedModel(_FORMULA, frame)
    post = model.sample(rng=1, progress=False)
    binary = hb.MixedModel("passed ~ x + (1 | pupil)", frame, family="binomial")
    variables = {"frame": frame, "row": frame[:1], "model": model, "post": _undiagnosed(post), "arviz": arviz}
    variables |= {"binary": binary.sample(rng=1, progress=False), "binary_fit": binary.fit()}
    post.save("post.hb")
    np.savez("post.npz", **{name: post[name] for name in post})
    variables["exported"] = post.to_arviz("beta")
    variables |= {"u": post["u_pupil"], "each": np.ones((4000, len(frame))), "raters": post.to_arviz("u_rater")}
    return variables, [
        "model.sample(rng=1, progress=False)",
        "str(post)",
        ("post.summary('beta')", "arviz.summary(exported)"),
        ("post.summary('u_rater')", "arviz.summary(raters)"),
        "post.summary('u_pupil')",
        ("hb.r_hat(post['u_rater'])", "arviz.rhat(raters)"),
        ("hb.ess_bulk(post['u_rater'])", "arviz.ess(raters)"),
        ("hb.diagnose(post['u_rater'])", "arviz.summary(raters, kind='diagnostics')"),
        ("hb.ess_tail(post['u_rater']), hb.mcse(post['u_rater'])", "arviz.ess(raters, method='tail')"),
        ("post.sd('u_pupil')", "u.std(axis=(0, 1))"),
        "post.predict(frame)",
        "post.predict(row)",
        ("post.overall_effects()", "each + 1"),
        "post.predict_interval(frame)",
        "post.predict_interval(row)",
        "post.predict_interval(frame, kind='observation', rng=1)",
        "post.simulate(100, rng=1)",
        "post.residuals()",
        "post.predictive_check(rng=1)",
        ("post.log_likelihood()", "-0.5 * (each - 1) ** 2"),
        "post.loo()",
        ("post.to_arviz()", "u.copy()"),
        "post.log_evidence(rng=1)",
        ("post.save('post.hb')", "np.savez('post.npz', **{name: post[name] for name in post})"),
        ("hb.load('post.hb')", "dict(np.load('post.npz'))"),
        "post.extend(100)",
        ("binary.predict(frame)", "scipy.special.expit(each).mean(axis=0)"),
        "binary.predict(row)",
        "binary.log_likelihood()",
        "binary_fit.predict_interval(frame)",
    ]


def relations(large):
    """100 or 200,000 animals, of which 50 or 2,000 have 200 or 10,000 markers."""
    herd = hb.datasets.simulate_herd(200_000 if large else 100, rng=2)
    table = herd.pedigree.to_frame()
    table.to_csv("numbers.csv", index=False)
    ("NL" + table).to_csv("text.csv", index=False)
    n, m = (2000, 10_000) if large else (50, 200)
    ids = herd.pedigree.ids[-n:]
    markers = np.random.default_rng(1).integers(3, size=(n, m), dtype=np.int8)
    genomic = hb.GenomicRelationship(markers, ids)
    variables = {"table": table, "ids": ids, "markers": markers, "floats": markers * 1.0, "kinship": genomic.to_frame()}
    variables |= {"pedigree": Fresh(lambda: hb.Pedigree.read("numbers.csv")), "genomic": genomic, "herd": herd}
    variables["edges"] = [(i, (i + step) % len(table)) for i in range(len(table)) for step in (1, 7)]
    return variables, [
        ("hb.Pedigree.read('numbers.csv')", "pd.read_csv('numbers.csv', dtype=str).stack().factorize()"),
        ("hb.Pedigree.read('text.csv')", "pd.read_csv('text.csv', dtype=str).stack().factorize()"),
        ("hb.Pedigree(*(table[name] for name in table))", "table.stack().factorize()"),
        "str(pedigree)",
        "pedigree.to_frame()",
        "pedigree.inbreeding",
        "pedigree.generation",
        "pedigree.inverse()",
        "pedigree.dot(np.ones(len(table)))",
        "pedigree.relationship(ids)",
        "pedigree.prune(ids)",
        ("hb.GenomicRelationship(markers, ids).to_frame()", "(Z := markers - markers.mean(axis=0)) @ Z.T"),
        ("hb.GenomicRelationship(floats, ids).to_frame()", "(Z := floats - floats.mean(axis=0)) @ Z.T"),
        ("genomic.marker_effects(kinship.iloc[0])", "np.linalg.solve(kinship + np.eye(len(ids)), ids == 0) @ markers"),
        ("hb.Relationship(kinship)", "np.linalg.cholesky(kinship + np.eye(len(ids)))"),
        "hb.SingleStep(pedigree, genomic, blend=0.05, tune=True)",
        "hb.Relationship.from_graph(edges, dependence=0.9)",
        "hb.MixedModel('milk ~ diet + (1 | animal)', herd.records, relations={'animal': pedigree})",
    ]
