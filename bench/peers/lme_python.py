"""lme-python. It takes Polars frames, and the conversion is not timed."""

from bench.case import Job


def _figures(fit):
    return {"reml": fit.log_likelihood, "converged": fit.converged}


def fit(data, formula, **_):
    import lme_python
    import polars as pl

    frame = pl.from_pandas(data)
    return lambda: lme_python.lmer(formula, frame), _figures


def refit(data, formula, **_):
    import lme_python
    import polars as pl

    prepared, y = lme_python.prepare_lmer(formula, pl.from_pandas(data)), data["new_response"].tolist()
    return lambda: prepared.fit(y), _figures


FIT = Job("lme-python", fit, ["lme_python", "polars"])
REFIT = Job("lme-python", refit, ["lme_python", "polars"])
