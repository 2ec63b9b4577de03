"""How the variance of the linear predictor divides (Nakagawa, Johnson and Schielzeth, 2017)."""

import numpy as np

from hbcore.mixed.engines.estimate import Estimate


def variance_parts(estimate: Estimate) -> tuple[float, dict[str, float], float]:
    """Of the fixed effects, of each grouping factor averaged over the rows, and of the residuals."""
    form, family, design = estimate.form, estimate.engine.family, estimate.form.design
    if form.trait_names or form.residual_groups:
        raise ValueError("shares of variance need one response with one residual variance; see `components`")
    if estimate.engine.tails:
        raise ValueError("shares of variance need Gaussian errors and effects, since a scale need not be an sd")
    fixed = design.X[:, form.fixed.kept] @ estimate.beta
    random = {g.factor.name: float(np.square(g.factor.Z @ estimate.root(g)).sum(axis=1).mean()) for g in form.groups}
    if family.link == "log":
        eta = fixed if design.offset is None else fixed + design.offset
        mean = np.exp(eta.mean() + sum(random.values()) / 2)
        residual = np.log1p(1 / mean + estimate.extras.get("dispersion", 0))
    elif family.name == "gaussian":
        residual = estimate.variance * (1 if form.weights is None else np.mean(1 / form.weights))
    else:
        residual = np.pi**2 / 3 if family.link == "logit" else 1.0
    return float(fixed.var(ddof=1)), random, float(residual)
