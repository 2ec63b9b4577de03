"""Expressions of nodes, as users write them: arrays with NumPy's shapes, broadcasting and indexing."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, Self

import numpy as np

from hbcore._labels import index_of
from hbcore._native.hierarchy.vector_math import Code
from hbcore._runtime import require_memory
from hbcore.distributions.base import Shape, Symbolic, numbers, require
from hbcore.hierarchy import arithmetic, ops
from hbcore.hierarchy.axes import Axes, Axis, Operand, align, align_keys, axes_of, broadcasting, reshaped
from hbcore.hierarchy.matrix import Matrix
from hbcore.hierarchy.ops import Op
from hbcore.hierarchy.steps import Step, history

MOST_ENTRIES = 2**31 - 1  # the machine's indices have 32 bits


def require_size(what: str, size: int) -> None:
    if not 0 < size <= MOST_ENTRIES:
        raise ValueError(f"{what} must have from 1 to {MOST_ENTRIES:,} entries, not {size:,}")
    require_memory(64 * size, what, "check the shapes, or use a smaller model")


def _operator(name: str, *, reflected: bool = False) -> Callable[["Expression", Any], "Expression"]:
    return lambda self, other: FUNCTIONS[name](*((other, self) if reflected else (self, other)))


class Expression(Symbolic):
    """`whole` says that every value is a whole number, and `simplex` that the last axis sums to one."""

    __pandas_priority__ = 5000

    def __init__(
        self,
        op: Op,
        shape: Shape,
        text: str,
        step: Step,
        axes: Axes | None = None,
        *,
        whole: bool = False,
        simplex: bool = False,
    ) -> None:
        self.op, self.shape, self.step, self.whole, self.simplex = op, shape, step, whole, simplex
        self.axes = axes_of(None, len(shape)) if axes is None else axes
        self._text = text if len(text) <= 200 else f"{text[:200]}..."

    def __reduce__(self) -> tuple[Any, ...]:
        return itemgetter(-1), (history([self.step]),)

    def __copy__(self) -> Self:
        return self

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __pow__, __rpow__ = _operator("power"), _operator("power", reflected=True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", reflected=True)
    __lt__, __gt__ = _operator("less"), _operator("greater")
    __le__, __ge__ = _operator("less_equal"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]
    __and__, __rand__ = _operator("logical_and"), _operator("logical_and", reflected=True)
    __or__, __ror__ = _operator("logical_or"), _operator("logical_or", reflected=True)
    __hash__ = object.__hash__

    def __invert__(self) -> "Expression":
        return FUNCTIONS["logical_not"](self)

    def __getattr__(self, name: str) -> Any:
        """As for arrays, `x.cumsum()` is `np.cumsum(x)`."""
        if name not in ("cumsum", "prod", "clip", "max", "min", "ravel"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return partial(ARRAY_FUNCTIONS[name], self)

    def __neg__(self) -> "Expression":
        return Expression(-self.op, self.shape, f"-{self}", step_of("negative", self), self.axes, whole=self.whole)

    def __pos__(self) -> Self:
        return self

    def __abs__(self) -> "Expression":
        step = step_of("absolute", self)
        return Expression(ops.unary(Code.ABS, self.op), self.shape, f"abs({self})", step, self.axes, whole=self.whole)

    def __repr__(self) -> str:
        return self._text

    def __bool__(self) -> bool:
        raise TypeError(f"{self} has no value yet, so it cannot be tested or converted; use hb.where to choose by it")

    def __float__(self) -> float:
        raise TypeError(f"{self} has no value yet; use functions that take nodes, such as hb.exp for math.exp")

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        """One opaque object, which makes scipy.sparse defer to `__rmatmul__`."""
        box = np.empty((), object)
        box[()] = self
        return box

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> "Expression":
        name = _SYNONYMS.get(ufunc.__name__, ufunc.__name__)
        if (known := FUNCTIONS.get(name) or _COMPOSED.get(name)) is None:
            names = ", ".join(FUNCTIONS | _COMPOSED)
            raise TypeError(f"{ufunc.__name__} cannot be applied to a node; these can: {names}")
        if method != "__call__" or options:
            raise TypeError(f"{ufunc.__name__} cannot be applied in this way to a node, such as {self}")
        return known(*inputs)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        known = ARRAY_FUNCTIONS.get(function.__name__)
        if known is None:
            raise TypeError(f"numpy.{function.__name__} does not take nodes; these do: {', '.join(ARRAY_FUNCTIONS)}")
        return known(*args, **options)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self.op.size

    @property
    def T(self) -> "Expression":
        return self._picked(self.places().T, f"{self}.T", step_of("transpose", self), self.axes[::-1])

    def places(self) -> np.ndarray:
        return np.arange(self.size).reshape(self.shape)

    def _picked(
        self, places: np.ndarray, text: str, step: Step, axes: Axes | None, simplex: bool = False
    ) -> "Expression":
        require_size(text, places.size)
        return Expression(
            ops.gather(self.op, places), places.shape, text, step, axes, whole=self.whole, simplex=simplex
        )

    def flat(self, shape: Shape) -> Op:
        """Broadcast to a shape. A single value stays single."""
        if self.size in (1, math.prod(shape)):
            return self.op
        return ops.gather(self.op, np.broadcast_to(self.places(), shape))

    def reshape(self, *shape: Any) -> "Expression":
        places = self.places().reshape(*shape)
        axes = reshaped(self.axes, self.shape, places.shape)
        return self._picked(places, f"{self}.reshape(...)", step_of("reshape", self, places.shape), axes)

    def sum(self, axis: int | None = None) -> "Expression":
        shape = self.places().sum(axis, keepdims=True).shape
        index = np.broadcast_to(np.arange(math.prod(shape)).reshape(shape), self.shape)
        op = ops.scatter(self.op, index.ravel(), math.prod(shape))
        summed = np.arange(self.ndim)[slice(None) if axis is None else np.ravel(axis)]
        axes = tuple(own for place, own in enumerate(self.axes) if place not in summed)
        return Expression(op, index.sum(axis).shape, f"sum({self})", step_of("sum", self, axis), axes, whole=self.whole)

    def mean(self, axis: int | None = None) -> "Expression":
        sums = self.sum(axis)
        return sums / (self.size // sums.size)

    def __iter__(self) -> Any:
        if not self.shape:
            raise TypeError(f"{self} is a single value, so it cannot be iterated over")
        return (self[i] for i in range(self.shape[0]))

    def __getitem__(self, key: Any) -> "Expression":
        for axis, part in enumerate(key if isinstance(key, tuple) else [key]):
            is_truth = isinstance(part, Expression) and part.step.operation in _COMPARISONS and part.ndim > 0
            if is_truth and part.shape == self.shape[axis : axis + part.ndim] and part.shape[0] > 2:
                raise ValueError(
                    f"{part} cannot mask {self}, since the result's shape would change from draw to draw; "
                    "multiply by it, or use hb.where"
                )
        return self._indexed(key)

    def _indexed(self, key: Any) -> "Expression":
        stated = key if isinstance(key, tuple) else [key]
        keys, axes = align_keys(self._operand(), [self._key_operand(part) for part in stated])
        text = f"{self}[{', '.join(str(k) if isinstance(k, Expression | int) else '...' for k in keys)}]"
        one_axis_each = all(
            isinstance(k, Expression | slice | int) or (isinstance(k, np.ndarray) and k.dtype != bool) for k in keys
        )
        simplex = self.simplex and one_axis_each and (len(keys) < self.ndim or keys[-1] is _ALL)
        fixed = [np.zeros(k.shape, np.intp) if isinstance(k, Expression) else k for k in keys]
        try:
            places = np.asarray(self.places()[tuple(fixed)])
        except IndexError as error:
            raise ValueError(f"{self}, of shape {self.shape}, cannot be indexed so: {error}") from None
        step = step_of("index", self, *("..." if k is ... else k for k in keys))
        if not (random := [(axis, k) for axis, k in enumerate(keys) if isinstance(k, Expression)]):
            return self._picked(places, text, step, axes, simplex)
        if not one_axis_each:
            raise ValueError(f"in {text}, a node cannot be combined with None, an ellipsis or a mask")
        index = ops.constant(places)
        for axis, k in random:
            low, high = ops.bounds(k.op)
            if not (k.whole and low >= 0 and high < self.shape[axis]):
                raise ValueError(f"in {text}, {k} must be a whole number from 0 to {self.shape[axis] - 1}")
            # Indexing an array of the key's own places in the same way tells which entry goes with each result.
            shape = (*self.shape[:axis], k.size, *self.shape[axis + 1 :])
            own = np.broadcast_to(np.arange(k.size).reshape(-1, *[1] * (self.ndim - axis - 1)), shape)
            entries = np.asarray(own[(*fixed[:axis], k.places(), *fixed[axis + 1 :])])
            index += ops.gather(k.op, entries) * float(math.prod(self.shape[axis + 1 :]))
        return Expression(ops.select(self.op, index), places.shape, text, step, axes, whole=self.whole, simplex=simplex)

    def _operand(self) -> Operand:
        return broadcasting(str(self), self, self.axes)

    def _key_operand(self, key: Any) -> Operand:
        if isinstance(key, Expression):
            return key._operand()
        checked = self._checked_key(key)
        axes = axes_of(key, checked.ndim) if isinstance(checked, np.ndarray) else ()
        return broadcasting(_text_of(key, checked.shape) if axes else "a key", checked, axes)

    def _checked_key(self, key: Any) -> Any:
        if isinstance(key, slice):
            return _ALL if key == _ALL else key
        if key is None or key is ... or isinstance(key, Expression | int):
            return key
        array = np.array(key)
        if array.dtype.kind not in "biu":
            raise TypeError(f"{self} must be indexed by integers, not {array.dtype}; number the groups from 0")
        if array.ndim:  # -1 is how tables code a missing group
            require(array >= 0, f"an array that indexes {self}", array, "zero or more")
        return array


_ALL = slice(None)
_COMPARISONS = {"less", "greater", "less_equal", "greater_equal", "equal", "not_equal"}
_COMPARISONS |= {"logical_and", "logical_or", "logical_not"}
_SYNONYMS = {"bitwise_and": "logical_and", "bitwise_or": "logical_or", "invert": "logical_not"}


def _replay(operation: str, operands: Sequence[Any]) -> Expression:
    return OPERATIONS[operation](*operands)


def step_of(operation: str, *operands: Any, replay: Callable[[str, Any], Expression] = _replay) -> Step:
    return Step(replay, operation, *(x.step if isinstance(x, Expression) else x for x in operands))


def _text_of(data: Any, shape: Shape) -> str:
    name = data.name if index_of(data) is not None and len(shape) == 1 else None
    return f"<{'x'.join(map(str, shape))} array{f' {name}' * (name is not None)}>"


def constant(value: Any) -> Expression:
    """Data as an expression, so that a discrete node can index them. An expression is returned as it is."""
    if isinstance(value, Expression):
        return value
    if isinstance(value, list | tuple) and any(isinstance(item, Expression | list | tuple) for item in value):
        return stack(value)
    array = numbers("data in an expression", value).copy()
    require(~np.isnan(array), "data in an expression", array, "numbers (to impute a value, observe it as a node)")
    require_size("data in an expression", array.size)
    text = _text_of(value, array.shape) if array.ndim else f"{array:g}"
    whole = bool(((array == np.floor(array)) & np.isfinite(array)).all())
    return Expression(
        ops.constant(array), array.shape, text, step_of("constant", array), axes_of(value, array.ndim), whole=whole
    )


def _broadcast(values: Sequence[Any]) -> tuple[list[Expression], Axes]:
    """The values joined by label, and the axes of their broadcast."""
    operands = [constant(value) for value in values]
    if not (ndim := max((operand.ndim for operand in operands), default=0)):
        return operands, ()
    operands, axes = align([operand._operand() for operand in operands])
    return operands, tuple(axes[role] for role in range(-ndim, 0))


def _common_shape(text: str, operands: Sequence[Expression]) -> Shape:
    try:
        shape = np.broadcast_shapes(*(operand.shape for operand in operands))
    except ValueError:
        shapes = " and ".join(str(operand.shape) for operand in operands)
        raise ValueError(f"in {text}, the shapes {shapes} do not broadcast") from None
    require_size(text, math.prod(shape))
    return shape


def elementwise(name: str, pattern: str, build: Callable[..., Op], whole: Callable[..., bool] = lambda _: False) -> Any:
    def function(*values: Any) -> Expression:
        operands, axes = _broadcast(values)
        shape = _common_shape(text := pattern.format(*operands), operands)
        op = ops.spread(build(*(operand.flat(shape) for operand in operands)), math.prod(shape))
        return Expression(
            op, shape, text, step_of(name, *operands), axes, whole=whole([operand.whole for operand in operands])
        )

    return function


def _comparison(name: str, symbol: str, build: Callable[[Op, Op], Op]) -> Any:
    return elementwise(name, f"({{}} {symbol} {{}})", build, lambda _: True)


def _logical(name: str, pattern: str, build: Callable[..., Op]) -> Any:
    def checked(*operands: Op) -> Op:
        if not all(
            ops.values(x) is ops.Values.DISCRETE and 0 <= ops.bounds(x)[0] <= ops.bounds(x)[1] <= 1 for x in operands
        ):
            raise ValueError("&, | and ~ take comparisons, Bernoulli nodes and masks; put each comparison in brackets")
        return build(*operands)

    return elementwise(name, pattern, checked, all)


def _unary(name: str, build: Code | Callable[[Op], Op]) -> Any:
    return elementwise(name, f"{name}({{}})", build if callable(build) else partial(ops.unary, build))


def matmul(left: Any, right: Any, *, ieee: bool = False) -> Expression:
    """Unless `ieee`, a zero in finite data switches off what it multiplies, as in `arithmetic.product`."""
    b = constant(right)
    if hasattr(left, "tocoo") and b.shape == left.shape[1:]:
        entries = left.tocoo()
        values = numbers("a sparse matrix", entries.data).copy()
        require(np.isfinite(values), "a sparse matrix", values, "finite")
        parts = left.shape, entries.row.astype(np.intp), entries.col.astype(np.intp), values
        step = step_of("sparse_product", *parts, b)
        return Expression(ops.linear(Matrix(*parts), b.op), left.shape[:1], f"(<sparse matrix> @ {b})", step)
    a = left if hasattr(left, "tocoo") else constant(left)
    text = f"({a if isinstance(a, Expression) else '<sparse matrix>'} @ {b})"
    if not (isinstance(a, Expression) and 0 < a.ndim < 3 and 0 < b.ndim < 3 and a.shape[-1] == b.shape[0]):
        raise ValueError(f"in {text}, the shapes {a.shape} and {b.shape} cannot be multiplied")
    require_size(text, a.size * b.size // b.shape[0])
    roles = [*["row"] * (a.ndim - 1), "inner"], ["inner", *["column"] * (b.ndim - 1)]
    axes = a.axes[:-1] + b.axes[1:]
    (a, b), _ = align([x._operand()._replace(roles=own) for x, own in zip((a, b), roles, strict=True)])
    kinds = ops.values(a.op), ops.values(b.op)
    ieee = ops.Values.ANY in kinds and (ieee or ops.Values.DISCRETE not in kinds)
    op = ops.matrix_product(a.op, b.op, a.places().reshape(-1, b.shape[0]), b.places().reshape(b.shape[0], -1), ieee)
    return Expression(op, a.shape[:-1] + b.shape[1:], text, step_of("matmul", a, b), axes)


def _sparse_product(shape: tuple[int, int], rows: Any, columns: Any, values: Any, x: Expression) -> Expression:
    from scipy import sparse

    return x.__rmatmul__(sparse.coo_array((values, (rows, columns)), shape))


def _joined_axes(parts: list[Expression], axis: int | None, is_new: bool) -> tuple[list[Expression], Axes | None]:
    """The parts joined by label along all axes but the one that joins them, and the axes of the result."""
    ndims = {part.ndim + is_new for part in parts}
    if len(ndims) != 1 or axis is None or not -(ndim := ndims.pop()) <= axis < ndim:
        return parts, None
    axis %= ndim
    labels = [] if is_new else [part.axes[axis].labels for part in parts]
    roles = [place for place in range(ndim) if place != axis or not is_new]
    operands = [
        part._operand()._replace(roles=[(place, k * (place == axis)) for place in roles])
        for k, part in enumerate(parts)
    ]
    parts, found = align(operands)
    found[axis, 0] = Axis(labels[0].append(labels[1:]) if labels and all(x is not None for x in labels) else None)
    return parts, tuple(found[place, 0] for place in range(ndim))


def _joined(how: Any, values: Sequence[Any], axis: int) -> Expression:
    parts = [constant(value) for value in values]
    text = f"[{', '.join(map(str, parts[:5]))}{', ...' * (len(parts) > 5)}]"
    parts, axes = _joined_axes(parts, axis, is_new=how is np.stack)
    starts = np.cumsum([0] + [part.size for part in parts])
    try:
        places = how([start + part.places() for start, part in zip(starts, parts, strict=False)], axis)
    except ValueError as error:
        raise ValueError(f"{text} cannot be joined: {error}") from None
    op = ops.gather(ops.concatenate([part.op for part in parts]), places)
    return Expression(
        op, places.shape, text, step_of(how.__name__, axis, *parts), axes, whole=all(part.whole for part in parts)
    )


def stack(values: Sequence[Any], axis: int = 0) -> Expression:
    """Join nodes, expressions and data of one shape along a new axis."""
    return _joined(np.stack, values, axis)


def where(condition: Any, if_true: Any, if_false: Any) -> Expression:
    """Choose by a comparison, a Bernoulli node or a mask."""
    operands, axes = _broadcast([condition, if_true, if_false])
    test, yes, no = operands
    shape = _common_shape(text := f"where({test}, {yes}, {no})", operands)
    low, high = ops.bounds(test.op)
    if not (test.whole and low >= 0 and high <= 1):
        raise ValueError(f"in {text}, the condition must be a comparison, a Bernoulli node or a mask")
    first, second = (np.broadcast_to(branch.places(), shape) for branch in (no, yes))
    index = ops.constant(first) + test.flat(shape) * ops.constant(no.size + second - first)
    op = ops.select(ops.concatenate([no.op, yes.op]), index)
    return Expression(op, shape, text, step_of("where", *operands), axes, whole=yes.whole and no.whole)


def exp(x: Any) -> Expression:
    """The exponential of a node or an expression, entry by entry."""
    return FUNCTIONS["exp"](x)


def log(x: Any) -> Expression:
    """The natural logarithm of a node or an expression, entry by entry."""
    return FUNCTIONS["log"](x)


def sqrt(x: Any) -> Expression:
    """The square root of a node or an expression, entry by entry."""
    return FUNCTIONS["sqrt"](x)


def logistic(x: Any) -> Expression:
    """1 / (1 + exp(-x))."""
    return FUNCTIONS["expit"](x)


def normal_cdf(x: Any) -> Expression:
    """The standard normal distribution function, or inverse probit. Its logarithm is accurate in both tails."""
    return FUNCTIONS["ndtr"](x)


FUNCTIONS: dict[str, Callable[..., Expression]] = {  # by the name of the NumPy or SciPy ufunc
    "add": elementwise("add", "({} + {})", Op.__add__, all),
    "subtract": elementwise("subtract", "({} - {})", Op.__sub__, all),
    "multiply": elementwise("multiply", "({} * {})", arithmetic.product, all),
    "divide": elementwise("divide", "({} / {})", arithmetic.quotient),
    "power": elementwise("power", "({} ** {})", arithmetic.power),
    "matmul": matmul,
    "negative": Expression.__neg__,
    "absolute": Expression.__abs__,
    "square": elementwise("square", "({} ** 2)", lambda x: x**2),
    "sqrt": elementwise("sqrt", "sqrt({})", lambda x: x**0.5),
    "exp": elementwise("exp", "exp({})", ops.exp),
    "log": elementwise("log", "log({})", ops.log),
    "log1p": elementwise("log1p", "log1p({})", lambda x: ops.log1m(-x)),
    "tanh": elementwise("tanh", "tanh({})", partial(ops.unary, Code.TANH)),
    "gammaln": elementwise("gammaln", "gammaln({})", arithmetic.log_gamma),
    "logaddexp": elementwise("logaddexp", "logaddexp({}, {})", partial(ops.binary, Code.LOG_ADD_EXP)),
    "expit": elementwise("expit", "logistic({})", lambda x: ops.unary(ops.LOGISTIC, x)),
    "logit": elementwise("logit", "logit({})", lambda x: ops.log(x) - ops.log1m(x)),
    "expm1": _unary("expm1", Code.EXPM1),
    "log10": _unary("log10", lambda x: ops.log(x) * (1 / math.log(10))),
    "log2": _unary("log2", lambda x: ops.log(x) * (1 / math.log(2))),
    "sin": _unary("sin", Code.SIN),
    "cos": _unary("cos", Code.COS),
    "tan": _unary("tan", lambda x: ops.unary(Code.SIN, x) / ops.unary(Code.COS, x)),
    "arcsin": _unary("arcsin", Code.ARCSIN),
    "arccos": _unary("arccos", Code.ARCCOS),
    "arctan": _unary("arctan", Code.ARCTAN),
    "sinh": _unary("sinh", lambda x: 0.5 * (ops.unary(Code.EXPM1, x) - ops.unary(Code.EXPM1, -x))),
    "cosh": _unary("cosh", lambda x: 0.5 * (ops.exp(x) + ops.exp(-x))),
    "arcsinh": _unary("arcsinh", Code.ARCSINH),
    "arctanh": _unary("arctanh", lambda x: 0.5 * (ops.log1m(-x) - ops.log1m(x))),
    "ndtr": _unary("ndtr", lambda x: ops.exp(ops.unary(Code.LOG_NORMAL_CDF, x))),
    "log_ndtr": _unary("log_ndtr", Code.LOG_NORMAL_CDF),
    "maximum": elementwise("maximum", "maximum({}, {})", ops.maximum, all),
    "minimum": elementwise("minimum", "minimum({}, {})", ops.minimum, all),
    "logical_and": _logical("logical_and", "({} & {})", Op.__mul__),
    "logical_or": _logical("logical_or", "({} | {})", ops.maximum),
    "logical_not": _logical("logical_not", "~{}", lambda x: 1.0 - x),
    "less": _comparison("less", "<", ops.less),
    "greater": _comparison("greater", ">", lambda a, b: ops.less(b, a)),
    "less_equal": _comparison("less_equal", "<=", ops.less_equal),
    "greater_equal": _comparison("greater_equal", ">=", lambda a, b: ops.less_equal(b, a)),
    "equal": _comparison("equal", "==", arithmetic.equal),
    "not_equal": _comparison("not_equal", "!=", lambda a, b: 1.0 - arithmetic.equal(a, b)),
}
_COMPOSED: dict[str, Callable[..., Any]] = {  # ufuncs that are stated as several of those
    "positive": lambda x: x,
    "reciprocal": lambda x: 1 / x,
    "exp2": lambda x: 2**x,
    "log_expit": lambda x: -np.logaddexp(0, -x),
    "arccosh": lambda x: np.arcsinh(sqrt(x - 1) * sqrt(x + 1)),
}
ARRAY_FUNCTIONS: dict[str, Callable[..., Any]] = {  # `functions` adds the rest
    "where": where,
    "stack": stack,
    "concatenate": lambda values, axis=0: _joined(np.concatenate, values, axis),
    "dot": matmul,
    "sum": Expression.sum,
    "mean": Expression.mean,
    "shape": lambda x: x.shape,
    "ndim": lambda x: x.ndim,
}
OPERATIONS: dict[str, Callable[..., Any]] = {  # users' files depend on these names and arguments
    **FUNCTIONS,
    "constant": constant,
    "transpose": lambda x: x.T,
    "reshape": Expression.reshape,
    "sum": Expression.sum,
    "index": lambda x, *keys: Expression._indexed(x, tuple(... if isinstance(key, str) else key for key in keys)),
    "sparse_product": _sparse_product,
    "stack": lambda axis, *parts: stack(parts, axis),
    "concatenate": lambda axis, *parts: _joined(np.concatenate, parts, axis),
    "where": where,
}
