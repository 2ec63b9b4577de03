"""A design in standard form: whitened columns, weights of mean one, and their cross-products."""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple, Self

import numpy as np

from hbcore._checks import listing
from hbcore._native.mme.gram import FLAT, Gram
from hbcore._native.mme.layout import Layout, lay_out
from hbcore._native.mme.rows import Rows
from hbcore._runtime import require_memory, run_interruptibly, single_blas_thread
from hbcore.formula import Design, GroupingFactor
from hbcore.formula.sparse import Flat, is_sparse
from hbcore.formula.syntax import label
from hbcore.formula.terms import model_terms, term_label
from hbcore.mixed.equations.whitening import Whitened, whiten
from hbcore.mixed.form.group import Group
from hbcore.mixed.form.mapping import Part, make_rows
from hbcore.mixed.form.related import RelatedFactor, group_alike, relation_scale
from hbcore.mixed.form.solvers import choose_layout, is_animal_model

_MANY_VALUES = 2**22  # of X, from which one pass may outlast a user's patience after Ctrl-C
MOST_PARAMETERS = 2000  # variances and covariances; a Newton step costs their cube
_MOST_STRUCTURED = 250  # columns
_THREADED_WORK = 2e9  # n p^2 from which BLAS threads pay; below it they only linger and slow what follows


def blas_threads_for(design: Design) -> AbstractContextManager[None]:
    n, p = design.X.shape if type(design) is Design else (0, 0)  # sums have no rows
    p = p and design.X.size // n  # the entries of a row, if it is sparse
    return single_blas_thread() if 5000 < n * (p * p + 1) < _THREADED_WORK else nullcontext()


def rebuild(cls: Any, design: Design, *others: Any) -> Any:
    """For unpickling: on as many threads as the first time, so that sums round alike."""
    with blas_threads_for(design):
        return cls(design, *others)


class Response(NamedTuple):
    """y = offset + X origin + scale x (the standard response), on the whitened X."""

    y: np.ndarray
    origin: np.ndarray
    scale: float
    right_side: np.ndarray  # [Z X]' W times the standard response
    total_squares: float


class Deviations(NamedTuple):
    """The size of a response, which default priors scale with."""

    centre: float  # the mean if X spans a constant, and otherwise zero
    variance: float  # about the centre
    sd: float  # about the centre, of a row of weight one


class StandardForm:
    """Everything about a model that does not depend on its response."""

    fixed: Any  # `Whitened`, or `SparseFixed`
    trait_names: list[str] | None = None  # if there are several
    residual_groups: list[str] | None = None  # if each has a variance of its own
    residual_units: np.ndarray | None = None  # of each trait, if the residuals' covariance is more than one sigma
    records: Any = None  # and then its `Records`
    parts: Sequence[tuple["StandardForm", np.ndarray]] = ()  # forms that dropped columns for it, and their columns
    predictors: Mapping[str, "StandardForm"] = {}  # if there are several: that of the fixed effects of each
    feeds: np.ndarray  # and for each fixed effect, the name of its predictor
    trait_of_fixed: Any = 0  # for each fixed effect in the equations
    fixed_units: Any = 1.0  # by trait: a standard fixed effect of one, as a coefficient of the trait's own form
    unit = 1.0  # in which a GLMM counts the predictor of its mean; see `count_in`
    solver = "direct"  # the user's choice, if the model can be solved by iteration
    _recipe: tuple[Any, ...] = ()  # for `rebuild`, if the type and the design are not all

    def __init__(self, design: Design) -> None:
        self._assemble(design)

    def with_fixed(self, design: Design, fixed: Whitened, parts: Sequence[tuple["StandardForm", np.ndarray]]) -> Self:
        """For a design with further columns. It names them all, but `p` and `fixed` cover those in the equations."""
        form, cls = object.__new__(type(self)), type(self)
        vars(form).update({k: v for k, v in vars(self).items() if not isinstance(getattr(cls, k, 0), cached_property)})
        form.parts, form._recipe = parts, (self.with_fixed, design, fixed, parts)
        form._assemble(design, fixed)
        return form

    def _label(self, columns: list[str]) -> list[str]:
        """The names of their coefficients."""
        return columns

    def _assemble(self, design: Design, fixed: Whitened | None = None) -> None:
        self.design = design
        self.known_scale = "known_se" in design.row_values
        self._weigh_rows()

        _check_sizes(design)
        self.has_intercept = "Intercept" in design.fixed_terms and (
            not design.held or math.isnan(design.held.values[0])
        )
        self.fixed, names = (fixed, self._label(design.fixed_names)) if fixed else self._whiten_fixed()
        self.p, self.log_fixed_scale = self.fixed.to_user.shape[0], self.fixed.log_scale
        kept = self.fixed.kept.tolist()
        self.flat = self.fixed.flat or self._wide_levels()  # they follow the groups in the equations
        self.fixed_names = list(compress(names, kept))
        self.column_names = names  # of all that X has, whether dropped, held or estimated
        values = () if design.held is None else design.held.values.tolist()
        self.held_beta = {name: value for name, value in zip(names, values, strict=False) if not math.isnan(value)}
        self.dropped = [name for name, own in zip(names, kept, strict=False) if not own and name not in self.held_beta]

        self.by_size: list[Group] = []
        columns, first = [], 0
        for index, factor in enumerate(sorted(design.factors, key=_place)):
            Z, to_user = self._whiten_terms(factor, terms := factor.terms)
            if (scale := relation_scale(factor)) != 1:  # so that standard variances are free of the relation's units
                Z, to_user = Z / scale, to_user / scale
            size = factor.n_levels * len(factor.columns)
            parts, loadings = self._parts(factor, Z)
            self.by_size.append(Group(factor, index, slice(first, first + size), terms, to_user, loadings))
            columns.append((factor.n_levels, parts))
            first += size
        self.groups = sorted(self.by_size, key=lambda group: design.factors.index(group.factor))  # in formula order
        self.blocks = [group.factor.blocks for group in self.by_size]
        self.widths = [k for widths in self.blocks for k in widths]  # of all terms
        first += sum(each.n_levels for each in self.flat if each.sd < np.inf)
        self.fixed_equations = slice(first, first + self.p)
        self.n_dense = self.p - sum(each.n_levels for each in self.fixed.flat)  # the last of the fixed equations
        self.flat_equations = slice(first, first + self.p - self.n_dense)
        self._keep_rows(columns)
        if not (is_animal_model(self) or self.is_absorbed):  # these can do without
            self.gram  # noqa: B018

    @property
    def is_absorbed(self) -> bool:
        """Whether the factor that whitened a sparse X solves all the equations, as there are no random effects."""
        return type(self) is StandardForm and not (self.groups or self.parts) and bool(self.fixed.flat)

    @cached_property
    def gram(self) -> Gram:
        """The cross-products."""
        gram = self._cross_products([_precision(g.factor) for g in self.by_size] + [FLAT] * len(self.flat))
        gram.freeze()
        return gram

    def __reduce__(self) -> tuple[Any, ...]:
        return rebuild, self._recipe or (type(self), self.design), {"solver": self.solver}

    def _wide_levels(self) -> Sequence[Flat]:
        """The sampler's sparse fixed effects, which have proper priors."""
        return getattr(self.design, "flat", ())

    def _weigh_rows(self) -> None:
        design = self.design
        require_memory(24 * design.X.size, "the fixed effects", "treat a factor with many levels as a random effect")
        self.n = len(design.y)
        weights = _weights(design)
        self.mean_weight = 1.0 if weights is None else float(weights.mean())
        self.weights = None if weights is None else weights / self.mean_weight
        self.log_weights = 0.0 if self.weights is None else float(np.log(self.weights).sum())

    @property
    def mean_inverse_weight(self) -> float:
        """In the user's units, so that sigma^2 times it is the mean residual variance of a row."""
        return (1.0 if self.weights is None else float(np.mean(1 / self.weights))) / self.mean_weight

    def _parts(self, factor: GroupingFactor, Z: np.ndarray) -> tuple[list[Part], np.ndarray | None]:
        """What the factor adds to the rows, and any loadings as they are used in the equations."""
        if isinstance(factor, RelatedFactor):
            return factor.parts(Z, self.weights)
        return [Part(*own, factor.basis) for own in factor.memberships(Z)], None

    @property
    def fixed_columns(self) -> Any:
        """The whitened X."""
        return self.fixed.columns

    def _keep_rows(self, columns: list) -> None:
        self._factors = columns + [(each.n_levels, [Part(each.codes, each.Z)]) for each in self.flat]

    @cached_property
    def rows(self) -> Any:
        """They find the pairs of levels that share a row, which an animal model's BLUP can do without."""
        return make_rows(self._factors, self.fixed.dense, len(self.flat), self.records and self.records.patterns)

    def _whiten_fixed(self) -> tuple[Any, list[str]]:
        X = self.design.X
        if is_sparse(X):
            from hbcore.mixed.form.flat import SparseFixed  # it imports scipy.sparse

            return SparseFixed(X, self.weights, self.has_intercept), self.design.fixed_names
        whitened = run_interruptibly(lambda: whiten(X, self.weights, self.has_intercept), long=X.size > _MANY_VALUES)
        return whitened, self.design.fixed_names

    def _cross_products(self, relations: list) -> Gram:
        return run_interruptibly(
            lambda: self.rows.cross_products(self.weights, relations), long=self.design.X.size > _MANY_VALUES
        )

    def _whiten_term(self, factor: GroupingFactor, term: slice) -> Whitened:
        return whiten(factor.Z[:, term], self.weights, starts_with_intercept(factor, term))

    def _whiten_terms(self, factor: GroupingFactor, terms: list[slice]) -> tuple[np.ndarray, np.ndarray]:
        if isinstance(factor, RelatedFactor) and len(factor.roles) > 1:  # columns of different ids must not be mixed
            terms = [role.columns for role in factor.roles]
        parts = [self._whiten_term(factor, term) for term in terms]
        to_user = np.zeros((len(factor.columns),) * 2)
        for term, part in zip(terms, parts, strict=True):
            if len(part.to_user) < len(part.kept):
                redundant = [name for name, kept in zip(factor.columns[term], part.kept, strict=True) if not kept]
                raise ValueError(
                    f"the variance of {listing(redundant)} within {factor.name} cannot be identified: "
                    "it is zero in every row, or a combination of the term's other columns; remove it"
                )
            to_user[term, term] = part.to_user
        return parts[0].columns if len(parts) == 1 else np.hstack([part.columns for part in parts]), to_user

    @property
    def of_mean(self) -> "StandardForm":
        """Its fixed effects are the first of this form's."""
        return next(iter(self.predictors.values()), self)

    @property
    def paired_rows(self) -> Rows:
        """Those that carry the whole curvature of a likelihood."""
        return self.rows

    @cached_property
    def layout(self) -> Layout:
        """Of all the equations at once."""
        return choose_layout(self)

    @property
    def dense_coefficients(self) -> np.ndarray:
        """The places in beta of the columns that are stored in full."""
        return (self.fixed.kept.cumsum() - 1)[self.fixed.dense_places] if self.fixed.flat else np.arange(self.p)

    @cached_property
    def fixed_layout(self) -> Layout:
        """Of the fixed effects alone."""
        layout = lay_out(self.gram, range(self.gram.n_random, self.gram.n_factors))
        assert layout is not None
        return layout

    @cached_property
    def inflations(self) -> list[float]:
        """For each term, by size: the variance inflation of its columns by the other terms of their factor."""
        found = []
        for group in self.by_size:
            if len(group.terms) == 1:
                found.append(1.0)
                continue
            square = self.gram.part(group.index, group.index).sum(axis=0)
            square /= np.sqrt(np.outer(square.diagonal(), square.diagonal()))
            factors = np.linalg.inv(square + 1e-12 * np.eye(len(square))).diagonal()
            found += [float(factors[term].max()) for term in group.terms]
        return found

    @cached_property
    def constant(self) -> np.ndarray | None:
        """The coefficients of the whitened X that give a column of ones, if any do."""
        coefficients = self.fixed.regress(self.weighted(np.ones(self.n)))
        return coefficients if self.fixed.mean_square(coefficients) > 1 - 1e-9 else None

    def in_order(self, coefficients: np.ndarray) -> np.ndarray:
        """From those of one predictor after another, to the order of the equations."""
        return coefficients

    def from_user(self, beta: np.ndarray) -> np.ndarray:
        """The coefficients of the whitened X."""
        if not self.fixed.flat:
            return np.linalg.solve(self.fixed.to_user, beta)
        return self.fixed.regress(self.weighted(self.design.X[:, self.fixed.kept] @ beta)) / self.unit

    def recoded(self, codings: dict[str, Any]) -> np.ndarray:
        """The coefficients of the whitened X that give X under other contrasts."""
        X = replace(self.design.encoder, codings=codings).encode(self.design.predictors, groups=False).X
        return self.fixed.regress(self.weighted(X.T).T)

    def held_part(self, L: Any) -> Any:
        """What the held coefficients add to each row of L, which has a weight for every column of X."""
        return 0.0 if self.design.held is None else L @ np.nan_to_num(self.design.held.values)

    def trait_of_column(self, name: str) -> np.ndarray:
        """For each column of a grouping factor."""
        return np.zeros(next(len(group.to_user) for group in self.groups if group.factor.name == name), int)

    def are_alike(self, first: GroupingFactor, second: GroupingFactor) -> bool:
        """Whether two factors make the same groups of rows."""
        return group_alike(first.codes, second.codes)

    def weighted(self, values: np.ndarray) -> np.ndarray:
        return values if self.weights is None else self.weights * values

    def standardise(self, y: np.ndarray) -> Response:
        """Take the least-squares fit out of y, so that sums of squares lose no digits to it."""
        name = self.design.response_name
        centred = y if self.design.offset is None else y - self.design.offset
        low, high = centred.item(centred.argmin()), centred.item(centred.argmax())
        if not math.isfinite(high - low):
            raise ValueError(
                f"{name} is missing or infinite in {np.sum(~np.isfinite(y)):,} of the rows that the model uses; "
                "build a new MixedModel to leave rows out"
            )
        return self.standardise_between(y, centred, low, high)

    def standardise_between(self, y: np.ndarray, centred: np.ndarray, low: float, high: float) -> Response:
        """`centred` is y less its offset, and runs from `low` to `high`."""
        name = self.design.response_name
        if low == high and not self.known_scale:
            raise ValueError(f"the response {name} is constant, so it has no variance to explain")
        if not 1e-150 < (size := max(high, -low)) < 1e150 and size != 0:
            raise ValueError(f"the response {name} is of the order of {size:.0e}, whose square is out of range")
        middle = (low + high) / 2 if self.has_intercept else 0.0
        if self.fixed.flat:
            origin = self.fixed.regress(self.weighted(centred - middle))
            rest, right_side, squares = self._residualise(centred - self.fixed.predict(origin), middle)
            origin[len(origin) - len(rest) :] += rest
            origin += 0 if self.constant is None else middle * self.constant
        else:
            origin, right_side, squares = self._residualise(centred, middle)
            if self.has_intercept and len(origin):
                origin[0] += middle
        scale = self.mean_weight**-0.5 if self.known_scale else (squares / self.n) ** 0.5
        if not self.known_scale and scale <= 1e-13 * (high - low) + 2e-16 * size:
            raise ValueError(f"the fixed effects reproduce {name} exactly, so no variance can be estimated")
        return Response(y, origin, scale, right_side / scale, squares / scale**2)

    @property
    def offset(self) -> Any:
        return 0.0 if self.design.offset is None else self.design.offset

    def standard_values(self, response: Response) -> np.ndarray:
        return (response.y - self.offset - self.fixed.predict(response.origin)) / response.scale

    def deviations(self, response: Response) -> Deviations:
        y = response.y - self.offset
        centre = float(y.mean()) if self.constant is not None else 0.0
        y = y - centre
        return Deviations(centre, y @ y / self.n, math.sqrt(self.mean_weight * self.weighted(y) @ y / self.n))

    def _residualise(self, y: np.ndarray, centre: float) -> tuple[np.ndarray, np.ndarray, float]:
        if type(self) is not StandardForm or not is_animal_model(self):
            return self.rows.residualise(y, centre, self.weights)
        dense = self.fixed.dense
        coefficients, side, squares = Rows([], dense).residualise(y, centre, self.weights)
        left = self.weighted(y - centre - np.einsum("ij,j", dense, coefficients))
        factors = [[Rows([(own.codes, m, own.Z)], dense[:, :0]) for own in parts] for m, parts in self._factors]
        sides = [sum(own.products(left) for own in parts) for parts in factors]
        return coefficients, np.concatenate([*sides, side]), squares


def n_covariance_parameters(factor: GroupingFactor) -> int:
    structures = [own.covariance for own in factor.structures.values()]
    others = [k for block, k in enumerate(factor.blocks) if block not in factor.structures]
    return sum(own.n_sds + own.n_correlations for own in structures) + sum(k * (k + 1) // 2 for k in others)


def _check_sizes(design: Design) -> None:
    if sum(len(factor.columns) ** 2 for factor in design.factors) <= MOST_PARAMETERS:  # far within both limits
        return
    for factor in design.factors:
        if (widest := max((factor.blocks[block] for block in factor.structures), default=0)) > _MOST_STRUCTURED:
            raise ValueError(
                f"a structured term of {factor.name} has {widest:,} columns, and the limit is {_MOST_STRUCTURED}, as "
                "each level costs their cube; for a long series write ar1(t, g)"
            )
    if (count := sum(map(n_covariance_parameters, design.factors))) > MOST_PARAMETERS:
        raise ValueError(
            f"the random terms have {count:,} variances and covariances, and the limit is {MOST_PARAMETERS:,}; "
            "write a factor with many levels as a group, (1 | g:f), not as a slope, (f | g)"
        )


def term_variables(form: StandardForm) -> dict[str, frozenset[str]]:
    encoder = form.design.encoder
    terms = model_terms(encoder.formula, encoder.dot).fixed.terms
    return {term_label(term): frozenset(map(label, term)) for term in terms}


def _place(factor: GroupingFactor) -> tuple[int, int, str]:
    """Only the first factor of a set is absorbed, and one with related levels cannot be unless it is rotated."""
    rank = 2 if factor.is_smooth else not (factor.is_plain or getattr(factor, "rotated", False))
    return rank, -factor.n_levels * len(factor.columns), factor.name


def _precision(factor: GroupingFactor) -> Any:
    if factor.penalties is not None:
        from hbcore.mixed.fields.tensor import tensor_precision

        return tensor_precision(factor).at().relation()
    return factor.precision if isinstance(factor, RelatedFactor) else None


def starts_with_intercept(factor: GroupingFactor, term: slice) -> bool:
    is_named = factor.is_smooth or factor.columns[term.start].rpartition("~")[2] == "Intercept"
    return is_named and not np.count_nonzero(factor.Z[:, term.start] != 1)


def _weights(design: Design) -> np.ndarray | None:
    for name, values in design.row_values.items():
        if not (valid := (values > 1e-150) & (values < 1e150)).all():
            place = int(np.argmin(valid))
            row = place if design.rows is None else design.rows[place]
            raise ValueError(f"{name} must be positive (from 1e-150 to 1e150), but row {row} has {values[place]:g}")
    if "known_se" in design.row_values:
        return design.row_values["known_se"] ** -2.0
    return design.row_values.get("weights")
