"""Random formats and arrays, and an oracle that reads storage by the rules in docs/formats.md."""

import ctypes
import itertools

import numpy as np
from numpy.lib.array_utils import byte_bounds

import ust
from ust.codegen.kernel.interpreter import interpret
from ust.codegen.kernel.nodes import Buffer
from ust.formats.levels import (
    Bitmap,
    CompactRange,
    ConstOffset,
    Delta,
    Ell,
    Sliced,
    Structured,
    VarOffset,
)

DTYPES = [
    *("float32", "float64", "float16", "bfloat16", "complex64", "complex128"),
    *("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "bool"),
]
CODED = [
    *(Delta(1), Delta(2, packed=True), Delta(9), ConstOffset(), VarOffset(), CompactRange()),
    *(Bitmap(), Bitmap(), Ell(), Sliced(4, 8), Sliced(8, 512), Structured(16)),
]
EXTENTS = [0, 1, 2, 3, 5, 8, 13, 17]


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def random_format(rng, ndim):
    """A valid format that can hold any pattern."""
    names = ust.dimensions(" ".join("abcde"[:ndim]))
    axes = list(names)
    if ndim > 1 and rng.random() < 0.25:
        first, second = rng.choice(ndim, 2, replace=False)
        a, b = names[first], names[second]
        axes[first] = pick(rng, [a + b, a - b, b - a])
    for _ in range(pick(rng, [0, 0, 0, 1, 1, 2, 3])):
        axis, size = axes.pop(rng.integers(len(axes))), pick(rng, [2, 3, 4, 6, 16])
        axes += [axis // size, axis % size]
    axes = [axes[n] for n in rng.permutation(len(axes))]
    levels = []
    while len(levels) < len(axes):
        left = len(axes) - len(levels)
        kind = pick(rng, ["dense", "dense", "range", "compressed", "compressed", "run", "coded"])
        if kind == "run" and left > 1:
            levels += [ust.Compressed(unique=False), *[ust.Singleton()] * rng.integers(1, left)]
        elif kind == "coded":
            levels.append(pick(rng, CODED))
        elif kind in ("dense", "range"):
            levels.append(ust.Dense() if kind == "dense" else ust.Range())
        else:
            properties = {"unique": rng.random() < 0.85, "ordered": rng.random() < 0.85}
            widths = {"pos_bits": pick(rng, [None, None, 16, 64])}
            widths["crd_bits"] = pick(rng, [None, None, 8, 16, 64])
            levels.append(ust.Compressed(**{k: bool(v) for k, v in properties.items()}, **widths))
    if any(isinstance(level, ConstOffset) and axis.signed for axis, level in zip(axes, levels)):
        return random_format(rng, ndim)
    try:
        return ust.TensorFormat(names, list(zip(axes, levels)))
    except ust.FormatError:  # a level is redundant, or a coded one is out of place
        return random_format(rng, ndim)


def random_values(rng, shape, dtype, density=1.0):
    """Small whole numbers, so that every type sums them exactly in any order."""
    dtype = np.dtype(dtype)
    values = rng.integers(0 if dtype.kind in "ub" else -2, 3, shape)
    if dtype.kind == "c":
        values = values + 1j * rng.integers(-2, 3, shape)
    return np.asarray(values * (rng.random(shape) < density)).astype(dtype)


def restrided(rng, array, module=np):
    """The same values with their axes reordered, reversed or spaced out in memory."""
    if rng.random() < 0.4 or not array.ndim:
        return module.asarray(array)
    order, steps = rng.permutation(array.ndim), rng.choice([1, 1, 2, -1], array.ndim)
    room = module.zeros([array.shape[d] * abs(steps[d]) for d in order], array.dtype)
    view = room.transpose(np.argsort(order).tolist())[
        tuple(slice(None, None, int(n)) for n in steps)
    ]
    view[...] = module.asarray(array)
    return view


def scrambled(rng, dense):
    """A COO view with entries out of order, each stored as two that add up to it."""
    coords = np.tile(np.nonzero(dense), 2)
    values = dense[np.nonzero(dense)]
    values = np.concatenate([values, np.zeros_like(values)])
    order = rng.permutation(len(values))
    crd = {k: restrided(rng, row[order]) for k, row in enumerate(coords)}
    pos = {0: [0, len(values)]}
    return ust.from_levels("coo", dense.shape, pos, crd, restrided(rng, values[order]))


def stored_entries(tensor):
    """Each slot's level coordinates and value, in storage order."""
    format, extents = tensor.format, dict(zip(tensor.format.dimensions, tensor.shape))
    slots = [((), 0)]
    for k, (axis, level) in enumerate(zip(format.axes, format.levels)):
        low, high = axis.interval(extents)
        if level.name == "compressed":
            pos, crd = tensor.pos(k).tolist(), tensor.crd(k).tolist()
            assert len(pos) == len(slots) + 1 or format.is_coded
            slots = [((*at, crd[q]), q) for at, p in slots for q in range(pos[p], pos[p + 1])]
        elif level.name == "singleton":
            slots = [((*at, int(tensor.crd(k)[p])), p) for at, p in slots]
        elif level.coded:
            children = _decoder(tensor, k, low, len(slots))
            slots = [((*at, c), q) for at, p in slots for c, q in children(p, at)]
        else:
            size = high - low
            slots = [((*at, low + c), p * size + c) for at, p in slots for c in range(size)]
    values = tensor.val.ravel()
    assert len(values) == len(slots) or any(level.interleaves for level in format.levels)
    return [(at, values[p]) for at, p in slots]


def _decoder(tensor, k, origin, parents):
    """A function from a parent to its children's coordinates and positions."""
    format, level = tensor.format, tensor.format.levels[k]
    arrays = {name: tensor.indices(name, k).tolist() for name in level.arrays}
    pos, crd = arrays.get("pos"), arrays.get("crd")

    def children(p, at):
        if level.name == "structured":
            return [(crd[q], q) for q in range(p * level.n, (p + 1) * level.n)]
        if level.name == "ell":
            return [(crd[q], q) for q in range(p, p + parents * arrays["length"][p], parents)]
        if level.name == "sliced":
            place = p - p % level.window + arrays["place"][p]
            assert arrays["order"][place] == p % level.window
            first = pos[place // level.height] + place % level.height
            slots = [first + slot * level.height for slot in range(arrays["length"][place])]
            return [(crd[q], q) for q in slots]
        if level.name == "compact_range":
            points = (
                dict(zip(format.dimensions, each))
                for each in np.ndindex(*np.maximum(tensor.shape, 1))
            )
            inside = {
                format.axes[k].at(each) for each in points if format.axes[k - 1].at(each) == at[-1]
            }
            return [(c, pos[p] + c) for c in sorted(inside)]
        positions = range(pos[p], pos[p + 1])
        if level.name == "bitmap":
            return zip((c for c in range(64) if crd[p] >> c & 1), positions, strict=True)
        if level.name == "delta":
            each, bits = 8 // level.bits if level.packed else 1, level.bits
            gaps = (crd[q // each] >> q % each * bits & (1 << bits) - 1 for q in positions)
            return zip(
                (origin - 1 + c for c in itertools.accumulate(gap + 1 for gap in gaps)), positions
            )
        return zip(
            itertools.count(crd[p] if level.name == "var_offset" else level.offset), positions
        )

    return children


def assert_stores(tensor, dense):
    """The tensor's arrays hold exactly `dense`, sorted and without duplicates."""
    entries = stored_entries(tensor.to("cpu"))
    keys = [at for at, _ in entries]
    assert keys == sorted(set(keys))
    format = tensor.format
    expected = {
        tuple(int(axis.at(dict(zip(format.dimensions, point)))) for axis in format.axes): dense[
            point
        ]
        for point in itertools.product(*map(range, dense.shape))
        if dense[point]
    }
    assert {at: value for at, value in entries if value} == expected
    assert (tensor.shape, tensor.dtype) == (dense.shape, dense.dtype)


def assert_same(actual, expected):
    actual = actual.get() if hasattr(actual, "get") else actual
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_array_equal(actual.astype(complex), expected.astype(complex))


def dense_product(a, b, dtype):
    wide = complex if np.dtype(dtype).kind == "c" else np.int64
    return np.asarray(a.astype(wide) @ b.astype(wide)).astype(dtype)


def interpreting(stages, inputs, brief):
    """A stand-in for `launch.prepare`."""

    def run(*memories):
        given = dict(zip(inputs, memories))
        for stage in stages:
            for task in reversed(range(stage.tasks)):
                arguments = {"thread": task % stage.threads}
                for parameter in stage.kernel.parameters:
                    if isinstance(parameter, Buffer):
                        array, offset = stage.place(parameter.name, task, given)
                        arguments[parameter.name] = _flat(array, parameter.dtype, offset)
                    elif parameter.name != "thread":
                        arguments[parameter.name] = stage.scalar(parameter.name, task, given)
                interpret(stage.kernel, arguments)

    return run


def _flat(array, dtype, offset):
    """All the memory that an array covers, and where in it the buffer starts."""
    low, high = byte_bounds(array) if array.size else [array.ctypes.data] * 2
    raw = np.frombuffer((ctypes.c_char * (high - low)).from_address(low), np.uint8)
    return raw.view(dtype), (array.ctypes.data - low) // dtype.itemsize + offset
