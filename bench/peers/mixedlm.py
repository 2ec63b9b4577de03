"""mixedlm, with its defaults."""

from bench.case import Job


def _figures(fit):
    return {"reml": float(fit.logLik()), "converged": fit.converged}


def fit(data, formula, **_):
    import mixedlm

    return lambda: mixedlm.lmer(formula, data), _figures


def refit(data, formula, **_):
    import mixedlm

    first, y = mixedlm.lmer(formula, data), data["new_response"].to_numpy()
    return lambda: first.refit(y), _figures


FIT = Job("mixedlm", fit, ["mixedlm"])
REFIT = Job("mixedlm", refit, ["mixedlm"])
