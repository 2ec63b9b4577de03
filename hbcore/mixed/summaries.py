"""How mixed models and their fits print."""

import numpy as np

from hbcore._checks import listing
from hbcore._report import Report, format_number
from hbcore.mixed.estimate import Estimate
from hbcore.mixed.standard import StandardForm


def describe_data(form: StandardForm, title: str) -> Report:
    design = form.design
    counts = f"Observations: {form.n:,}"
    if design.n_dropped:
        reason = "missing values or no weight" if "weights" in design.row_values else "missing values"
        counts += f" ({design.n_dropped:,} dropped for {reason})"
    if design.factors:
        counts += "; groups: " + ", ".join(f"{factor.name} {factor.n_levels:,}" for factor in design.factors)
    report = Report().heading(title).line(f"Formula: {' '.join(design.formula.split())}").line(counts)
    if form.known_scale:
        report.line("Residual standard deviations are known.")
    if form.dropped:
        report.line(f"Dropped as collinear with earlier columns: {listing(form.dropped)}")
    return report


def why_not_converged(estimate: Estimate) -> str:
    if np.isfinite(estimate.gain):
        shortfall = f"the log-likelihood may be {estimate.gain:.1g} below its maximum"
    else:
        shortfall = "the optimality conditions could not be checked"
    if estimate.variance < 1e-9 * estimate.response.scale**2:
        return f"{shortfall}, because the random effects leave almost no residual variance."
    return f"{shortfall}. Simplify the random terms, or use sample()."


def describe_fit(estimate: Estimate, converged: bool, aic: float, bic: float) -> Report:
    form = estimate.form
    kind = "Linear mixed model" if form.groups else "Linear model"
    report = describe_data(form, f"{kind} fit by {'REML' if estimate.restricted else 'maximum likelihood'}")
    if estimate.restricted:
        report.line(f"REML criterion: {-2 * estimate.loglik:.1f} (log-likelihood {estimate.loglik:.2f})")
    else:
        report.line(f"Log-likelihood: {estimate.loglik:.2f}; AIC {aic:.1f}; BIC {bic:.1f}")

    rows: list[tuple[str, str, float, float, str]] = []
    for group in form.groups:
        root = estimate.root(group)
        sds = np.linalg.norm(root, axis=1)
        unit = root / np.where(sds > 0, sds, np.nan)[:, None]
        for term in group.terms:
            for a in range(term.start, term.stop):
                correlations = " ".join(f"{r:5.2f}" for r in unit[term.start : a] @ unit[a])
                name = group.factor.name if a == 0 else ""
                rows.append((name, group.factor.columns[a], sds[a] ** 2, sds[a], correlations))
    if not form.known_scale:
        rows.append(("Residual", "", estimate.sigma**2, estimate.sigma, ""))
    if rows:
        titles = ["Groups", "Name", "Variance", "Std.Dev.", "Corr"][: 4 + any(row[4] for row in rows)]
        report.heading("Random effects").table(zip(titles, zip(*rows, strict=True), strict=False))

    if form.p:
        errors = np.sqrt(estimate.beta_covariance.diagonal())
        report.heading("Fixed effects").table(
            {
                "": form.fixed_names,
                "Estimate": map(format_number, estimate.beta, errors),
                "Std. Error": errors,
                "t value": [f"{t:.2f}" for t in estimate.beta / errors],
            }
        )
    if estimate.singular:
        report.heading("Singular fit").line("A variance is zero, or some random effects are perfectly correlated.")
    if not converged:
        report.heading("Warning").line(f"The fit did not converge: {why_not_converged(estimate)}")
    return report
