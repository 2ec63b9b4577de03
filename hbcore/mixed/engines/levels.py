"""Sparse fixed effects as the sampler sees them: each level has an effect of its own, with a wide normal prior.

So the model is one with a few dense columns, and factors whose variances are held. No level is a reference, and the
prior does not depend on the contrasts. Each draw is recoded to the formula's coefficients as it is recorded.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from hbcore._native.mme.recoding import Recoding
from hbcore.formula import Design
from hbcore.formula.sparse import Flat, from_slots, to_slots
from hbcore.mixed.engines.engine import Engine
from hbcore.mixed.equations.whitening import ROUNDING
from hbcore.mixed.form.standard import StandardForm
from hbcore.mixed.priors.stated import Units


def with_wide_levels(design: Design, engine: Engine) -> Design:
    """`engine` has the sparse X of `design`."""
    form, fixed = engine.form, engine.form.fixed
    width, is_generalised = engine.response.level_width(), engine.family.is_generalised
    # Each level's prior pulls a little on sigma. This width keeps their sum far below sigma's posterior sd.
    flat = [each._replace(sd=width * (1 if is_generalised else each.n_levels**0.25)) for each in _in_full(form)]
    narrow = design.with_columns(fixed.dense_places)
    X, names, terms = narrow.X.toarray(), narrow.fixed_names, narrow.fixed_terms
    if form.constant is not None and not form.has_intercept:  # which lets every block of the sampler move the mean
        X, names = np.c_[np.ones(form.n), X], ["Intercept", *names]
        terms = {"Intercept": slice(0, 1)} | {name: slice(own.start + 1, own.stop + 1) for name, own in terms.items()}
    return replace(narrow, X=np.asfortranarray(X), fixed_names=names, fixed_terms=terms, flat=flat)


def _in_full(form: StandardForm) -> Iterator[Flat]:
    """Each sparse slot with all its levels, and a slope centred within them, as far as X spans that."""
    design = form.design
    own, full = to_slots(design.X), to_slots(design.encoder.indicators(design.predictors))
    mix = np.random.default_rng(0)
    for slot in np.flatnonzero(own[1].min(axis=0) < own[1].max(axis=0)):
        for (values, places), centred in [(full, True), (full, False), (own, False)]:
            flat = _standardised(values[:, slot], places[:, slot], centred)
            column = flat.Z[:, 0] * mix.normal(size=flat.n_levels)[flat.codes]
            left = column - form.fixed.predict(form.fixed.regress(form.weighted(column)))
            if left @ left <= 1e-14 * column @ column:
                break
        if flat.Z.any():
            yield flat


def _standardised(values: np.ndarray, places: np.ndarray, centred: bool) -> Flat:
    """With a mean square of one in each level."""
    level_of = np.cumsum(np.bincount(places) > 0, dtype=np.int32) - 1
    codes = level_of[places]
    if not ((values == 0) | (values == 1)).all():
        counts = np.bincount(codes)
        sizes = np.sqrt(np.bincount(codes, values**2) / counts)
        values = values - centred * (np.bincount(codes, values) / counts)[codes]
        spreads = np.sqrt(np.bincount(codes, values**2) / counts)
        values = values / np.where(spreads > ROUNDING * sizes, spreads, np.inf)[codes]
    return Flat(codes, int(level_of[-1]) + 1, np.array(values)[:, None])


def _products(form: StandardForm, sampled: StandardForm) -> Any:
    """The weighted mean products of the standard columns of `form` with those of `sampled`."""
    blocks = [from_slots(each.Z, each.codes, each.n_levels) for each in sampled.flat]
    columns = sparse.hstack([*blocks, sparse.csr_array(sampled.fixed.columns)], format="csr")
    return (form.fixed.columns.T @ (sparse.diags_array(form.weighted(np.ones(form.n)) / form.n) @ columns)).tocsr()


def recoding(form: StandardForm, sampled: StandardForm, units: Units, chosen: np.ndarray) -> Recoding:
    products, to_user = _products(form, sampled), form.fixed.to_user
    origin = to_user @ form.fixed.regress(form.weighted(sampled.fixed.predict(units.origin)))
    return Recoding(units.scale * products, form.fixed.system, to_user, origin, chosen)


def suits_prior(form: StandardForm, sampled: StandardForm, stated: Any) -> bool:
    """Whether a stated prior of beta is only on coefficients that are the same in both forms, as a covariate's are."""
    if stated is None:
        return True
    if not isinstance(stated, Mapping) or not stated.keys() <= set(sampled.fixed_names) & set(form.fixed_names):
        return False
    mix = np.random.default_rng(0).normal(size=sampled.gram.n_fixed)
    own = sampled.fixed.to_user @ mix[len(mix) - sampled.p :]
    recoded = form.fixed.to_user @ form.fixed.solve(_products(form, sampled) @ mix)
    return all(
        np.isclose(own[sampled.fixed_names.index(name)], recoded[form.fixed_names.index(name)], rtol=1e-6, atol=0)
        for name in stated
    )
