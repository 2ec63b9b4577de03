"""Several linear predictors a row: the mean's, and those of `dispersion=`, of `zero_inflation=` or of categories.

A category's predictor is named by its label and a colon, but the first of those counts as the mean's.

Their designs are joined side by side, so the model has one beta and one set of effects for each grouping factor. The
equations see each observation as one row for each predictor, as `_native/families/row_likelihood.pyx` explains.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, reduce
from itertools import accumulate, combinations, pairwise
from typing import Any

import numpy as np

from hbcore._native.mme.gram import Gram
from hbcore._native.mme.rows import Rows
from hbcore._runtime import require_memory
from hbcore.formula import Design, Encoded, EncodedFactor, Encoder, GroupingFactor
from hbcore.formula.design import HeldColumns
from hbcore.formula.sparse import Flat, is_sparse, joined
from hbcore.formula.syntax import label, parse_formula
from hbcore.formula.terms import model_terms
from hbcore.mixed.equations.whitening import Whitened
from hbcore.mixed.form.mapping import Part, make_rows
from hbcore.mixed.form.standard import StandardForm

MEAN, DISPERSION, ZERO_INFLATION = PREDICTORS = "mean", "dispersion", "zero_inflation"
_REFERENCE = -1  # the owner of the reference category's levels, which are taken from every log odds
_FAR = 4  # standard deviations


def prefix(predictor: str) -> str:
    """Of the names of its columns."""
    return "" if predictor == MEAN else f"{predictor}~" if predictor in PREDICTORS else predictor


def predictor_of(column: str, design: Design | None = None) -> str:
    """Without the design, every category's columns are the mean's."""
    if isinstance(design, JoinedDesign) and design.first_category:
        return max((name for name in list(design.parts)[1:] if column.startswith(name)), key=len, default=MEAN)
    return next((name for name in PREDICTORS[1:] if prefix(name) in column), MEAN)


def places_of(form: StandardForm, predictor: str) -> np.ndarray:
    """Of its coefficients in beta. Those of every category count as the mean's."""
    if isinstance(form, StackedForm) and not form.design.first_category:
        return np.flatnonzero(form.feeds == predictor)
    return np.arange(form.p * (predictor == MEAN))


def describe(predictor: str, design: Design) -> str:
    scale = {DISPERSION: "Log dispersion", ZERO_INFLATION: "Logit of zero inflation"}[predictor]
    return f"{scale}: ~ {parse_formula(design.formula)[1]}"


def build_designs(
    build: Callable[..., Design],
    formula: str,
    further: Mapping[str, Any],
    contrasts: Mapping[str, Any] | None,
    row_values: Mapping[str, Any],
) -> tuple[Design, dict[str, Design]]:
    """The design of the mean, and those of the `further` formulas, on the rows that are complete in all of them."""
    further = {name: text for name, text in further.items() if text is not None}
    if not further or not isinstance(formula, str):
        return build(formula, row_values=row_values, contrasts=contrasts), {}
    formulas, response = {MEAN: formula}, parse_formula(formula)[0]
    for name, text in further.items():
        if not isinstance(text, str) or not text.lstrip().startswith("~"):
            raise ValueError(f"{name} must be a formula with no response, such as '~ 1' or '~ x', not {text!r}")
        formulas[name] = f"{response} {text.strip()}"
    shares = share_contrasts(formulas, contrasts)

    def build_all(values: Mapping[str, Any]) -> dict[str, Design]:
        return {name: build(text, row_values=values, contrasts=shares[name]) for name, text in formulas.items()}

    designs = build_all(row_values)
    common = _common_rows(list(designs.values()))
    if common is not None and any(len(design.y) > len(common) for design in designs.values()):
        complete = np.full(designs[MEAN].n_input, np.nan)
        complete[common] = 1
        designs = build_all({**row_values, "the other formulas": complete})
        for design in designs.values():
            del design.row_values["the other formulas"]
    for name in further:
        if not designs[name].fixed_names:
            raise ValueError(f"the formula of {name} needs a fixed effect, such as the intercept")
    return designs.pop(MEAN), designs


def share_contrasts(formulas: Mapping[str, str], contrasts: Mapping[str, Any] | None) -> dict[str, Any]:
    """Each formula gets those that it names. The first also gets any that none names, and will refuse them."""
    if not isinstance(contrasts, Mapping):
        return dict.fromkeys(formulas, contrasts)
    terms = {name: model_terms(text, []) for name, text in formulas.items()}
    named = {name: set(map(label, own.predictors(slopes=True))) for name, own in terms.items()}
    named[next(iter(named))] |= contrasts.keys() - set().union(*named.values())
    return {name: {key: value for key, value in contrasts.items() if key in own} for name, own in named.items()}


def _common_rows(parts: Sequence[Design | Encoded]) -> np.ndarray | None:
    own = [part.rows for part in parts if part.rows is not None]
    return reduce(np.intersect1d, own) if own else None


@dataclass(eq=False, repr=False)
class JoinedEncoder(Encoder):
    """Its attributes are those of the mean's."""

    parts: dict[str, Encoder] = field(kw_only=True)  # by the prefix of their columns
    widths: list[int] = field(kw_only=True)  # of each X, which leaves out any columns before those
    origin: np.ndarray = field(kw_only=True)  # which is taken from each row of X
    orders: dict[str, np.ndarray] = field(kw_only=True)  # of a factor's columns, if its terms span predictors

    def encode(self, data: Any, *, sparse: bool = False, **options: Any) -> Encoded:
        distinct = enumerate({id(encoder): encoder for encoder in self.parts.values()}.items())
        encoded = {key: encoder.encode(data, sparse=sparse and not i, **options) for i, (key, encoder) in distinct}
        parts = [encoded[id(encoder)] for encoder in self.parts.values()]
        rows, first = _common_rows(parts), parts[0]
        places = [slice(None) if rows is None else rows if e.rows is None else e.rows.searchsorted(rows) for e in parts]
        factors: dict[tuple[str, int], EncodedFactor] = {}  # by name and membership
        for start, part, kept in zip(self.parts, parts, places, strict=True):
            for i, factor in enumerate(part.factors):
                key = _joined_name(start, factor), sum(other.name == factor.name for other in part.factors[:i])
                Z = np.hstack([factors[key].Z, factor.Z[kept]]) if key in factors else factor.Z[kept]
                factors[key] = replace(factor, name=key[0], codes=factor.codes[kept], Z=Z)
        for factor in [factor for factor in factors.values() if factor.name in self.orders]:
            factor.Z = factor.Z.take(self.orders[factor.name], axis=1)
        blocks = [part.X if rows is None else part.X[kept] for part, kept in zip(parts, places, strict=True)]
        own = zip(blocks[1:], self.widths[1:], np.split(self.origin, np.cumsum(self.widths))[1:-1], strict=True)
        X = joined([blocks[0], *(x if is_sparse(x) else x[:, x.shape[1] - width :] - at for x, width, at in own)])
        offset = None if first.offset is None else first.offset[places[0]]
        return Encoded(X, offset, list(factors.values()), rows, first.n_input, first.index)


@dataclass(eq=False)
class JoinedDesign(Design):
    parts: dict[str, Design] = field(kw_only=True)  # by predictor
    first_category: str = field(default="", kw_only=True)  # the prefix of the mean's columns, if it is a category's

    def prefix(self, predictor: str) -> str:
        return prefix(predictor) or self.first_category

    def with_dense_X(self, reason: str) -> Design:
        parts = {name: part.with_dense_X(reason) for name, part in self.parts.items()}
        return replace(Design.with_dense_X(self, reason), parts=parts)  # type: ignore[call-arg]


def predictors_of(design: Design) -> list[str]:
    return list(design.parts) if isinstance(design, JoinedDesign) else [MEAN]


def join(mean: Design, further: Mapping[str, Design] | None, categories: Sequence[str] = ()) -> Design:
    """`categories` names their predictors, if each has one. A random term then has one covariance across them all."""
    if not further:
        return mean
    parts = {MEAN: mean} | {name: further[name] for name in categories[1:] or PREDICTORS[1:] if name in further}
    starts = dict(zip(parts, categories or map(prefix, parts), strict=True))
    if not (categories and is_sparse(mean.X)):  # a further formula's coefficients are searched with a dense curvature
        parts |= {name: part.with_dense_X(f"the formula of {name}") for name, part in list(parts.items())[1:]}
    origins = {name: np.zeros(part.X.shape[1]) for name, part in parts.items()}
    if mean.response_labels and DISPERSION in parts:  # which only an ordinal model has together
        origins[DISPERSION], parts[DISPERSION] = _centred_if_far(parts[DISPERSION], mean.n_first)
    factors: dict[str, GroupingFactor] = {}
    for name, part in parts.items():
        for factor in part.factors:
            columns = [starts[name] + column for column in factor.columns]
            own = replace(factor, name=_joined_name(starts[name], factor), columns=columns)
            factors[own.name] = _beside(factors[own.name], own) if own.name in factors else own
    encoder = {each.name: getattr(mean.encoder, each.name) for each in fields(Encoder)}
    encoder |= {"parts": {starts[name]: part.encoder for name, part in parts.items()}, "orders": {}}
    encoder["origin"] = np.concatenate(list(origins.values()))
    for name in [factor.name for factor in mean.factors if categories and factor.basis is None]:
        factors[name], encoder["orders"][name] = _correlated(factors[name], len(parts))
    X = joined([part.X for part in parts.values()])
    values = [part.held.values if part.held else np.full(part.X.shape[1], np.nan) for part in parts.values()]
    held = HeldColumns(np.concatenate(values), None) if any(part.held for part in parts.values()) else None
    return replace(
        JoinedDesign(**{each.name: getattr(mean, each.name) for each in fields(Design)}, parts=parts),
        X=X,
        held=held,
        first_category=starts[MEAN],
        fixed_names=[starts[name] + column for name, part in parts.items() for column in part.fixed_names],
        factors=list(factors.values()),
        encoder=JoinedEncoder(**encoder, widths=[part.X.shape[1] for part in parts.values()]),
    )


def _centred_if_far(scale: Design, n_first: int | None) -> tuple[np.ndarray, Design]:
    """The columns at which an ordinal model's scale is one, and the design measured from there.

    That is zero, unless it is far outside the data, as for calendar years. Thresholds and effects in units of the
    scale there would grow exponentially with its slopes, so their priors would hold those slopes near zero.
    """
    X = scale.encoder.encode(scale.predictors, groups=False).X[:, -scale.X.shape[1] :] if scale.held else scale.X
    first = X[:n_first]  # an update keeps its origin
    mean, sizes = first.mean(axis=0), np.abs(first).max(axis=0) + 1e-300
    standard = np.vstack([first - mean, -mean]) / sizes
    inverse = np.linalg.pinv(standard[:-1].T @ standard[:-1] / len(first), hermitian=True)
    distances = np.vecdot(standard @ inverse, standard)  # Mahalanobis's, squared: of each row, and last of zero
    if distances[-1] <= max(_FAR**2, 1.01 * distances[:-1].max()):
        return np.zeros_like(mean), scale
    if not scale.held:
        return mean, replace(scale, X=X - mean)
    values, shift = scale.held.values, mean @ np.nan_to_num(scale.held.values)
    held = HeldColumns(values, scale.held.predictor - shift)
    return mean, replace(scale, X=(X - mean) * np.isnan(values), offset=scale.offset - shift, held=held)


def _joined_name(start: str, factor: GroupingFactor | EncodedFactor) -> str:
    """Predictors share a grouping factor, but each has smooths of its own."""
    return factor.name if factor.basis is None else start + factor.name


def _beside(first: GroupingFactor, second: GroupingFactor) -> GroupingFactor:
    if first.members and second.members and not np.array_equal(first.members.weights, second.members.weights):
        raise ValueError(f"{first.name} must have the same weights in every formula")
    structures = first.structures | {len(first.blocks) + block: own for block, own in second.structures.items()}
    columns, blocks = first.columns + second.columns, first.blocks + second.blocks
    return replace(first, Z=np.hstack([first.Z, second.Z]), columns=columns, blocks=blocks, structures=structures)


def _correlated(factor: GroupingFactor, copies: int) -> tuple[GroupingFactor, np.ndarray]:
    """With the copies of each unstructured term as one term; and the old places of its columns."""
    count, spans = len(factor.blocks) // copies, list(pairwise([0, *accumulate(factor.blocks)]))
    order = np.concatenate([np.arange(*span) for block in range(count) for span in spans[block::count]])
    blocks: list[int] = []
    structures: dict[int, Any] = {}
    for block, width in enumerate(factor.blocks[:count]):
        if block in factor.structures:
            structures |= dict.fromkeys(range(len(blocks), len(blocks) + copies), factor.structures[block])
        blocks += [width] * copies if block in factor.structures else [width * copies]
    Z, columns = factor.Z.take(order, axis=1), [factor.columns[place] for place in order]
    return replace(factor, Z=Z, columns=columns, blocks=tuple(blocks), structures=structures), order


class StackedForm(StandardForm):
    """`rows` has a layer for each predictor. Dense `fixed.columns` are zero outside the mean's, so that they give it.

    The mean's X may be sparse, and with categories so is each one's. A sparse `fixed` is a `StackedFixed`.
    """

    design: JoinedDesign
    _columns: np.ndarray  # of every predictor's fixed effects in the equations
    _in_equations: np.ndarray  # the predictor that each of those feeds

    def _assemble(self, design: Design, fixed: Whitened | None = None) -> None:
        if fixed:  # the further columns are the mean's
            assert isinstance(design, JoinedDesign)
            mean, own = self.of_mean, replace(design.parts[MEAN], factors=[])
            kept, further = fixed.kept[: len(own.fixed_names)], fixed.columns[:, self.p :]
            self.predictors = {
                **self.predictors,
                MEAN: mean.with_fixed(own, replace(mean.fixed, kept=kept), self.parts[:1]),
            }
            self.feeds = np.array(list(map(predictor_of, design.fixed_names)))[fixed.kept]
            self._columns = np.hstack([self._columns, further])
            self._in_equations = np.r_[self._in_equations, [MEAN] * further.shape[1]]
        super()._assemble(design, fixed)

    def _whiten_fixed(self) -> tuple[Any, list[str]]:
        self.predictors = {name: StandardForm(replace(part, factors=[])) for name, part in self.design.parts.items()}
        forms = list(self.predictors.values())
        ends = accumulate(len(form.fixed.kept) for form in forms)
        self.parts = [(form, np.arange(*span)) for form, span in zip(forms, pairwise([0, *ends]), strict=True)]
        self.feeds = np.repeat(list(self.predictors), [form.p for form in forms])
        self._in_equations = np.repeat(list(self.predictors), [form.n_dense for form in forms])
        self._columns = np.hstack([form.fixed.dense for form in forms])
        if is_sparse(self.design.X):
            from hbcore.mixed.form.flat import StackedFixed

            ones, rows = np.ones(len(forms)), [slice(None)] * len(forms)
            stacked = StackedFixed([form.fixed for form in forms], rows, self.n, self.n, ones, ones)
            self.trait_of_fixed = stacked.traits
            return stacked, self.design.fixed_names
        to_user = np.zeros((sum(form.p for form in forms),) * 2)
        for form, end in zip(forms, np.cumsum([form.p for form in forms]), strict=True):
            to_user[end - form.p : end, end - form.p : end] = form.fixed.to_user
        kept = np.concatenate([form.fixed.kept for form in forms])
        return Whitened(self._columns * (self.feeds == MEAN), to_user, kept), self.design.fixed_names

    @cached_property
    def constant(self) -> np.ndarray | None:
        own = self.of_mean.constant
        return None if own is None else self.in_order(np.pad(own, (0, self.p - len(own))))

    def in_order(self, coefficients: np.ndarray) -> np.ndarray:
        return coefficients[self.fixed.order] if self.fixed.flat else coefficients

    def _wide_levels(self) -> Sequence[Flat]:
        """Each category has its own, the reference too, so that the prior is the same whichever that is."""
        owners = [*range(len(self.predictors)), _REFERENCE] if self.design.first_category else [0]
        return [each._replace(owner=a) for a in owners for each in self.design.flat]

    def from_user(self, beta: np.ndarray) -> np.ndarray:
        found = [form.from_user(beta[self.feeds == name]) for name, form in self.predictors.items()]
        return self.in_order(np.concatenate(found))

    def trait_of_column(self, name: str) -> np.ndarray:
        """The number of its predictor."""
        feeds = self.feeds_of(next(factor.columns for factor in self.design.factors if factor.name == name))
        return np.array([list(self.predictors).index(each) for each in feeds])

    def feeds_of(self, columns: list[str]) -> np.ndarray:
        return np.array([predictor_of(column, self.design) for column in columns])

    def _whiten_term(self, factor: GroupingFactor, term: slice) -> Whitened:
        """The columns of different categories are equal, but never meet in a row. Each has the same whitening."""
        if (copies := len(set(self.feeds_of(factor.columns[term])))) == 1:
            return super()._whiten_term(factor, term)
        own = super()._whiten_term(factor, slice(term.start, term.start + (term.stop - term.start) // copies))
        return Whitened(np.tile(own.columns, copies), np.kron(np.eye(copies), own.to_user), np.tile(own.kept, copies))

    def _keep_rows(self, columns: list) -> None:
        self._factors = columns
        # The sparse levels of different categories meet only in the layers of pairs, which the pattern must cover.
        self.rows = self._stack(
            self.layers if self.flat and self.design.first_category else np.eye(len(self.predictors))
        )

    def _cross_products(self, relations: list) -> Gram:
        weights = None if self.weights is None else np.tile(self.weights, len(self.predictors))
        if (count := self.n * len(self.predictors)) < self.rows.n:
            weights = np.pad(np.ones(count) if weights is None else weights, (0, self.rows.n - count))
        return self.rows.cross_products(weights, relations)

    @property
    def layers(self) -> np.ndarray:
        """How much of each predictor each layer has: singles, and then sums of two, or for categories differences."""
        singles = np.eye(m := len(self.predictors))
        if self.design.first_category:
            return np.vstack([singles, *(a - b for a, b in combinations(singles, 2))])
        return np.vstack([singles, (singles + np.roll(singles, 1, axis=1))[: m * (m - 1) // 2]])

    def stacked(self, layers: np.ndarray, columns: np.ndarray, feeds: np.ndarray) -> np.ndarray:
        """Columns that feed these predictors, in each of the layers."""
        require_memory(16 * len(layers) * columns.size, "the columns of several predictors", "use fewer terms")
        shares = layers @ (np.array(list(self.predictors))[:, None] == feeds)
        return (shares[:, None] * columns).reshape(len(layers) * len(columns), columns.shape[1])

    def stacked_fixed(self, layers: np.ndarray) -> np.ndarray:
        return self.stacked(layers, self._columns, self._in_equations)

    @cached_property
    def paired_rows(self) -> Rows:
        """With the layers for pairs of predictors too."""
        if self.rows.n == self.n * len(self.layers):
            return self.rows
        rows = self._stack(self.layers)
        rows.patterns = self.rows.patterns  # which are equal, as every layer has the same levels
        return rows

    def _stack(self, layers: np.ndarray) -> Rows:
        def stack(part: Part, feeds: np.ndarray) -> Part:
            return replace(part, codes=np.tile(part.codes, len(layers)), Z=self.stacked(layers, part.Z, feeds))

        pairs = zip(self._factors, [self.feeds_of(group.factor.columns) for group in self.by_size], strict=True)
        factors = [(n_levels, [stack(part, feeds) for part in parts]) for (n_levels, parts), feeds in pairs]
        for each in self.flat:
            shares = -layers.sum(axis=1) if each.owner == _REFERENCE else layers[:, each.owner]
            factors.append((each.n_levels, [Part(np.tile(each.codes, len(layers)), np.kron(shares[:, None], each.Z))]))
        return make_rows(factors, self.stacked_fixed(layers), len(self.flat))
