"""Each GPU schedule is reached, and NVRTC compiles it into registers. No device is needed."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
from gpu_cases import CASES
from support import CODED, DTYPES, pick, random_format, random_values, scrambled

import ust
from ust.codegen.cuda import nvrtc, printer
from ust.codegen.lowering import coding, expansion
from ust.codegen.target import Gpu

ARCHITECTURES = ["sm_80", "sm_90"]


@pytest.fixture(scope="module")
def compiler():
    try:
        nvrtc.compile("", Gpu("sm_90"))
    except ImportError:
        pytest.skip("needs NVRTC")


def lean_ptx(plan, architecture):
    compiled = nvrtc.compile(plan.source, Gpu(architecture))
    local = re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", compiled.log)
    assert set(local) == {"0"}, compiled.log
    assert "warning" not in compiled.log
    return compiled.ptx


@pytest.mark.parametrize("name", CASES)
def test_the_schedule_is_reached(name):
    plan = ust.plan(ust.matmul, *CASES[name].arguments(), target="sm_90")
    assert re.search(CASES[name].plan, re.sub(r"\n +", "\n", str(plan))), plan


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("name", CASES)
def test_products_compile(compiler, name, architecture):
    plan = ust.plan(ust.matmul, *CASES[name].arguments(), target=architecture)
    assert re.search(CASES[name].instruction, lean_ptx(plan, architecture))


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize(
    "holds", [lambda y: y + 1 > y, lambda y: abs(y) >= 0, lambda y: y * y >= 0], ids=range(3)
)
def test_integers_wrap_around(compiler, holds, dtype):
    """If they could not, each of these would be true, and the kernel would read nothing."""
    tensor, x = ust.asarray(np.eye(4, dtype=dtype), "csr"), np.ones(4, dtype)
    plan = ust.plan(ust.matmul, tensor, x, epilog=holds, target="sm_90")
    assert "ld.global" in lean_ptx(plan, "sm_90")


def test_unrolled_loads_are_all_in_flight_before_the_first_sum():
    source = ust.plan(ust.matmul, *CASES["csr, runs"].arguments(), target="sm_90").source
    steps = re.findall(r"A_crd1\[|load_run\(x|fmaf", source)
    assert steps[:12] == ["A_crd1["] * 4 + ["load_run(x"] * 4 + ["fmaf"] * 4


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(
    ("source", "target"),
    [("dense", "csr"), ("csr", "csc"), ("csr", "bsr(2, 2)"), ("dia", "coo"), ("coo", "dense")],
)
def test_conversions_compile(compiler, source, target, architecture):
    tensor = ust.asarray(np.eye(8, dtype=np.float32), source)
    lean_ptx(ust.plan(ust.Tensor.convert, tensor, target, target=architecture), architecture)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_sums_compile(compiler, architecture):
    tensor = ust.asarray(np.eye(8), "csr")
    lean_ptx(ust.plan(ust.add, tensor, tensor, target=architecture), architecture)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_kernels_around_cusparselt_compile(compiler, dtype, architecture):
    tensor = ust.asarray(np.eye(16).astype(dtype), "structured(2, 4)")
    product = ust.plan(ust.matmul, tensor, np.ones((16, 128), dtype), target=architecture)
    kernels = [
        expansion.lower_expansion(tensor._current().storage.type, 4),
        expansion.lower_search(tensor.dtype),
        *map(expansion.if_flagged, [expansion.lower_copy(tensor.dtype), *product._kernels]),
    ]
    ptx = lean_ptx(SimpleNamespace(source=printer.module(kernels)), architecture)
    assert re.search(r"sub\S*\.f32", ptx), "the test for NaN and infinity was folded away"


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("level", CODED, ids=str)
def test_encoding_and_inspection_compile(compiler, level, architecture):
    text = f"i: dense, j / 16: dense, j % 16: {level}"
    if level.full:
        text = f"j - i: compressed, i: {level}"
    tensor = ust.asarray(np.eye(16, dtype=np.float32), f"(i, j) -> ({text})")
    coded, plain = (
        each._current().storage for each in (tensor, tensor.convert(tensor.format.plain))
    )
    k, starts = len(coded.indices) - 1, np.dtype(np.int32)
    kernels = [
        coding.lower_sizes(plain.type, k, level),
        coding.lower_encoding(plain.type, coded.type, k, starts, tensor.dtype, False),
        *([] if level.full else [coding.lower_inspection(coded.type, k)]),
    ]
    lean_ptx(SimpleNamespace(source=printer.module(kernels)), architecture)


@pytest.mark.parametrize("dtype", DTYPES)
def test_random_formats_compile(compiler, dtype):
    """NVRTC is stricter than g++ in places, and has its own overloads."""
    rng = np.random.default_rng(DTYPES.index(dtype))
    dense = random_values(rng, (13, 17), dtype, 0.3)
    listed, format = scrambled(rng, dense), random_format(rng, 2)
    x, columns = (random_values(rng, shape, dtype) for shape in (17, (17, pick(rng, [3, 8, 70]))))
    for arguments in [
        (ust.matmul, listed, x),
        (ust.matmul, listed.convert(format), columns),
        (ust.matmul, listed.convert("csr"), np.ones(17, pick(rng, DTYPES))),
        (ust.Tensor.convert, listed, format),
    ]:
        plan = ust.plan(*arguments, target="sm_90")
        if plan.kernels:
            lean_ptx(plan, "sm_90")
