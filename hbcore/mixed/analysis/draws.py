"""Linear predictors under draws of the parameters, with new effects for the levels that have none."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from hbcore._runtime import available_cores, drain, require_memory, run_on_threads, single_blas_thread
from hbcore.formula import Encoded, EncodedFactor, GroupingFactor
from hbcore.mixed.analysis import prediction
from hbcore.mixed.analysis.kriging import NewPoints
from hbcore.mixed.engines.engine import Engine
from hbcore.mixed.engines.structured import StructuredRecords
from hbcore.mixed.fitting.estimate import Estimate
from hbcore.mixed.form.loadings import loadings_from_precision
from hbcore.mixed.form.related import FieldFactor, RelatedFactor, marker_prior
from hbcore.mixed.form.standard import StandardForm
from hbcore.mixed.parameters.table import hyperparameters_of

if TYPE_CHECKING:
    from hbcore.mcmc import Posterior

BATCH_VALUES = 2**20
IN_CACHE = 8  # times the width, for batches that stay in a core's own cache through several passes


def batches(count: int, width: int) -> Iterator[slice]:
    """Parts of `count` items of `width` values each, small enough for the cache and for Ctrl-C."""
    step = max(BATCH_VALUES // max(width, 1), 1)
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def each_on_threads(function: Callable[[Any], object], parts: Iterable[Any]) -> None:
    """For parts that draw no random numbers, and write to places of their own."""
    waiting = deque(parts)

    def work() -> None:
        with single_blas_thread():
            for part in drain(waiting):
                function(part)

    if len(waiting) > 1:
        run_on_threads([work] * min(available_cores(), len(waiting)), waiting.clear)
    elif waiting:
        function(waiting[0])


def has_unseen(rows: Encoded) -> bool:
    return any((f.codes < 0).any() for own in (rows, *prediction.further_of(rows).values()) for f in own.factors)


def fill_all(fill: Callable[[slice], None], count: int, width: int, is_random: bool) -> None:
    """For batches of `count` items. Those that draw random numbers must come in order."""
    if is_random:
        for part in batches(count, width):
            fill(part)
    else:
        each_on_threads(fill, batches(count, IN_CACHE * width))


def some_rows(rows: Encoded, part: slice | np.ndarray) -> Encoded:
    if isinstance(rows, prediction.Rows):
        rows = replace(rows, further={name: some_rows(own, part) for name, own in rows.further.items()})
    factors = [replace(factor, codes=factor.codes[part], Z=factor.Z[part]) for factor in rows.factors]
    offset = None if rows.offset is None else rows.offset[..., part]
    return replace(rows, X=rows.X[part], offset=offset, factors=factors)


def unseen_labels(
    form: StandardForm, data: Any, rows: Encoded, unread: Collection[str] = ()
) -> list[np.ndarray] | None:
    """For each factor of `rows`, codes that tell its unseen levels apart; -1 if missing, or if it is `unread`."""
    if data is None or all((factor.codes >= 0).all() for factor in rows.factors):
        return None
    related = [role for f in form.design.factors if isinstance(f, RelatedFactor) for role in f.roles]
    names = [each.name for each in form.design.factors] + [role.name for role in related]
    locators = dict.fromkeys(names, lambda levels, *_: np.arange(len(levels)))
    new = prediction.with_roles(form, unread)
    factors = form.design.encoder.encode(data, new=new, locators=locators).factors  # each role numbers its own
    return [np.where(f.codes < 0, -1, f.codes * np.int64(len(names)) + names.index(f.name)) for f in factors]


@dataclass(frozen=True, eq=False)
class Draws:
    """Every array starts with the draws. `roots` times their transposes are the covariances of a level's effects."""

    engine: Engine
    beta: np.ndarray
    effects: dict[str, np.ndarray]
    roots: dict[str, np.ndarray]
    values: dict[str, np.ndarray]  # sigma, or "residual" and "phi" if it has a structure; those of the family and tails

    @classmethod
    def of_estimate(cls, estimate: Estimate) -> "Draws":
        groups, values = estimate.form.groups, estimate.likelihood.parameters(estimate.variance)
        values |= estimate.hyperparameters
        if ordinal := estimate.engine.response.ordinal:
            values = {**values, "thresholds": ordinal.thresholds_at(values)}
        effects = {group.factor.name: estimate.effects(group)[None] for group in groups}
        roots = {group.factor.name: estimate.root(group)[None] for group in groups}
        return cls(estimate.engine, estimate.beta[None], effects, roots, {k: np.array([v]) for k, v in values.items()})

    @classmethod
    def of_posterior(cls, post: "Posterior", engine: Engine, roots: dict[str, np.ndarray]) -> "Draws":
        """Those at which the effects were kept, chain after chain. `roots` is filled in, and kept for later calls."""
        names = [group.factor.name for group in engine.form.groups]
        step = max(map(post.thinning, post))

        def flat(name: str) -> np.ndarray:
            kept = post[name][:, :: step // post.thinning(name)]
            return kept.reshape(kept.shape[0] * kept.shape[1], *kept.shape[2:])

        for name in [name for name in names if name not in roots]:
            sizes, vectors = np.linalg.eigh(flat(f"corr_{name}"))
            roots[name] = flat(f"sd_{name}")[..., None] * vectors * np.sqrt(np.abs(sizes))[:, None]
        scalars = ["sigma", "phi", "thresholds", *(scalar.name for scalar in engine.scalars())]
        scalars += [each.shares_name for each in engine.markers]
        values = {name: flat(name) for name in [*scalars, *hyperparameters_of(engine.form)] if name in post}
        if isinstance(engine.response, StructuredRecords):
            records = engine.response.form.records
            t, n_groups = len(records.labels), records.n_groups
            sds = values.pop("sigma").reshape(-1, n_groups, records.n_sds, 1)
            values["residual"] = sds * sds.mT * (flat("corr_residual").reshape(-1, n_groups, t, t) if t > 1 else 1)
        beta = flat("beta")
        if ordinal := engine.response.ordinal:
            beta = ordinal.with_intercept(beta, flat("thresholds"))
            values["thresholds"] = flat("thresholds") + beta[:, :1]
        effects = {name: flat(f"u_{name}") for name in names}
        for factor in [group.factor for group in engine.form.groups if isinstance(group.factor, FieldFactor)]:
            if factor.structure.hidden:
                effects[f"hidden_{factor.name}"] = flat(f"{factor.structure.hidden}_{factor.name}")
        return cls(engine, beta, effects, roots, values)

    def __len__(self) -> int:
        return len(self.beta)

    def _map(self, function: Callable[[np.ndarray], np.ndarray]) -> "Draws":
        parts = ({name: function(x) for name, x in each.items()} for each in (self.effects, self.roots, self.values))
        return Draws(self.engine, function(self.beta), *parts)

    def __getitem__(self, which: np.ndarray | slice) -> "Draws":
        return self._map(lambda x: x[which])

    def repeated(self, count: int) -> "Draws":
        """A single draw as so many, which share its memory."""
        return self._map(lambda x: np.broadcast_to(x, (count, *x.shape[1:])))

    @property
    def width(self) -> int:
        return sum(effects[0].size for effects in self.effects.values())

    @property
    def scalars(self) -> dict[str, np.ndarray]:
        return {name: values[:, None] for name, values in self.values.items()}

    def redrawn(self, generator: np.random.Generator, names: Collection[str] | None = None) -> "Draws":
        """With new effects for these factors or for all, as related as the old ones. Smooths keep their curves."""
        effects = dict(self.effects)
        factors = [group.factor for group in self.engine.form.groups if not group.factor.is_smooth]
        for factor in [factor for factor in factors if names is None or factor.name in names]:
            if (markers := marker_prior(factor)) is not None:
                values = [markers._draw(shares, generator) for shares in self.values[f"share_{factor.name}"]]
                effects[factor.name] = np.array(values)[..., None] * self.roots[factor.name]
                continue
            effects[factor.name] = self._new_effects(factor.name, _n_independent(factor), generator)
            if isinstance(factor, FieldFactor):
                effects[factor.name] = NewPoints(factor).redrawn(effects[factor.name], self.values)
            elif isinstance(factor, RelatedFactor):
                terms = np.moveaxis(effects[factor.name], 1, 0)
                related = _relate(factor, terms.reshape(len(terms), -1))
                effects[factor.name] = np.moveaxis(related.reshape(-1, *terms.shape[1:]), 0, 1)
        return replace(self, effects=effects)

    def predictor(
        self, rows: Encoded, generator: np.random.Generator | None = None, labels: list[np.ndarray] | None = None
    ) -> np.ndarray:
        """Shaped (draw, row) or (draw, trait, row). Unseen levels get effects if there is a generator."""
        eta = prediction.linear_predictor(
            rows, self.beta, [self.effects[factor.name] for factor in rows.factors], self.values
        )
        return eta if generator is None else self.add_unseen(eta, rows, generator, labels)

    def parameters(self, rows: Encoded) -> dict[str, np.ndarray]:
        """The `scalars`, and the values of any further predictors."""
        further = {name: self.predictor(own) for name, own in prediction.further_of(rows).items()}
        return self.scalars | prediction.row_parameters(further)

    def jointly(
        self, rows: Encoded, generator: np.random.Generator, labels: list[np.ndarray] | None = None
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The `predictor` and the `parameters`, with one set of new effects: each repeats the same random numbers."""
        others = prediction.further_of(rows)
        further = {name: self.predictor(own, deepcopy(generator), labels) for name, own in others.items()}
        return self.predictor(rows, generator, labels), self.scalars | prediction.row_parameters(further)

    def add_unseen(
        self, eta: np.ndarray, rows: Encoded, generator: np.random.Generator, labels: list[np.ndarray] | None = None
    ) -> np.ndarray:
        """Add new effects to `eta`, in place. Rows of one label share theirs."""
        for name in dict.fromkeys(factor.name for factor in rows.factors if (factor.codes < 0).any()):
            parts = [(at, factor, np.flatnonzero(factor.codes < 0)) for at, factor in enumerate(rows.factors)]
            parts = [part for part in parts if part[1].name == name]
            ids = [-1 - unseen - at * rows.n for at, _, unseen in parts]  # without a label, each is a level of its own
            if labels:
                ids = [
                    np.where(labels[at][u] < 0, own, labels[at][u]) for own, (at, _, u) in zip(ids, parts, strict=True)
                ]
            distinct = np.unique(np.concatenate(ids))
            effects = self._new_effects(name, len(distinct), generator)
            for own, (_, factor, unseen) in zip(ids, parts, strict=True):
                new = effects[:, distinct.searchsorted(own)]
                if factor.unseen:
                    new = self._residuals(factor, new, generator if labels else None)
                if isinstance(rows, prediction.TraitRows):
                    new = rows.form.by_trait(factor.name, new)
                eta[..., unseen] += np.einsum("sr...k,rk->s...r", new, factor.Z[unseen])
        return eta

    def _residuals(self, factor: EncodedFactor, new: np.ndarray, generator: np.random.Generator | None) -> np.ndarray:
        """For a field's unseen rows, in place of `new` effects: what kriging leaves; with a generator, jointly."""
        codes, root = factor.codes[factor.codes < 0], self.roots[factor.name]
        if generator is None:
            return new * factor.unseen.sds(codes, self.values, len(self))[..., None]
        joint = factor.unseen.residuals(self.values, len(self), root.shape[2], generator) @ root.mT
        return np.where(codes[:, None] < -1, joint[:, np.maximum(-2 - codes, 0)], new)

    def unseen_loadings(self, factor: EncodedFactor, rows: Any = slice(None)) -> np.ndarray:
        """Shaped (draw, row, column): times independent normals, what the effects of unseen levels add."""
        codes = factor.codes[rows]
        loadings = (factor.Z[rows] * (codes < 0)[:, None]) @ self.roots[factor.name]
        return loadings * factor.unseen.sds(codes, self.values, len(self))[..., None] if factor.unseen else loadings

    def _new_effects(self, name: str, count: int, generator: np.random.Generator) -> np.ndarray:
        root = self.roots[name]
        normals = generator.standard_normal((len(self), count, root.shape[2]))
        for tail in self.engine.tails:
            if tail.owner == name:
                normals = tail.draw([self.values[each] for each in tail.names], normals, generator)
        return normals @ root.swapaxes(1, 2)


def _n_independent(factor: GroupingFactor) -> int:
    """How many independent terms make up the levels' effects."""
    if isinstance(factor, RelatedFactor) and factor.loadings is None and factor.structure.root is not None:
        return factor.structure.root.shape[0]
    return factor.n_levels


def _relate(factor: RelatedFactor, terms: np.ndarray) -> np.ndarray:
    """From columns of independent terms, such as a pedigree's Mendelian ones, to columns related as the levels are."""
    structure, loadings = factor.structure, factor.loadings
    if loadings is None and (root := structure.root) is not None:  # inv(P) B' z, where B'B = P
        return structure.relation._times(np.arange(len(structure)), root.T @ terms)
    if loadings is None:
        require_memory(32 * len(structure) ** 2, f"new effects of {factor.name}", "keep the fitted ones: groups=True")
        loadings = loadings_from_precision(structure.precision.toarray())
    return loadings @ terms
