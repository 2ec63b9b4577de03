"""Checks that the data can tell a model's variances apart."""

from itertools import combinations, compress

import numpy as np

from hbcore._checks import listing
from hbcore._runtime import warn
from hbcore.mixed.form.group import Group
from hbcore.mixed.form.related import FieldFactor, RelatedFactor, group_alike
from hbcore.mixed.form.solvers import is_animal_model
from hbcore.mixed.form.standard import StandardForm

_SPANNED = 1e-10  # the share of a random column's squares that X leaves, if it spans that column


def check_groups(form: StandardForm, has_residual: bool) -> None:
    """A binary outcome counts as having a residual: nothing can be told from more variation in one row."""
    independent = [group for group in form.groups if group.factor.is_plain]
    for group in independent:
        name = group.factor.name
        if group.factor.n_levels == 1 and len(group.factor.structures) < len(group.terms):
            raise ValueError(f"{name} has only one level, so its variance cannot be identified; remove its term")
        if has_residual and group.factor.n_levels == form.n:
            raise ValueError(
                f"{name} has one row for each level, so its variance cannot be identified apart from the residual "
                "variance; remove its term, or give relations or known_se"
            )
        if has_residual and _mimics_residuals(form, group):
            raise ValueError(
                f"{name} has no more rows in a level than effects ({listing(group.factor.columns)}), so their "
                "covariance cannot be identified apart from the residual variance; remove a slope, or for repeated "
                f"measures replace the term with residual='us(visit | {name})'"
            )
        for block in [block for block, own in group.factor.structures.items() if own.name == "fa" and has_residual]:
            Z = group.factor.Z[:, group.terms[block]] != 0
            cells = group.factor.codes * np.int64(Z.shape[1]) + Z.argmax(axis=1)
            if Z.sum() == len(Z) == len(np.unique(cells)):
                raise ValueError(
                    f"{name} has one row for each level and column, so specific variances cannot be identified apart "
                    "from the residual variance; use rr(), with variance_by= for a residual variance in each column"
                )
    for first, second in combinations(independent, 2):
        a, b = first.factor, second.factor
        alike = a.n_levels == b.n_levels == form.gram.n_pairs(first.index, second.index)
        if alike and set(a.columns) & set(b.columns):
            warn(f"{a.name} and {b.name} group the rows alike, so only the sum of their variances is identified")


def check_related(form: StandardForm, has_residual: bool) -> None:
    """A relation tells its factor from an independent one only if some of the ids with rows are related."""
    for factor in form.design.factors:
        if not isinstance(factor, RelatedFactor) or len(factor.roles) > 1:
            continue
        counts = factor.records(factor.roles[0])
        if len(recorded := np.flatnonzero(counts)) == 1:
            raise ValueError(f"{factor.name} has rows for only one id, so its variance cannot be identified")
        lone = has_residual and counts.max() == 1 and factor.columns == ["Intercept"] and form.weights is None
        if lone and isinstance(factor, FieldFactor) and factor.structure.hidden:
            raise ValueError(
                f"{factor.name} has one row for each area, so its independent effects cannot be identified apart from "
                "the residuals; write icar() instead, or give known_se"
            )
        twins = [
            other.name
            for other in form.design.factors
            if other.is_plain and set(other.columns) & set(factor.columns) and group_alike(other.codes, factor.codes)
        ]
        if (lone or twins) and factor.structure.are_independent(recorded):
            if lone:
                raise ValueError(
                    f"each id of {factor.name} has one row, and no two of them are related, so its variance cannot be "
                    "identified apart from the residual variance; check the relation, or state the variances as given="
                )
            warn(f"No two ids of {factor.name} with rows are related, so only its sum with {twins[0]} is identified")


def _mimics_residuals(form: StandardForm, group: Group) -> bool:
    """Whether some G gives Z G Z' = I in every level. The least |Z G Z' - I|^2 is n - t' inv(H) t."""
    if form.n > group.factor.n_levels * len(group.factor.columns):
        return False
    terms = [term for place, term in enumerate(group.terms) if place not in group.factor.structures]
    if not terms:  # correlations tell a structure from the residuals
        return False
    pairs = [(a, b) for term in terms for a in range(term.start, term.stop) for b in range(term.start, a + 1)]
    a, b = np.transpose(pairs)
    blocks = form.gram.part(group.index, group.index)
    k = blocks.shape[1]
    if k > 12:  # H would be large, and such a model is not written by mistake
        return False
    moments = np.einsum("lab,lcd->abcd", blocks, blocks, optimize=True)
    H = (moments[a[:, None], a, b[:, None], b] + moments[a[:, None], b, b[:, None], a]) / 2
    t = blocks.sum(axis=0)[a, b]
    return bool(form.n - t @ np.linalg.lstsq(H, t)[0] < 1e-8 * form.n)


def check_against_fixed(form: StandardForm) -> None:
    """The likelihood says nothing of a random column that the fixed effects span in every level."""
    if form.p >= form.n:
        raise ValueError(f"{form.p:,} fixed effects leave nothing of {form.n:,} rows to estimate a variance from")
    for group in form.groups:
        if group.factor.n_levels > form.p and not isinstance(group.factor, RelatedFactor):
            continue
        unexplained = _unexplained(form, group)
        for place, term in enumerate(group.terms):  # a structure needs only some direction that is left
            if np.linalg.eigvalsh(unexplained[term, term])[-(place in group.factor.structures)] < _SPANNED:
                raise ValueError(
                    f"the fixed effects already give each level of {group.factor.name} its own "
                    f"{' or '.join(group.factor.columns[term])}, so that variance cannot be identified; "
                    "remove it from the fixed or from the random terms"
                )


def straight_curves(form: StandardForm) -> dict[str, dict[str, float]]:
    """As `given`: an sd of zero for each level of a smooth's `by` whose values are too few to show it bend."""
    held = {}
    for group in form.groups:
        factor = group.factor
        if factor.is_smooth and factor.special and factor.special.by and len(factor.columns) > 1:
            straight = list(compress(factor.columns, _unexplained(form, group).diagonal() < _SPANNED))
            if straight:
                warn(f"{factor.name} is kept straight for {listing(straight)}, where it has too few distinct values.")
                held[f"sd_{factor.name}"] = dict.fromkeys(straight, 0.0)
    return held


def _unexplained(form: StandardForm, group: Group) -> np.ndarray:
    """The share of Z'WZ, summed over the levels, that X leaves.

    For a sparse X, and for an animal model, which may never need its cross-products, it is of one random mix of them.
    """
    if not form.fixed.flat and (form.predictors or not is_animal_model(form)):
        # X'WX = n I, so the part that X explains is (Z'WX)(X'WZ) / n.
        cross = form.gram.part(group.index, len(form.groups))
        total = form.gram.part(group.index, group.index).sum(axis=0)
        return (total - np.einsum("lap,lbp->ab", cross, cross) / form.n) / total.diagonal().max()
    factor, mix = group.factor, np.random.default_rng(0).normal(size=group.factor.n_levels)
    codes = np.repeat(factor.codes[:, None], len(factor.columns), axis=1)
    for role in factor.roles if isinstance(factor, RelatedFactor) else []:
        codes[:, role.columns] = role.codes[:, None]
    Z = factor.Z @ group.to_user * (mix if factor.basis is None else factor.basis @ mix)[codes]
    traits = form.trait_of_column(factor.name)
    is_own = np.c_[getattr(form, "trait_of_fixed", 0)] == traits
    left = Z - form.fixed.predict(is_own * form.fixed.regress(form.weighted(Z.T).T))
    return (traits[:, None] == traits) * (form.weighted(left.T) @ left) / (form.weighted(Z.T) @ Z).diagonal().max()
