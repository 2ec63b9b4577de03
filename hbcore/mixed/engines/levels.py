"""Sparse fixed effects as the sampler sees them: each level has an effect of its own, with a wide normal prior.

So the model is one with a few dense columns, and factors whose variances are held. No level is a reference, and the
prior does not depend on the contrasts. Each draw is recoded to the formula's coefficients as it is recorded.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from hbcore._native.mme.recoding import Recoding
from hbcore.formula import Design
from hbcore.formula.design import FIRST_ROWS
from hbcore.formula.sparse import Flat, from_slots, is_sparse, to_slots
from hbcore.mixed.engines.engine import Engine
from hbcore.mixed.equations.whitening import ROUNDING
from hbcore.mixed.form.standard import StandardForm
from hbcore.mixed.form.trait_designs import TraitsDesign, join_traits, rows_of
from hbcore.mixed.priors.stated import Units


def with_wide_levels(design: Design, engine: Engine) -> Design:
    """`engine` has the sparse X of `design`, which is that of the mean."""
    forms = _parts(engine.form)[: 1 if engine.form.predictors else None]
    flat = [
        each._replace(sd=engine.response.level_sd(a, each.n_levels), owner=a)
        for a, form in enumerate(forms)
        if form.fixed.flat
        for each in _in_full(form, design)
    ]
    if not isinstance(design, TraitsDesign):
        return replace(_narrowed(design, forms), flat=flat)
    parts = {name: _narrowed(part, [form]) for (name, part), form in zip(design.parts.items(), forms, strict=True)}
    return replace(join_traits(design.base, parts), flat=flat)


def _parts(form: StandardForm) -> list[StandardForm]:
    """The forms of its traits or predictors."""
    return [own for own, _ in form.parts] or [form]


def _narrowed(design: Design, forms: list[StandardForm]) -> Design:
    """With only the dense columns that these forms keep."""
    if not is_sparse(design.X):
        return design
    narrow = design.with_columns(np.unique(np.concatenate([form.fixed.dense_places for form in forms])))
    X, names, terms = narrow.X.toarray(), narrow.fixed_names, narrow.fixed_terms
    if all(form.constant is not None and not form.has_intercept for form in forms):  # so every block can move the mean
        X, names = np.c_[np.ones(len(X)), X], ["Intercept", *names]
        terms = {"Intercept": slice(0, 1)} | {name: slice(own.start + 1, own.stop + 1) for name, own in terms.items()}
    return replace(narrow, X=np.asfortranarray(X), fixed_names=names, fixed_terms=terms)


def _in_full(form: StandardForm, whole: Design) -> Iterator[Flat]:
    """Each sparse slot with all its levels, and a slope centred within them, as far as X spans that."""
    design = form.design
    indicators = design.encoder.indicators(design.predictors)
    if indicators.shape[0] > form.n:  # a trait with missing values
        indicators = indicators[np.isin(rows_of(whole), rows_of(design))]
    own, full = to_slots(design.X), to_slots(indicators)
    mix = np.random.default_rng(0)
    batches = np.searchsorted(design.encoder.memos.get(FIRST_ROWS, {}).get("ends", []), rows_of(design), "right")
    for slot in np.flatnonzero(own[1].min(axis=0) < own[1].max(axis=0)):
        for (values, places), centred in [(full, True), (full, False), (own, False)]:
            flat = _standardised(values[:, slot], places[:, slot], centred, batches)
            column = flat.Z[:, 0] * mix.normal(size=flat.n_levels)[flat.codes]
            left = column - form.fixed.predict(form.fixed.regress(form.weighted(column)))
            if left @ left <= 1e-14 * column @ column:
                break
        if flat.Z.any():
            yield flat


def _standardised(values: np.ndarray, places: np.ndarray, centred: bool, batches: np.ndarray) -> Flat:
    """With a mean square of one in each level. After updates, that is of its rows up to the batch in which it first
    had a slope, so that it keeps its prior.
    """
    level_of = np.cumsum(np.bincount(places) > 0, dtype=np.int32) - 1
    codes = level_of[places]
    if not ((values == 0) | (values == 1)).all():
        is_first = np.ones(len(codes), bool)
        if batches.any():
            varies = values != centred * values[np.unique(codes, return_index=True)[1]][codes]
            settled = np.full(level_of[-1] + 1, batches[-1])
            np.minimum.at(settled, codes[varies], batches[varies])
            is_first = batches <= settled[codes]

        def mean(x: np.ndarray) -> np.ndarray:
            return np.bincount(codes, x * is_first) / np.bincount(codes, is_first)

        sizes = np.sqrt(mean(values**2))
        values = values - centred * mean(values)[codes]
        spreads = np.sqrt(mean(values**2))
        values = values / np.where(spreads > ROUNDING * sizes, spreads, np.inf)[codes]
    return Flat(codes, int(level_of[-1]) + 1, np.array(values)[:, None])


def _products(form: StandardForm, sampled: StandardForm) -> Any:
    """The weighted mean products of the standard columns of `form` with those of `sampled`, in the units of `form`."""
    pairs, flats, dense = zip(_parts(form), _parts(sampled), strict=True), [], []
    ratios = np.broadcast_to(sampled.fixed_units / form.fixed_units, len(_parts(form)))
    for (own, wide), ratio in zip(pairs, ratios, strict=True):
        weighted = sparse.csr_array(own.fixed.columns.T) @ sparse.diags_array(
            own.weighted(np.full(own.n, ratio / own.n))
        )
        levels = [from_slots(each.Z, each.codes, each.n_levels) for each in wide.flat]
        flats.append(weighted @ sparse.hstack([sparse.csr_array((own.n, 0)), *levels], format="csr"))
        dense.append(weighted @ sparse.csr_array(wide.fixed_columns))
    of_reference = [-sparse.vstack(flats)] if getattr(form.design, "first_category", None) else []
    products = sparse.hstack([sparse.block_diag(flats), *of_reference, sparse.block_diag(dense)], format="csr")
    return sparse.csr_array(products)[form.fixed.order] if form.parts else products


def recoding(form: StandardForm, sampled: StandardForm, units: Units, chosen: np.ndarray, held: np.ndarray) -> Recoding:
    """`held` has the coefficients that `sampled` takes as an offset."""
    products, to_user = _products(form, sampled), form.fixed.to_user
    origin = held + to_user @ form.fixed.solve(products[:, products.shape[1] - sampled.p :] @ units.origin)
    return Recoding(units.scale * products, form.fixed.system, to_user, origin, chosen)


def are_covariates(form: StandardForm, sampled: StandardForm, names: Iterable[str]) -> bool:
    """Whether these coefficients are the same in both forms, which those of an intercept and of levels are not."""
    if not (names := set(names)):
        return True
    if not names <= set(sampled.fixed_names) & set(form.fixed_names):
        return False
    mix = np.random.default_rng(0).normal(size=sampled.gram.n_fixed)
    own = sampled.fixed.to_user @ mix[len(mix) - sampled.p :]
    recoded = form.fixed.to_user @ form.fixed.solve(_products(form, sampled) @ mix)
    return all(
        np.isclose(own[sampled.fixed_names.index(name)], recoded[form.fixed_names.index(name)], rtol=1e-6, atol=0)
        for name in names
    )
