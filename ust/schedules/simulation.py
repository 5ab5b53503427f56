"""Running stages without native code, and watching every access.

The kernel IR's own interpreter rounds as a kernel does, and takes its time. Here a kernel becomes
closures once, and every float is a double, so that rounding is far too small to hide a wrong term.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from ust.codegen.kernel import nodes as ir
from ust.codegen.kernel.operators import OPERATORS, converted
from ust.codegen.stages import Place, Stage
from ust.formats.dtypes import BOOL, INT64, Array, DType, double_type

from .memories import Memory
from .refusals import Fault

Values: TypeAlias = dict[str, Any]
Closure: TypeAlias = Callable[[Values], Any]

_MOST_STATEMENTS = 2_000_000  # in one task
_FUEL, _TASK_ENDS = "statements left", "task ends"  # no variable has such a name
_PLAIN: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "lt", "le", "eq", "ne")},
    "and": operator.and_,
    "or": operator.or_,
    "div": operator.floordiv,
    "mod": operator.mod,
}
_SCALAR: dict[str, Callable[..., Any]] = {"min": min, "max": max}


def simulate(
    stages: Sequence[Stage],
    find: Callable[[Place, ir.Buffer], Memory],
    inputs: Mapping[str, Any] = {},
) -> None:
    """Raises a `Fault` on a stray access, or if tasks of one stage touch what another writes."""
    for stage in stages:
        run, written = _compiled(stage.kernel), dict[int, Memory]()

        def end_task(written: Mapping[int, Memory] = written) -> None:
            for memory in written.values():
                memory.end_task()

        for task in range(stage.tasks * all(stage.grid)):
            values: Values = {_FUEL: _MOST_STATEMENTS, _TASK_ENDS: end_task}
            for parameter in stage.kernel.parameters:
                name = parameter.name
                if not isinstance(parameter, ir.Buffer):
                    values[name] = 0 if parameter == ir.THREAD else stage.scalar(name, task, inputs)
                    continue
                memory = find(place := stage.place(name, task, inputs), parameter)
                values[name] = memory, memory.origin + place.offset
                if parameter.writable and id(memory) not in written:
                    written[id(memory)] = memory.start_stage()
            with np.errstate(all="ignore"):
                run(values)
            end_task()
        for memory in written.values():
            memory.end_stage()


def in_place(stages: Sequence[Stage], inputs: Sequence[str], brief: bool) -> Callable[..., None]:
    """What `launch.prepare` gives, for calls whose buffers are all arrays."""

    def find(place: Any, buffer: ir.Buffer) -> Memory:
        return Memory.over(place.memory, buffer.name)

    return lambda *given: simulate(stages, find, dict(zip(inputs, given)))


@lru_cache(maxsize=256)
def _compiled(kernel: ir.Kernel) -> Closure:
    return _block(kernel.body)


def _block(block: ir.Block) -> Closure:
    steps = [step for statement in block if (step := _statement(statement))]

    def run(values: Values) -> None:
        for name, closure in steps:
            values[name] = closure(values)

    return run


def _statement(statement: ir.Statement) -> tuple[str, Closure] | None:
    """The variable that it sets, if any, and how."""
    match statement:
        case ir.Define(variable, value) | ir.Assign(variable, value):
            return variable.name, _closure(value)
        case ir.Store():
            return "", _store(statement)
        case ir.If(condition, body):
            holds, then = _closure(condition), _block(body)
            return "", lambda values: holds(values) and then(values)
        case ir.For():
            return "", _for(statement)
        case ir.While(condition, body):
            holds, again = _closure(condition), _block(body)

            def repeat(values: Values) -> None:
                while holds(values):
                    _spend(values, len(body) + 1)
                    again(values)

            return "", repeat
    return None


def _spend(values: Values, statements: int) -> None:
    values[_FUEL] -= statements
    if values[_FUEL] < 0:
        raise Fault("limit", f"checking it takes more than {_MOST_STATEMENTS:,} statements")


def _for(loop: ir.For) -> Closure:
    name, body = loop.variable.name, _block(loop.body)
    start, stop = _closure(loop.start), _closure(loop.stop)

    def run(values: Values) -> None:
        counts = range(start(values), stop(values), loop.step)
        _spend(values, len(counts) * (len(loop.body) + 1))
        for values[name] in counts:
            body(values)
            if loop.spread:
                values[_TASK_ENDS]()

    return run


def _vector(expression: ir.Expr) -> Closure:
    """Other closures may give one number for all the lanes."""
    closure, lanes = _closure(expression), expression.type.lanes
    return lambda values: x if np.ndim(x := closure(values)) else np.full(lanes, x)


def _store(store: ir.Store) -> Closure:
    name = store.buffer.name
    index, value, mask = map(_vector, (store.index, store.value, store.mask))

    def run(values: Values) -> None:
        memory, origin = values[name]
        places, stored = index(values) + origin, value(values)
        if store.mask != ir.TRUE:
            active = mask(values)
            places, stored = places[active], stored[active]
        memory.store(places, stored, store.atomic)

    return run


def _load(load: ir.Load) -> Closure:
    name, mask, lanes = load.buffer.name, _closure(load.mask), load.type.lanes
    zero = double_type(load.buffer.dtype).type(0)
    is_run = isinstance(load.index, ir.Ramp) and load.index.stride == ir.ONE
    index, first = _vector(load.index), _closure(load.index.base if is_run else load.index)  # type: ignore[attr-defined]

    def scalar(values: Values) -> Any:
        memory, origin = values[name]
        return memory.element(origin + first(values)) if mask(values) else zero

    def vector(values: Values) -> Array:
        (memory, origin), active = values[name], mask(values)
        if is_run and (active is True or np.count_nonzero(active) == lanes):
            return memory.run(origin + first(values), lanes)
        loaded, active = np.full(lanes, zero), active if np.ndim(active) else np.full(lanes, active)
        loaded[active] = memory.gather(index(values)[active] + origin)
        return loaded

    return scalar if lanes == 1 else vector


def _operation(op: ir.Op) -> Closure:
    name, operands = op.operator, list(map(_closure, op.operands))
    if name == "fma":
        a, b, c = operands
        return lambda values: a(values) * b(values) + c(values)
    is_index = op.type.lanes == 1 and op.operands[-1].type.dtype == INT64
    function = _PLAIN.get(name) or (_SCALAR.get(name) if is_index else None)
    if function is None:
        meaning = OPERATORS[name].function
        types = [double_type(each.type.dtype) for each in op.operands]
        result = double_type(op.type.dtype)
        return lambda values: np.asarray(
            meaning(*[np.asarray(each(values), type) for each, type in zip(operands, types)]),
            result,
        )[()]
    left, right = operands
    return lambda values: function(left(values), right(values))


def _cast(cast: ir.Cast) -> Closure:
    value = _closure(cast.value)
    old, new = double_type(cast.value.type.dtype), double_type(cast.type.dtype)
    if old == new:
        return value
    if cast.type.lanes == 1 and new == INT64 and np.can_cast(old, new):
        return lambda values: int(value(values))
    return lambda values: converted(np.asarray(value(values), old), new)[()]


def _constant(value: Any, dtype: DType) -> Closure:
    number = value if dtype in (INT64, BOOL) else double_type(dtype).type(value)
    return lambda values: number


def _tile(tile: ir.Tile, height: int, width: int) -> Closure:
    parts = tile.corner, tile.row_stride, tile.column_stride, tile.rows, tile.columns
    closures, (rows, columns) = list(map(_closure, parts)), np.indices((height, width))

    def matrix(values: Values) -> Array:
        corner, down, across, row_count, column_count = (each(values) for each in closures)
        (memory, origin), found = values[tile.buffer.name], np.zeros((height, width))
        inside = (rows < row_count) & (columns < column_count)
        found[inside] = memory.gather((origin + corner + rows * down + columns * across)[inside])
        return found

    return matrix


def _closure(expression: ir.Expr) -> Closure:
    match expression:
        case ir.Var(name):
            return operator.itemgetter(name)
        case ir.Op():
            return _operation(expression)
        case ir.Const(value):
            return _constant(value, expression.type.dtype)
        case ir.Load():
            return _load(expression)
        case ir.Broadcast(value):
            return _closure(value)
        case ir.Cast():
            return _cast(expression)
        case ir.Ramp(base, stride):
            first, step = _closure(base), _closure(stride)
            numbers = np.arange(expression.type.lanes)
            if stride == ir.ONE:
                return lambda values: numbers + first(values)
            return lambda values: numbers * step(values) + first(values)
    return _across_lanes(expression)


def _across_lanes(expression: ir.Expr) -> Closure:
    dtype = double_type(expression.type.dtype)
    match expression:
        case ir.Lane(value, number):
            lanes = _vector(value)
            return lambda values: lanes(values)[number]
        case ir.Shuffle(first, second, picks):
            a, b = _vector(first), _vector(second)
            places = np.array(picks if picks[1:] else picks[0])
            return lambda values: np.concatenate([a(values), b(values)])[places]
        case ir.Packed(base, mask):
            start, lanes = _closure(base), _vector(mask)
            return lambda values: lanes(values).cumsum() + (start(values) - 1)
        case ir.LaneScan(value):
            lanes = _vector(value)
            return lambda values: lanes(values).cumsum(dtype=dtype)
        case ir.LaneSum(value) | ir.LaneCount(value):
            lanes = _vector(value)
            return lambda values: lanes(values).sum(dtype=dtype)
        case ir.TileProduct(addend, left, right, height, depth):
            a, b = _tile(left, height, depth), _tile(right, depth, expression.type.lanes // height)
            total = _closure(addend)
            return lambda values: total(values) + (a(values) @ b(values)).ravel()
    raise TypeError(f"cannot simulate {expression}")
