"""One pass over index arrays that nobody has vouched for. It reads only within their lengths."""

from collections.abc import Callable, Sequence

from ust.formats.dtypes import INT64, DType

from ..kernel.algebra import cast, constant, lane_sum, load, ramp, zero
from ..kernel.builder import KernelBuilder, parameter
from ..kernel.nodes import FALSE, TRUE, Buffer, Expr, Kernel, Type

# A row for each task: its count of faults, and for each column, of descents and of ties.
FACTS = Buffer("facts", INT64, writable=True)


def lower_survey(pos_type: DType, crd_type: DType, width: int, lanes: int) -> Kernel:
    """All neighbours are compared in one flat loop, and those in two segments then taken back."""
    builder, task, tasks = KernelBuilder(), parameter("task"), parameter("tasks")
    pos, columns = Buffer("pos", pos_type), [Buffer(f"crd{k}", crd_type) for k in range(width)]
    parents, count = parameter("parents"), parameter("count")
    extents = [parameter(f"extent{k}") for k in range(width)]
    totals = [builder.variable("total", 0) for _ in range(1 + 2 * width)]

    def outside(at: Expr) -> Expr:
        stored = [builder.let("crd", load(column, at)) for column in columns]
        tests = [(x < 0) | (x >= cast(n, crd_type)) for x, n in zip(stored, extents)]
        return sum(tests[1:], tests[0])

    def compared(at: Expr, mask: Expr) -> list[Expr]:
        """Whether the entry sorts before the last, or ties with it, by its first few columns."""
        found, falls, ties = list[Expr](), FALSE, mask
        for column in columns:
            this, last = (builder.let("crd", load(column, at - n, mask)) for n in range(2))
            falls = falls | (ties & (this < last))
            ties = ties & this.equals(last)
            found += falls, ties
        return found

    def boundaries(parent: Expr) -> list[Expr]:
        start, stop = (builder.let("pos", cast(load(pos, parent + n), INT64)) for n in range(2))
        # Of the segments that start at one position, only the last has entries.
        inner = builder.let("inner", (start > 0) & (start < stop) & (start < count))
        return [stop < start, *compared(start, inner)]

    def tally(tests: Callable[[Expr], Sequence[Expr]], first: int, stop: Expr, sign: int) -> None:
        """Count where each test holds, in this task's share of a range."""
        low, high = (
            builder.let("edge", first + (stop - first) * (task + n) // tasks) for n in (0, 1)
        )
        middle = builder.let("middle", high - (high - low) % lanes)
        for step, begin, end in ((lanes, low, middle), (1, middle, high)):
            counters = [builder.variable("found", zero(Type(crd_type, step))) for _ in totals]
            for at in builder.count("at", begin, end, step):
                for counter, test in zip(counters, tests(ramp(at, step))):
                    builder.assign(counter, counter + cast(test, crd_type))
            for n, (total, counter) in enumerate(zip(totals, counters)):
                builder.assign(total, total + cast(lane_sum(counter), INT64) * (sign if n else 1))

    first, last = (cast(load(pos, at), INT64) for at in (constant(0), parents))
    builder.assign(totals[0], cast(first.differs(0) | last.differs(count), INT64))
    with builder.when(count > 0):
        builder.assign(totals[0], totals[0] + cast(outside(constant(0)), INT64))
    tally(lambda at: [outside(at), *compared(at, TRUE)], 1, count, 1)
    tally(boundaries, 0, parents, -1)
    for n, total in enumerate(totals):
        builder.store(FACTS, task * len(totals) + n, total)
    return builder.finish("survey")


def lower_summary(width: int) -> Kernel:
    """The first word of the facts gets a bit for each count: whether it is other than zero."""
    builder, words = KernelBuilder(), 1 + 2 * width
    bits = builder.variable("bits", 0)
    for n in range(words):
        total = builder.variable("total", 0)
        for task in builder.count("task", 0, parameter("tasks")):
            builder.assign(total, total + load(FACTS, task * words + n))
        builder.assign(bits, bits + cast(total.differs(0), INT64) * 2**n)
    builder.store(FACTS, constant(0), bits)
    return builder.finish("summary")
