"""2:4 products on sparse tensor cores, through cuSPARSELt.

The library multiplies from an opaque form, which it makes from a dense matrix. Values are live, so
each call expands and compresses the matrix anew on its stream, in memory that it then gives back.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import Any

from ust.codegen.cuda import launch
from ust.codegen.kernel.nodes import Kernel
from ust.codegen.lowering import expansion
from ust.codegen.stages import Place, Stage
from ust.formats.dtypes import FLOAT32, is_half
from ust.formats.format import as_format

from .. import staging
from ..gpu_program import GpuProgram
from ..problem import Problem
from ..program import SCRATCH
from ..strategy import choose
from . import cusparselt_calls
from .cusparse_calls import ALIGNMENT, Dense, check_addresses
from .cusparse_operands import Refusal, dense, require, require_version, roles
from .cusparselt_calls import Multiplier

_GROUP = 4
_OLDEST = (0, 8, 0)  # the first that can destroy all that it makes
_MOST_EXTENT, _MOST_ELEMENTS = 65535 * 32, 2**31 - 1
_SCRATCH_ALIGNMENT = 256
# Estimates. Expanding and compressing move about 16 bytes for each stored value, where a generated
# kernel reads 2 from the cache for each column; and the calls take tens of microseconds.
_WORTH_COMPRESSING = 64  # columns
_WORTH_CALLING = 2**27  # multiplications
# Loops stride over a small grid, which ends soon when the flag is down.
_SMALL_GRID = (256, 64, 1)


def is_for(problem: Problem) -> bool:
    """Whether the sparse operand is a 2:4 matrix, with its groups along either axis."""
    format, by_rows = problem.sparse.format.without_widths, as_format(f"structured(2, {_GROUP})", 2)
    return format in (by_rows, by_rows.transposed((1, 0)))


def pays(problem: Problem) -> bool:
    columns = problem.width
    return columns >= _WORTH_COMPRESSING and problem.sparse.val.size * columns >= _WORTH_CALLING


@dataclass(frozen=True, eq=False)
class Routine:
    problem: Problem
    x: Dense
    out: Dense
    multiplier: Multiplier

    def __str__(self) -> str:
        return (
            "cuSPARSELt 2:4 matmul, on values that are expanded and compressed in each call\n"
            "if `x` holds NaN or infinity, generated kernels then redo the product"
        )

    def bind(self, inputs: Sequence[str]) -> tuple[Callable[..., None], int]:
        """`run(stream, x, out, *factors, scratch)`, and how many bytes of scratch it takes."""
        problem, device, size = self.problem, self.problem.sparse.device or 0, self.x.dtype.itemsize
        program = GpuProgram(problem, choose(problem, launch.gpu(device)), inputs)
        saved_bytes = self.out.span * size * ("beta" in inputs)
        sizes = [program.scratch_bytes, 1, saved_bytes, self.out.rows * self.x.rows * size]
        rounded = (-(-n // _SCRATCH_ALIGNMENT) for n in [*sizes, *self.multiplier.sizes])
        # Each part of the scratch starts where the one before ends.
        flag, saved, *offsets, total = (n * _SCRATCH_ALIGNMENT for n in accumulate(rounded))
        places = Place(SCRATCH, flag), Place(SCRATCH, saved // size)
        stages = self._stages(program, *places, Place(SCRATCH, offsets[0] // size))
        before, after = (launch.prepare(each, [*inputs, SCRATCH], device) for each in stages)

        def run(stream: Any, *given: Any) -> None:
            named = dict(zip(inputs, given))
            x, out, memory = named["x"], named["out"], [given[-1] + at for at in offsets]
            check_addresses(x, out)
            before(stream, *given)
            factors = named.get("alpha", 1), named.get("beta", 0)
            self.multiplier.run(stream.ptr, x, out, *factors, memory)
            after(stream, *given)

        return run, total

    def _stages(
        self, program: GpuProgram, flag: Place, saved: Place, expanded: Place
    ) -> tuple[list[Stage], list[Stage]]:
        """The launches before the library's, and those after it."""
        sparse, dtype, out = self.problem.sparse, self.x.dtype, Place("out")

        def flagged(stage: Stage) -> Stage:
            kernel, buffers = expansion.if_flagged(stage.kernel), {**stage.buffers, "flag": flag}
            grid = tuple(map(min, stage.grid, _SMALL_GRID))
            return stage._replace(kernel=kernel, buffers=buffers, grid=grid)

        buffers, scalars = staging.arguments({"A": sparse}, {}, [])
        buffers |= {"dense": expanded, "flag": flag}
        expand = expansion.lower_expansion(sparse.type, _GROUP)
        before = [
            Stage(expand, buffers, scalars, grid=(sparse.positions(1),)),
            _over(self.x, expansion.lower_search(dtype), source=Place("x"), flag=flag),
        ]
        after = [step.stage for step in program.steps]
        if "beta" in program.inputs:  # redoing the product needs what the library overwrites
            copy = expansion.lower_copy(dtype)
            before.append(flagged(_over(self.out, copy, source=out, target=saved)))
            after.insert(0, _over(self.out, copy, source=saved, target=out))
        return before, list(map(flagged, after))


def _over(matrix: Dense, kernel: Kernel, **buffers: Place) -> Stage:
    lines, length = matrix.rows, matrix.columns
    if not matrix.row_major:
        lines, length = length, lines
    scalars = {"lines": lines, "length": length, "leading": matrix.leading}
    return Stage(kernel, buffers, scalars, grid=(length, lines))


def routine(problem: Problem, deterministic: bool) -> Routine:
    """For a problem that the library `is_for`. Raises Refusal."""
    accesses = {access.operand: access for access in problem.accesses}
    row, inner = roles(problem, accesses)
    require(problem.axes[0] == row, "cuSPARSELt needs the groups of four along the summed axis")
    require(all(problem.extents.values()), "an operand is empty")
    require(not deterministic, "cuSPARSELt does not promise the same bits in each run")
    x, out = dense(problem, accesses["x"], inner), dense(problem, accesses["out"], row)
    values, compute = problem.sparse.val.dtype, problem.assignment.dtype
    require(
        is_half(values) and values == x.dtype == out.dtype and compute == FLOAT32,
        "cuSPARSELt is used for float16 or bfloat16 throughout, computed in float32, "
        f"not for {values} times {x.dtype} into {out.dtype}, computed in {compute}",
    )
    _check_sizes(x, out)
    device = problem.sparse.device or 0
    name = launch.gpu(device).name
    require(int(name.removeprefix("sm_")) >= 80, f"{name} has no sparse tensor cores")
    lt = _library()
    try:
        return Routine(problem, x, out, _multiplier(lt, device, x, out))
    except lt.cuSPARSELtError as error:
        raise Refusal(f"cuSPARSELt has no plan for it: {error}") from None


_multiplier = lru_cache(maxsize=256)(Multiplier)


def _check_sizes(x: Dense, out: Dense) -> None:
    unit, extents = ALIGNMENT // x.dtype.itemsize, (out.rows, x.rows, x.columns)
    require(
        not (out.rows % (2 * unit) or x.rows % (2 * unit) or x.columns % unit),
        f"cuSPARSELt needs the sparse matrix's extents to be multiples of {2 * unit}, and the "
        f"other extent a multiple of {unit}, not {out.rows}, {x.rows} and {x.columns}",
    )
    require(
        not (x.leading % unit or out.leading % unit),
        f"cuSPARSELt needs dense strides that are multiples of {ALIGNMENT} bytes",
    )
    elements = out.rows * x.rows, x.span, out.span
    require(
        max(extents) <= _MOST_EXTENT and max(elements) <= _MOST_ELEMENTS,
        "an operand is too large for cuSPARSELt",
    )


def _library() -> Any:
    try:
        lt = cusparselt_calls.library()
        version = tuple(lt.get_property(part) for part in range(3))
    except Exception as error:  # nvmath's and its loader's errors share no narrower base
        raise Refusal(
            f"cuSPARSELt could not be loaded ({error}): "
            "pip install nvmath-python nvidia-cusparselt-cu13 (or -cu12)"
        ) from None
    require_version(version, _OLDEST, "ust", "cuSPARSELt")
    return lt
