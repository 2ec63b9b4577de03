"""The hypothesis that a fixed term has no effect, as rows L with L beta = 0."""

import numpy as np

from hbcore.mixed.form.standard import StandardForm, term_variables


def type_two(form: StandardForm) -> dict[str, np.ndarray]:
    """Each term after all that do not contain it: its coefficients, less their regression on those that do."""
    variables, identity = term_variables(form), np.eye(len(form.fixed.kept))[:, form.fixed.kept]
    rows = {name: identity[span][form.fixed.kept[span]] for name, span in form.design.fixed_terms.items()}
    hypotheses, covariance = {}, form.fixed.to_user @ form.fixed.to_user.T  # of least squares, as in lmerTest
    for name, own in variables.items():
        above = np.vstack([identity[:0], *(rows[other] for other in variables if own < variables[other])])
        slopes = np.linalg.solve(above @ covariance @ above.T, above @ covariance @ rows[name].T)
        hypotheses[name] = rows[name] - slopes.T @ above
    return hypotheses


def type_three(form: StandardForm) -> dict[str, np.ndarray]:
    """Each term's effect averaged equally over the other factors, whatever the contrasts of the fit.

    With every factor coded to sum to zero those are the term's own coefficients. The rows are put in the fit's own
    coding, as lmerTest's are, because Satterthwaite's joint degrees of freedom depend slightly on that choice.
    """
    design, variables = form.design, term_variables(form)
    if not any(own < other for own in variables.values() for other in variables.values()):
        return type_two(form)
    if form.dropped:
        raise ValueError(f"type 3 tests are not defined once {form.dropped[0]} is dropped as collinear; use type=2")
    codings = {
        key: coding | {"contrast": "sum", "omitted": 0} if "levels" in coding else coding
        for key, coding in design.encoder.codings.items()
    }
    to_balanced = np.linalg.inv(form.fixed.to_user @ form.recoded(codings))
    spans = {name: design.fixed_terms[name] for name in variables}
    return {name: np.linalg.solve(to_balanced[span, span], to_balanced[span]) for name, span in spans.items()}
