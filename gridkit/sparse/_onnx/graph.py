"""Writes ONNX nodes in the manner of NumPy. It uses operator set 18, whose nodes later ones keep.

A size is an int64 array of shape `[1]`, so that it broadcasts and joins others in a shape.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import numpy as np
import onnx_ir as ir

BOOL, INT32, INT64 = ir.DataType.BOOL, ir.DataType.INT32, ir.DataType.INT64
FLOAT, DOUBLE = ir.DataType.FLOAT, ir.DataType.DOUBLE

Function = TypeVar("Function", bound=Callable[..., Any])

_nodes: ContextVar[list[ir.Node]] = ContextVar("nodes")
_numbers = itertools.count()  # A loop's body must not repeat a name from around it.


@contextlib.contextmanager
def recording(nodes: list[ir.Node]) -> Iterator[None]:
    token = _nodes.set(nodes)
    try:
        yield
    finally:
        _nodes.reset(token)


def _operator(kind: str, dtype: ir.DataType | None = None) -> Callable[["Array", Any], "Array"]:
    return lambda left, right: op(kind, left, constant(right, left.dtype), dtype=dtype)


class Array:
    """A value in the graph. A Python number beside it takes its dtype."""

    def __init__(self, value: ir.Value) -> None:
        self.value = value

    __add__, __sub__, __mul__ = _operator("Add"), _operator("Sub"), _operator("Mul")
    __truediv__ = _operator("Div")  # Integers round towards zero.
    __mod__ = _operator("Mod")  # With the divisor's sign, as in Python.
    __matmul__ = _operator("MatMul")
    __and__, __or__ = _operator("And"), _operator("Or")
    __lt__, __le__ = _operator("Less", BOOL), _operator("LessOrEqual", BOOL)
    __gt__, __ge__ = _operator("Greater", BOOL), _operator("GreaterOrEqual", BOOL)
    equals = _operator("Equal", BOOL)

    def plus(self, tiny: float) -> "Array":
        """Adds a vector, as the exporter's optimiser takes a scalar of 1e-8 or less for zero."""
        return self + np.array([tiny])

    def __invert__(self) -> "Array":
        return op("Not", self)

    def __floordiv__(self, divisor: "Array | int") -> "Array":
        return self if divisor == 1 else (self - self % divisor) / divisor

    def __getitem__(self, index: "Array") -> "Array":
        """For two vectors. It is three times as fast as `take`."""
        return op("GatherElements", self, index)

    @property
    def dtype(self) -> ir.DataType:
        assert self.value.dtype is not None
        return self.value.dtype

    @property
    def shape(self) -> tuple[Any, ...]:
        """As torch traced it, so only an operator's arguments have one."""
        assert self.value.shape is not None
        return tuple(self.value.shape)

    def origin(self) -> ir.Value:
        """The value that this one is a copy of."""
        value = self.value
        while (node := value.producer()) is not None and node.op_type == "Identity":
            value = cast(ir.Value, node.inputs[0])
        return value

    def size(self, axis: int = 0) -> "Array":
        return op("Shape", self, start=axis, end=axis + 1, dtype=INT64)

    def to(self, dtype: ir.DataType) -> "Array":
        return self if dtype == self.dtype else op("Cast", self, to=int(dtype), dtype=dtype)

    def widened(self) -> "Array":
        """In the dtype in which gridkit takes sums."""
        return self if self.dtype == DOUBLE else self.to(FLOAT)

    def reshape(self, *sizes: "Size") -> "Array":
        """A -1 cannot stand beside a size that may be 0."""
        return op("Reshape", self, shape_of(sizes), allowzero=1)

    def shaped_like(self, other: "Array") -> "Array":
        return op("Reshape", self, op("Shape", other, dtype=INT64), allowzero=1)

    def unsqueeze(self, axis: int) -> "Array":
        return op("Unsqueeze", self, [axis])

    def transpose(self, *axes: int) -> "Array":
        return op("Transpose", self, perm=axes or (1, 0))

    def take(self, index: "Array | int", axis: int = 0) -> "Array":
        return op("Gather", self, index, axis=axis)

    def between(self, start: "Size", end: "Size") -> "Array":
        return op("Slice", self, size(start), size(end))

    def sum(self, axis: int, keep: bool = False) -> "Array":
        return op("ReduceSum", self, [axis], keepdims=int(keep))

    def cumsum(self, exclusive: bool = False) -> "Array":
        return op("CumSum", self, 0, exclusive=int(exclusive))

    def within(self, low: Any, high: Any) -> "Array":
        return all_of([self >= low, self <= high])

    def at_least(self, low: int) -> "Array":
        return where(self >= low, self, low)

    def nonzero(self) -> "Array":
        """The places at which a vector is true."""
        return op("Squeeze", op("NonZero", self, dtype=INT64), [0])

    def put(self, index: "Array", values: "Array", reduction: str = "none") -> "Array":
        """A copy of a vector with these changes. ScatterND would race where an index repeats."""
        return op("ScatterElements", self, index, values.to(self.dtype), reduction=reduction)


Size = Array | int


def _value(kind: ir.TypeProtocol, shape: ir.Shape | None = None) -> ir.Value:
    return ir.Value(name=f"sparse_{next(_numbers)}", type=kind, shape=shape)


def _node(
    kind: str, inputs: Sequence[Any], types: Sequence[Any], name: str = "", **attributes: Any
) -> list[Array]:
    values = [None if given is None else constant(given).value for given in inputs]
    outputs = [_value(each) for each in types]
    converted = ir.convenience.convert_attributes(attributes)
    name = f"{name or kind} #{next(_numbers)}"
    _nodes.get().append(ir.Node("", kind, values, converted, outputs=outputs, name=name))
    return [Array(output) for output in outputs]


def several(
    kind: str, inputs: Sequence[Any], dtypes: Sequence[ir.DataType], **attributes: Any
) -> list[Array]:
    """A node with a result for each dtype."""
    return _node(kind, inputs, [ir.TensorType(dtype) for dtype in dtypes], **attributes)


def op(kind: str, *inputs: Any, dtype: ir.DataType | None = None, **attributes: Any) -> Array:
    """A node with one result, by default of its first input's dtype. Python numbers are int64."""
    return several(kind, inputs, [dtype or inputs[0].dtype], **attributes)[0]


def constant(values: Any, dtype: ir.DataType = INT64) -> Array:
    """An array is left as it is."""
    if isinstance(values, Array):
        return values
    return op("Constant", value=ir.tensor(np.array(values, dtype.numpy())), dtype=dtype)


def size(given: Size) -> Array:
    """From a number, or from the scalar for which torch passes a symbolic one."""
    if isinstance(given, int):
        return constant([given])
    return given.reshape(1) if given.value.shape == () else given


def shape_of(sizes: Sequence[Size]) -> Array:
    if all(isinstance(each, int) for each in sizes):
        return constant(sizes)
    return concat([size(each) for each in sizes])


def concat(parts: Sequence[Array], axis: int = 0) -> Array:
    return parts[0] if len(parts) == 1 else op("Concat", *parts, axis=axis)


def full(sizes: Sequence[Size], fill: float, dtype: ir.DataType = INT64) -> Array:
    value = ir.tensor(np.array([fill], dtype.numpy()))
    return op("ConstantOfShape", shape_of(sizes), value=value, dtype=dtype)


def arange(count: Size, dtype: ir.DataType = INT64) -> Array:
    end = size(count).reshape().to(dtype)
    return op("Range", constant(0, dtype), end, constant(1, dtype))


def where(condition: Array, chosen: Array, otherwise: Any) -> Array:
    return op("Where", condition, chosen, constant(otherwise, chosen.dtype), dtype=chosen.dtype)


def all_of(conditions: Sequence[Array]) -> Array:
    return functools.reduce(Array.__and__, conditions)


def argsort(values: Array, axis: int = 0, descending: bool = False) -> Array:
    """Stable."""
    inputs, dtypes = [values, values.size(axis)], [values.dtype, INT64]
    return several("TopK", inputs, dtypes, axis=axis, largest=int(descending))[1]


def count_up_to(indices: Array) -> Array:
    """The size that holds the largest of these, or 0."""
    # ONNX Runtime's reductions are not exact for every int64.
    return op("ReduceMax", concat([indices.to(INT32), constant([-1], INT32)])).to(INT64) + 1


def checked(values: Array, is_right: Array, message: str) -> Array:
    """The same values, from nodes that fail unless all of `is_right` is true.

    ONNX has no assertion. An index out of range fails, and the error quotes the node's name.
    """
    wrong = (~is_right).reshape(-1).nonzero().size().reshape()
    zero = op("Gather", constant([0]), wrong, name=f"gridkit: {message}").to(values.dtype)
    return values | zero if values.dtype == BOOL else values + zero


def _loop(
    rounds: Array | None, body: Callable[..., Sequence[Array]], state: Sequence[Array]
) -> list[Array]:
    """`body(round, goes_on, *state)` returns whether to go on, and the next state."""
    types: list[Any] = [each.value.type for each in state]
    inputs = [_value(ir.TensorType(dtype), ir.Shape([])) for dtype in (INT64, BOOL)]
    inputs += map(_value, types)
    nodes: list[ir.Node] = []
    with recording(nodes):
        outputs = [each.value for each in body(*map(Array, inputs))]
    graph = ir.Graph(inputs, outputs, nodes=nodes, name=f"body_{next(_numbers)}")
    return _node("Loop", [rounds, constant(True, BOOL), *state], types, body=graph)


def until_empty(body: Callable[..., Sequence[Array]], *state: Array) -> list[Array]:
    """`state = body(*state)` once, and again for as long as the first array has elements."""

    def step(_: Array, __: Array, *before: Array) -> list[Array]:
        after = body(*before)
        return [op("Size", after[0], dtype=INT64) > 0, *after]

    return _loop(None, step, state)


def joined(count: Size, part: Callable[[Array], Array], first: Array) -> Array:
    """The rows of `first`, and those of `part(i)` for each i, of shape `[1]`, below the count."""
    sequence = [ir.SequenceType(ir.TensorType(first.dtype))]

    def step(number: Array, goes_on: Array, parts: Array) -> list[Array]:
        longer = _node("SequenceInsert", [parts, part(size(number))], sequence)
        return [op("Identity", goes_on), *longer]

    (parts,) = _loop(size(count).reshape(), step, _node("SequenceConstruct", [first], sequence))
    return op("ConcatFromSequence", parts, axis=0)


def shared(function: Function) -> Function:
    """Its nodes are written once for equal arguments, and kept with the first. Not for loops."""

    @functools.wraps(function)
    def call(first: Array, *others: Any) -> Any:
        key = function, *(each.value if isinstance(each, Array) else each for each in others)
        known = first.value.meta.setdefault("gridkit", {})
        if key not in known:
            known[key] = function(first, *others)
        return known[key]

    return cast(Function, call)
