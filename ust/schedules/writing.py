"""Schedules as text."""

import hashlib
import textwrap
from collections.abc import Iterator, Mapping

from ust.codegen.schedule import Loop
from ust.codegen.target import host
from ust.formats.axes import Dimension
from ust.formats.storage import ArrayType
from ust.planner.splits import Split

from .nests import Choices, Document, Entry, Nest, Operand
from .notation import written

VERSION = 1
# The words for a loop's and a copy's fields.
LOOP_FLAGS = {"preloads": "preload", "jams": "jam", "interleaved": "interleave"}
LOOP_COUNTS = {
    "partial_sums": "partial sums",
    "lookahead": "runs",
    "prefetch": "prefetch",
    "anticipates": "fetch rows",
    "extent": "extent",
}
COPY_FLAGS = {"private": "for each thread", "optional": "unless aligned"}


def text(document: Document) -> str:
    target = next((entry.nest.target for entry in document.entries), None) or host()
    head = [f"ust schedule {VERSION}", f"target {target.name}"]
    head += (f"# {line}" for remark in document.remarks for line in remark.splitlines())
    blocks = ["\n".join(head)]
    for group in document.groups:
        block = "\n\n".join("\n  ".join(_lines(entry)) for entry in group.entries)
        if group.label:
            opening = f"fusion {group.label}: tiles {_assigned(group.tiles)}"
            block = f"{opening}\n{textwrap.indent(block, '  ')}\nend"
        blocks.append(block)
    return "\n\n".join(blocks) + "\n"


def digest(*parts: object) -> str:
    return "h" + hashlib.sha256("\n".join(map(str, parts)).encode()).hexdigest()[:15]


def identity(nest: Nest) -> str:
    """Equal for nests that differ only in their names and sizes."""
    nest = nest.anonymous
    operands = (_operand(each._replace(positions=())) for each in nest.operands)
    return digest(nest.target.name, sorted(map(str, nest.tiled)), *_assignment(nest), *operands)


def _assigned(sizes: Mapping[Dimension, int]) -> str:
    return ", ".join(f"{index}={size}" for index, size in sizes.items())


def _clauses(head: str, clauses: list[str]) -> str:
    return f"{head}: {'; '.join(clauses)}" if clauses else head


def _lines(entry: Entry) -> Iterator[str]:
    yield from _assignment(entry.nest)
    yield from map(_operand, entry.nest.operands)
    yield f"sizes {_assigned(dict(entry.nest.sizes))}".rstrip()
    if not entry.fusion:
        yield f"serves {'any size' if entry.any_size else 'these sizes'}"
    yield from _choices(entry.choices, entry.nest)


def _assignment(nest: Nest) -> Iterator[str]:
    assignment = nest.assignment
    yield f"nest {written(assignment.output)} = {written(assignment.value)}"
    slots = [f"slots of {written(assignment.pattern)}"] if assignment.pattern else []
    yield "; ".join([f"in {assignment.dtype.name}", *slots, *["watched"] * assignment.watch])


def _array(name: str, type: ArrayType) -> str:
    return f"{name} {type.dtype.name}[{', '.join('1' if x else '*' for x in type.contiguous)}]"


def _operand(operand: Operand) -> str:
    type, format = operand.type, operand.type.format
    plain = format.is_strided and format.axes == format.dimensions
    clauses = ["dense" if plain else str(format.transposed(range(format.ndim)))]
    clauses.append(_array("val", type.val))
    for k, (level, arrays) in enumerate(zip(format.levels, type.indices)):
        clauses += (_array(f"{name}{k}", each) for name, each in zip(level.arrays, arrays))
    if type.overhanging:
        clauses.append(f"overhangs {', '.join(sorted(map(str, type.overhanging)))}")
    if operand.leader:
        clauses.append(f"slots of {operand.leader}")
    if operand.positions:
        clauses.append(f"positions {', '.join(map(str, operand.positions))}")
    return _clauses(f"operand {operand.name}", clauses)


def _choices(choices: Choices, nest: Nest) -> Iterator[str]:
    schedule = choices.schedule
    freedoms = ["reassociate"] * choices.reassociates + ["fma"] * schedule.fused
    yield f"arithmetic {', '.join(freedoms) or 'strict'}"
    if not nest.on_cpu:
        clauses = ["atomic"] * schedule.atomic + ["tile product"] * schedule.tiled
        shares = [f"share {schedule.share}"] * bool(schedule.share)
        yield _clauses(f"group {schedule.group}", clauses + shares)
    elif not nest.tiled:
        yield f"tasks {_tasks(choices.split)}"
    for access, pack in choices.copies:
        flags = [words for name, words in COPY_FLAGS.items() if getattr(pack, name)]
        yield _clauses(f"copy {written(access)}", flags)
    if choices.staged:
        yield "stage"
    if choices.contiguous:
        yield f"contiguous {choices.contiguous}"
    yield from map(_loop, schedule.loops)


def _tasks(split: Split) -> str:
    if split.axis is None:
        return "one"
    verb = "share" if split.private or split.slots else "filter" if split.filters else "own"
    return _clauses(f"{verb} {split.axis}", ["share long rows"] * (split.long_rows is not None))


def _loop(loop: Loop) -> str:
    plain = Loop(loop.axis)
    clauses = [f"steps {', '.join(map(str, loop.steps))}"] * (loop.steps != plain.steps)
    for name, words in LOOP_COUNTS.items():
        if (count := getattr(loop, name)) != getattr(plain, name):
            clauses.append(f"{words} {count}")
    clauses += (words for name, words in LOOP_FLAGS.items() if getattr(loop, name))
    if loop.spread:
        clauses.append(f"spread {'xyz'[loop.spread - 1]}")
    return _clauses(f"for {loop.axis}", clauses)
