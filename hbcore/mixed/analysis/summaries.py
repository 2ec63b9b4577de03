"""How mixed models and their fits print."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from hbcore._checks import listing
from hbcore._native.terms.factors import Factors
from hbcore._report import Report, format_number
from hbcore.formula import GroupingFactor
from hbcore.mixed.engines.engine import Engine
from hbcore.mixed.fitting.estimate import Estimate
from hbcore.mixed.form.known_covariance import SAMPLING
from hbcore.mixed.form.related import FieldFactor, RelatedFactor
from hbcore.mixed.form.standard import StandardForm
from hbcore.mixed.form.survey import has_survey
from hbcore.mixed.parameters.table import Matrix

_LONG_TABLE, _LONG_TERM, _FIRST_FEW = 60, 20, 5  # coefficients

Tests = Callable[[Estimate, np.ndarray], tuple[dict[str, np.ndarray], str]]  # of some coefficients, and a note


def describe_data(engine: Engine, title: str, counted: StandardForm | None = None) -> Report:
    """`counted` is a form of all the rows, if the engine's has only some."""
    form, design, counted = engine.form, engine.form.design, counted or engine.form
    counts = f"Observations: {counted.n:,}"
    if counted.design.n_dropped:
        reason = "missing values" + " or no weight" * ("weights" in design.row_values or has_survey(design))
        counts += f" ({counted.design.n_dropped:,} dropped for {reason})"
    if factors := [factor for factor in design.factors if not factor.is_smooth and factor.name != SAMPLING]:
        counts += "; groups: " + ", ".join(map(_count_levels, factors))
    report = Report().heading(title).line(f"Formula: {' '.join(design.formula.split())}").line(counts)
    for note in engine.notes():
        report.line(note)
    if form.dropped:
        report.line(f"Dropped as collinear with earlier columns: {listing(form.dropped)}")
    return report


def _count_levels(factor: GroupingFactor) -> str:
    if isinstance(factor, FieldFactor):
        return f"{factor.name} {len(factor.structure):,}"
    if not isinstance(factor, RelatedFactor):
        return f"{factor.name} {factor.n_levels:,}"
    counts = " and ".join(f"{role.name} {np.count_nonzero(factor.records(role)):,}" for role in factor.roles)
    return f"{counts} (of {len(factor.structure):,} related ids)"


def residual_names(engine: Engine) -> list[str]:
    """Of each residual covariance that is estimated."""
    groups = engine.form.residual_groups
    return ["Residual"] * engine.has_sigma if groups is None else [f"Residual[{group}]" for group in groups]


def _covariance_rows(
    name: str, columns: list[str], terms: list[slice], covariance: np.ndarray
) -> Iterator[tuple[str, str, float, float, str]]:
    sds = np.sqrt(covariance.diagonal())
    divisors = np.where(sds > 0, sds, np.nan)
    for term in terms:
        for a in range(term.start, term.stop):
            correlations = " ".join(f"{r:5.2f}" for r in (covariance[a] / divisors / divisors[a])[term.start : a])
            yield name if a == 0 else "", columns[a], covariance[a, a], sds[a], correlations


def _structure_rows(matrix: Matrix, G: np.ndarray, rows: list) -> list:
    """Its distinct variances, and the correlations that stand for its parameters."""
    assert matrix.held
    covariance, sds = matrix.held.covariance, np.sqrt(G.diagonal())
    with np.errstate(invalid="ignore"):
        R = G / sds / sds[:, None]
    words = " ".join(f"{R[a, b]:5.2f}" for a, b in covariance.pairs) + f" ({matrix.structure})"
    if isinstance(covariance, Factors):
        words = f"({matrix.structure}, d={covariance.rank}: see loadings)"
    return [(*row[:4], "" if place else words) for place, row in enumerate(rows[: covariance.n_sds])]


def _shown(form: StandardForm) -> np.ndarray:
    """The coefficients to print: of a long table, the first few of each long term."""
    if form.p <= _LONG_TABLE:
        return np.arange(form.p)
    shown = np.ones(len(form.design.fixed_names), bool)
    for span in form.design.fixed_terms.values():
        if span.stop - span.start > _LONG_TERM:
            shown[span][_FIRST_FEW:] = False
    return np.flatnonzero(np.resize(shown, len(form.fixed.kept))[form.fixed.kept])


def _coefficients(estimate: Estimate, shown: np.ndarray, tests: dict[str, np.ndarray]) -> dict[str, Any]:
    beta, errors = estimate.beta[shown], tests["se"]
    is_t = np.isfinite(tests["df"]).any() if "df" in tests else estimate.engine.has_sigma
    columns: dict[str, Any] = {"": [estimate.form.fixed_names[j] for j in shown]}
    columns |= {"Estimate": map(format_number, beta, errors), "Std. Error": errors}
    if is_t and "df" in tests:
        columns["df"] = ["inf" if df >= 1e7 else f"{df:.1f}" if df < 1e4 else f"{df:.2e}" for df in tests["df"]]
    columns["t value" if is_t else "z value"] = [f"{t:.2f}" for t in beta / errors]
    if "p" in tests:
        columns["p"] = ["<0.0001" if p < 1e-4 else f"{p:.4f}" for p in tests["p"]]
        columns |= {
            "2.5%": map(format_number, tests["lower"], errors),
            "97.5%": map(format_number, tests["upper"], errors),
        }
    return columns


def describe_fit(
    estimate: Estimate, criteria: tuple[float, float] | None, has_priors: bool, find_tests: Tests
) -> Report:
    form = estimate.form
    how = "at given variances" if estimate.given else f"fit by {estimate.likelihood.method_in_words}"
    report = describe_data(estimate.engine, f"{estimate.engine.title.capitalize()} {how}")
    if estimate.method == "reml":
        report.line(f"REML criterion: {-2 * estimate.loglik:.1f} (log-likelihood {estimate.loglik:.2f})")
    elif criteria:
        report.line(f"Log-likelihood: {estimate.loglik:.2f}; AIC {criteria[0]:.1f}; BIC {criteria[1]:.1f}")
    ordinal = estimate.engine.response.ordinal
    for name, value in estimate.extras.items():
        if not (ordinal and name in ordinal.gap_names):
            report.line(f"{name[0].upper()}{name[1:]}: {format_number(value)}")
    for note in estimate.notes():
        report.line(note)
    held = [f"beta[{name}] = {format_number(value)}" for name, value in form.held_beta.items()]
    if held := held + [
        row.name for row in estimate.table.rows if row.is_held and not estimate.given and SAMPLING not in row.name
    ]:
        report.line(f"Held at given values: {listing(held)}")
    if has_priors:
        report.line("The stated priors were not used: fit() maximises the likelihood, and sample() uses them.")

    rows: list[tuple[str, str, float, float, str]] = []
    for group in [group for group in form.groups if not group.factor.is_smooth and group.factor.name != SAMPLING]:
        root = estimate.root(group)
        own = list(_covariance_rows(group.factor.name, group.factor.columns, group.terms, root @ root.T))
        for matrix in [matrix for matrix in estimate.table.terms if matrix.group == group][::-1]:
            if matrix.structure:
                own[matrix.span] = _structure_rows(matrix, root[matrix.span] @ root[matrix.span].T, own[matrix.span])
        rows += own
    labels = form.records.labels if form.records else [""]
    for name, covariance in zip(residual_names(estimate.engine), estimate.residuals, strict=False):
        own = list(_covariance_rows(name, labels, [slice(0, len(labels))], covariance))
        if form.records and form.records.structure:
            own = [(row[0], label, *row[2:]) for row, label in zip(own, form.records.sd_labels, strict=False)]
            own = _structure_rows(estimate.table.matrices[-1], covariance, own)
        rows += own
    if rows:
        titles = ["Groups", "Name", "Variance", "Std.Dev.", "Corr"][: 4 + any(row[4] for row in rows)]
        report.heading("Random effects").table(zip(titles, zip(*rows, strict=True), strict=False))
    for name, value in estimate.hyperparameters.items():
        report.line(f" {name}: {format_number(value)}")

    if ordinal:
        from hbcore.mixed.analysis.categories import threshold_errors, thresholds_of

        errors = threshold_errors(estimate)
        values = map(format_number, thresholds_of(estimate), errors)
        report.heading("Thresholds").table({"": ordinal.threshold_names, "Estimate": values, "Std. Error": errors})
    if form.p > (hidden := int(bool(ordinal) and "Intercept" in form.fixed_names)):
        shown = _shown(form)[hidden:]
        tests, note = find_tests(estimate, shown)
        report.heading("Fixed effects").table(_coefficients(estimate, shown, tests))
        if more := form.p - hidden - len(shown):
            report.line(f"... and {more:,} more, which are in fixed, se and tests().")
        if note:
            report.line(note)
    if any(group.factor.is_smooth for group in form.groups):
        from hbcore.mixed.analysis.smooths import smooth_table

        table = smooth_table(estimate)
        edf, _, _, F, p = zip(*table.values(), strict=True)
        columns = {"edf": [f"{x:.2f}" for x in edf], "F value": [f"{x:.2f}" for x in F], "p": [f"{x:.2g}" for x in p]}
        report.heading("Smooths").table({"": list(table)} | columns)
    if estimate.singular:
        report.heading("Singular fit").line("A variance is zero, or some random effects are perfectly correlated.")
    if fault := estimate.fault():
        report.heading("Warning").line(f"The fit did not converge: {fault}.")
    return report
