"""How mixed models and their fits print."""

import numpy as np

from hbcore._checks import listing
from hbcore._report import Report, format_number
from hbcore.mixed.engine import Engine
from hbcore.mixed.estimate import Estimate


def describe_data(engine: Engine, title: str) -> Report:
    form, design = engine.form, engine.form.design
    counts = f"Observations: {form.n:,}"
    if design.n_dropped:
        reason = "missing values or no weight" if "weights" in design.row_values else "missing values"
        counts += f" ({design.n_dropped:,} dropped for {reason})"
    if design.factors:
        counts += "; groups: " + ", ".join(f"{factor.name} {factor.n_levels:,}" for factor in design.factors)
    report = Report().heading(title).line(f"Formula: {' '.join(design.formula.split())}").line(counts)
    for note in engine.notes():
        report.line(note)
    if form.dropped:
        report.line(f"Dropped as collinear with earlier columns: {listing(form.dropped)}")
    return report


def describe_fit(estimate: Estimate, aic: float, bic: float) -> Report:
    form = estimate.form
    report = describe_data(estimate.engine, f"{estimate.engine.title.capitalize()} fit by {estimate.method_in_words}")
    if estimate.method == "reml":
        report.line(f"REML criterion: {-2 * estimate.loglik:.1f} (log-likelihood {estimate.loglik:.2f})")
    else:
        report.line(f"Log-likelihood: {estimate.loglik:.2f}; AIC {aic:.1f}; BIC {bic:.1f}")
    for name, value in estimate.extras.items():
        report.line(f"{name.capitalize()}: {format_number(value)}")
    for note in estimate.notes():
        report.line(note)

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
    if estimate.engine.has_sigma:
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
                "t value" if estimate.engine.has_sigma else "z value": [f"{t:.2f}" for t in estimate.beta / errors],
            }
        )
    if estimate.singular:
        report.heading("Singular fit").line("A variance is zero, or some random effects are perfectly correlated.")
    if fault := estimate.fault():
        report.heading("Warning").line(f"The fit did not converge: {fault}.")
    return report
