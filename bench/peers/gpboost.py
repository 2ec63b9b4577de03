"""GPBoost. It has neither REML nor correlated slopes, and its iterative log-likelihood is a stochastic estimate."""

from bench.case import Job


def fit(data, response, fixed, groups, method, family="gaussian", **_):
    import gpboost
    import pandas as pd

    def run():
        x = data.assign(**{"1": 1.0})[list(dict.fromkeys(["1", *fixed.split(" + ")]))]
        likelihood = "bernoulli_logit" if family == "binomial" else family
        model = gpboost.GPModel(likelihood, group_data=data[groups], matrix_inversion_method=method)
        model.fit(data[response].to_numpy(float), pd.get_dummies(x, drop_first=True).to_numpy(float))
        return model

    return run, lambda model: {"ml": -model.get_current_neg_log_likelihood()}


CHOLESKY = Job("gpboost-cholesky", fit, ["gpboost"], {"method": "cholesky"})
ITERATIVE = Job("gpboost-iterative", fit, ["gpboost"], {"method": "iterative"})


def fits_for(effects, **_):
    """The jobs that can express a model. The iterative method needs more than one grouping factor."""
    if set(effects) != {"1"}:
        return []
    return [CHOLESKY, ITERATIVE] if len(effects) > 1 else [CHOLESKY]
