"""Every operator and cast of the kernel IR, on every target, against NumPy and SciPy."""

import ctypes
import itertools
import math
import re
import shutil

import numpy as np
import pytest
from processes import python
from stand_in.compiler import Program

from ust.codegen.cpu import launch
from ust.codegen.cuda import nvrtc, printer
from ust.codegen.kernel.algebra import apply, cast, constant, lane_bits, load, ramp
from ust.codegen.kernel.builder import KernelBuilder
from ust.codegen.kernel.interpreter import interpret
from ust.codegen.kernel.nodes import Buffer
from ust.codegen.kernel.operators import CHOICES, OPERATORS
from ust.codegen.source import assembly
from ust.codegen.stages import Place, Stage
from ust.codegen.target import Gpu, host, named

DTYPES = [np.dtype(code) for code in "?bBhHiIqQfdFD"]
# Operators with conditions on their operands, which other tests reach through their users.
PARTIAL = {"div", "mod", "shl", "shr", "lowest_bit", "quotient", "from_bits", "fma", "muladd"}
ROUNDED = {"add", "sub", "mul", "divide", "sqrt", "floor_divide", "remainder", "fmod"}


def mapped(functions, arrays, target):
    """What each function of expressions gives for the elements of the arrays."""
    size = len(arrays[0])
    lanes = {"vector": host().lanes(arrays[0].dtype), "interpreter": size}.get(target, 1)
    kernel, memory = mapping(functions, arrays, lanes)
    run(kernel, memory, target)
    return [memory[f"out{n}"][:size] for n in range(len(functions))]


def mapping(functions, arrays, lanes):
    size = len(arrays[0])
    memory = {f"in{n}": np.resize(each, -(-size // lanes) * lanes) for n, each in enumerate(arrays)}
    builder, length = KernelBuilder(), len(memory["in0"])
    for start in builder.count("i", 0, length, lanes):
        index = ramp(start, lanes)
        given = [builder.let("x", load(Buffer(n, x.dtype), index)) for n, x in memory.items()]
        for n, function in enumerate(functions):
            value = function(*given)
            memory[f"out{n}"] = np.zeros(length, value.type.dtype)
            builder.store(Buffer(f"out{n}", value.type.dtype, writable=True), index, value)
    return builder.finish("mapped"), memory


def run(kernel, memory, target):
    if target == "interpreter":
        interpret(kernel, {name: (array, 0) for name, array in memory.items()})
    elif target == "stand-in":
        if not shutil.which("g++"):
            pytest.skip("needs g++")
        pointers = [np.int64(memory[each.name].ctypes.data).tobytes() for each in kernel.parameters]
        program = Program(printer.module([kernel]))
        program.run(printer.entry(kernel), (1, 1, 1), (1, 1, 1), pointers, 0)
    elif target == "nvrtc":
        pytest.importorskip("cuda.pathfinder")
        assert nvrtc.compile(printer.module([kernel]), Gpu("sm_90")).cubin
    else:
        places = {name: Place(array) for name, array in memory.items()}
        launch.prepare([Stage(kernel, places, {})], [], brief=True)()


def landmarks(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        small = np.array([0, 1, 2, 3, 7, 15, 16, 17, 63, 100, -1, -2, -3, -7]).astype(dtype)
        return np.append(small, np.array([limits.min, limits.min + 1, limits.max], dtype))
    if dtype.kind == "c":
        axis = [0.0, -0.0, 0.25, -0.5, 1, -1, 2, -3]
        return np.array([complex(*pair) for pair in itertools.product(axis, axis)], dtype)
    limits = np.finfo(dtype)
    ends = [limits.smallest_subnormal, limits.tiny, limits.eps, limits.max, np.inf, np.nan]
    sizes = np.array([0, 0.1, 0.5, 1, 1.5, 2, 2.5, 3, 10, 88.5, 100, 709.5, 740, *ends], dtype)
    return np.append(sizes, -sizes)


def scattered(dtype, count, seed):
    random = np.random.default_rng(seed)
    if dtype.kind == "c":
        return (3 * random.standard_normal(2 * count)).view(complex).astype(dtype)
    bits = random.integers(0, 2 if dtype.kind == "b" else 256, count * dtype.itemsize, np.uint8)
    if dtype.kind != "f":
        return bits.view(dtype)
    moderate = random.standard_normal(count) * 10 ** random.uniform(-3, 2.5, count)
    anywhere = np.where(np.isnan(bits.view(dtype)), 0, bits.view(dtype))
    return np.where(np.arange(count) % 4, moderate.astype(dtype), anywhere)


def samples(dtype, count=4000):
    grid = np.meshgrid(landmarks(dtype), landmarks(dtype))
    return [np.append(axis, scattered(dtype, count, seed)) for seed, axis in enumerate(grid)]


def expected(name, operands):
    """In a wider type where there is one, since NumPy's own functions are off by an ulp or more."""
    operator, dtype = OPERATORS[name], operands[0].dtype
    if dtype.kind in "fc" and name not in {"as_bits", "complex"} | (
        ROUNDED if dtype.kind == "f" else set()
    ):
        wide = np.float64 if name == "erf" or dtype.char in "fF" else np.longdouble
        operands = [each.astype(np.promote_types(dtype, wide)) for each in operands]
    with np.errstate(all="ignore"):
        return operator.function(*operands[: operator.arity]).astype(operator.result(dtype))


def wrong(found, wanted, ulps, signed_zeros=True):
    """Where two arrays differ by more than so many units in the last place."""
    if wanted.dtype.kind not in "fc":
        return found != wanted
    with np.errstate(all="ignore"):
        unit = np.spacing(np.minimum(abs(wanted), np.finfo(wanted.dtype).max / 2))
        near = np.isfinite(wanted) & (abs(found - wanted) <= ulps * unit)
    if wanted.dtype.kind == "c":
        same = ~wrong(found.real, wanted.real, ulps, False) & ~wrong(
            found.imag, wanted.imag, ulps, False
        )
        return ~(near | same)
    flipped = signed_zeros & (wanted == 0) & (np.signbit(found) != np.signbit(wanted))
    return flipped | ~(near | (found == wanted) | np.isnan(found) & np.isnan(wanted))


def operators_of(dtype):
    names = (name for name, operator in OPERATORS.items() if operator.takes(dtype))
    return [name for name in names if name not in {*PARTIAL, *CHOICES}]


def applying(name):
    return lambda *operands: apply(name, *operands[: OPERATORS[name].arity])


def faults(names, operands, target):
    found, kind = {}, operands[0].dtype.kind
    for name, result in zip(names, mapped(list(map(applying, names)), operands, target)):
        wanted, ulps = expected(name, operands), 0 if name in ROUNDED else 4
        if kind == "c":
            ulps = 64 if name == "power" else 12
        bad = wrong(result, wanted, ulps, signed_zeros=name not in ("min", "max"))
        if bad.any():
            found[name] = [bad.sum(), *(each[bad][:3] for each in (*operands, result, wanted))]
    return found


@pytest.mark.parametrize("target", ["scalar", "vector", "stand-in"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_operators_mean_what_numpy_does(dtype, target):
    assert not faults(operators_of(dtype), samples(dtype), target)


@pytest.mark.parametrize("dtype", "?bQfD")
def test_nvrtc_compiles_every_operator_and_cast(dtype):
    functions = list(map(applying, operators_of(np.dtype(dtype))))
    functions += [lambda x, _, to=to: cast(x, to) for to in DTYPES]
    functions += [lambda x, _, n=n: x + constant(n, x.type.dtype) for n in (math.inf, math.nan)]
    mapped(functions, samples(np.dtype(dtype), 0), "nvrtc")


TARGETS = ["scalar", "vector", "stand-in", "interpreter"]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("source", "?bBiqQefdFD")
@pytest.mark.filterwarnings("ignore")
def test_casts(source, target):
    values = samples(np.dtype(source), 500)[0]
    if source in "ef" and target == "vector":  # halves, and ties between them
        halves = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(source)
        values = np.concatenate([values, halves[::7], (halves[1::5] + halves[:-1:5]) / 2])
    dtypes = [*DTYPES, np.dtype("float16")]
    results = mapped([lambda x, to=to: cast(x, to) for to in dtypes], [values], target)
    for dtype, result in zip(dtypes, results):
        wanted = values.astype(dtype)
        if values.dtype.kind in "fc" and dtype.kind in "iu":
            low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
            clipped = (min(max(x, low), high) if x == x else 0 for x in values.real.tolist())
            wanted = np.array(list(map(int, clipped)), dtype)
        np.testing.assert_array_equal(result, wanted, strict=True)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("half", "finite"), [("float16", 0x7C00), ("bfloat16", 0x7F80)])
def test_a_number_beside_a_tie_rounds_to_the_nearer_half(half, finite, target):
    halves = np.arange(finite, dtype=np.uint16).view(half)
    ties = (halves[:-1].astype(float) + halves[1:].astype(float)) / 2
    for sign, (towards, nearer) in itertools.product((1, -1), [(0, halves), (np.inf, halves[1:])]):
        values = sign * np.nextafter(ties, towards)
        (result,) = mapped([lambda x: cast(x, halves.dtype)], [values], target)
        assert result.astype(float).tolist() == (sign * nearer[: len(ties)].astype(float)).tolist()


@pytest.mark.parametrize("target", TARGETS)
def test_literals_are_exact(target):
    numbers = [number for dtype in DTYPES for number in landmarks(dtype)[[0, 1, -2, -1]]]
    numbers += [np.float64(0.1), np.float64(5e-324), np.float32(-0.0), np.float16(0.1)]
    numbers += [np.complex128(complex(0.1, -math.inf)), np.complex64(complex(-0.0, math.nan))]
    functions = [lambda _, n=n: constant(n.item(), n.dtype) for n in numbers]
    results = mapped(functions, [np.zeros(16, np.float32)], target)
    assert [repr(each[0]) for each in results] == list(map(repr, numbers))


@pytest.mark.parametrize("dtype", DTYPES[:9], ids=str)
def test_an_infinity_is_the_extreme_of_a_whole_type(dtype):
    ends = [constant(end, dtype).value for end in (-math.inf, math.inf)]
    assert ends == [landmarks(dtype).min(), landmarks(dtype).max()]


@pytest.mark.parametrize("target", ["vector", "interpreter"])
@pytest.mark.parametrize("lanes", [1, 4, 16, 64])
def test_a_mask_becomes_a_word(lanes, target):
    builder, words = KernelBuilder(), Buffer("words", np.dtype("int64"), writable=True)
    memory = {"flags": np.uint8(np.arange(64) % 3 == 0), "words": np.zeros(2, np.int64)}
    flags = load(Buffer("flags", np.dtype("uint8")), ramp(constant(0), lanes))
    builder.store(words, constant(0), lane_bits(flags.equals(1)))
    builder.store(words, constant(1), builder.lowest_bit(lane_bits(flags.equals(2))))
    run(builder.finish("word"), memory, target)
    assert memory["words"].view(np.uint64).tolist() == [sum(1 << n for n in range(0, lanes, 3)), 64]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_answers_that_are_floats_come_out_exactly(dtype):
    def computed(name, *operands):
        return mapped([applying(name)], [np.array(x, dtype) for x in operands], "vector")[
            0
        ].tolist()

    whole = 2 ** np.finfo(dtype).nmant
    pairs = [(x, n) for x in range(-300, 3000) for n in range(50) if abs(x) ** n < whole]
    assert computed("power", *zip(*pairs)) == [x**n for x, n in pairs]
    roots = range(1, 200)
    assert computed("power", [x * x for x in roots], [0.5] * len(roots)) == list(roots)
    assert computed("cbrt", [x**3 for x in roots]) == list(roots)
    assert computed("log10", [10**n for n in range(11)]) == list(range(11))
    exponents = range(-149, 128)
    assert computed("log2", [2.0**n for n in exponents]) == list(exponents)
    assert computed("exp2", exponents) == [2.0**n for n in exponents]
    assert computed("cos", [0]) == computed("cosh", [0]) == computed("exp", [0]) == [1]
    assert computed("tanh", [25, -1e9]) == computed("erf", [6, -1e9]) == [1, -1]


@pytest.mark.parametrize("dtype", DTYPES[-4:], ids=str)
def test_a_lane_gets_the_bits_that_a_scalar_does(dtype):
    """So that an answer does not depend on where a loop's last vector ends."""
    functions, operands = list(map(applying, operators_of(dtype))), samples(dtype)
    for pair in zip(*(mapped(functions, operands, target) for target in ("scalar", "vector"))):
        np.testing.assert_array_equal(*pair)


@pytest.mark.parametrize("cpu", ["avx2", "sse2"])
def test_older_instruction_sets(cpu):
    if host().name not in ("avx512", "avx2"):
        pytest.skip("needs a processor that has them")
    chosen = "vector and (float or int8 or uint64 or casts) or come_out_exactly"
    python("-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", chosen, __file__, UST_CPU=cpu)


@pytest.mark.parametrize("target", ["avx512", "avx2", "sse2", "neon"])
def test_code_calls_only_the_c_library(target):
    functions = list(map(applying, operators_of(np.dtype("float32"))))
    functions += [lambda x, _, to=to: cast(x, to) for to in DTYPES]
    kernel, _ = mapping(functions, samples(np.dtype("float32"), 0), 4)
    called = set(re.findall(r"^\t(?:callq|bl)\t\*?(\w+)", assembly([kernel], named(target)), re.M))
    assert "fmodf" in called
    assert [name for name in called if not hasattr(ctypes.CDLL(None), name)] == []


def test_an_input_named_twice_does_not_displace_other_memory():
    kernel, memory = mapping([lambda x: x + 1], [np.arange(3.0)], 1)
    stage = Stage(kernel, {"in0": Place("x"), "out0": Place(memory["out0"])}, {})
    launch.prepare([stage], ["x", "x"], brief=True)(memory["in0"], memory["in0"])
    assert memory["out0"].tolist() == [1, 2, 3]


def test_zeros_of_either_sign_are_different_constants():
    real = np.dtype("float32")
    assert constant(0.0, real) != constant(-0.0, real)
    assert constant(math.nan, real) == constant(math.nan, real)
