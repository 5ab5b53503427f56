"""Text as schedules, a line at a time and within fixed limits."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from ust.codegen.expression import Assignment
from ust.codegen.schedule import Loop, Schedule, Step
from ust.codegen.target import Cpu, Target, host, named
from ust.formats.axes import MAX_EXTENT, Axis, Dimension
from ust.formats.format import as_format
from ust.planner.splits import Split
from ust.planner.strategy import Pack

from .descriptions import check_agreement, check_description, read_operand
from .nests import Choices, Document, Entry, Group, Nest, Operand
from .notation import Tokens, dtype_named, quoted, require
from .refusals import Fault, Refusal, Refused
from .writing import COPY_FLAGS, LOOP_COUNTS, LOOP_FLAGS, VERSION

MAX_TEXT, MAX_LINE, MAX_NESTS = 2**18, 2**14, 256  # characters, characters, nests
MAX_OPERANDS, MAX_INDICES, MAX_LOOPS, MAX_STEPS = 32, 12, 16, 8
MAX_COPIES, MAX_LANES, MAX_GPU_LANES = 32, 64, 1024
_MOST = {
    "partial_sums": 16,
    "lookahead": 64,
    "prefetch": 2**16,
    "extent": 1024,
    "anticipates": 1024,
}
_DESCRIBING = "in", "operand", "sizes"
_CHOOSING = "serves", "arithmetic", "tasks", "group", "copy", "stage", "contiguous", "for"
_LINES = _DESCRIBING + _CHOOSING
_REPEATED = ("operand", "copy", "for")


def read(text: str) -> Document:
    """Raises `Refused` at the first line that cannot be read."""
    if not isinstance(text, str):
        raise TypeError(f"a schedule is text, not {type(text).__name__}")
    with _at(1):
        if len(text) > MAX_TEXT:
            raise Fault("limit", f"a schedule has at most {MAX_TEXT} characters, not {len(text)}")
    reader, number = _Reader(), 1
    for number, line in enumerate(text.split("\n"), 1):
        if line := line.partition("#")[0].strip():
            with _at(number):
                reader.read(line, number)
    with _at(number):
        return reader.finish()


@contextmanager
def _at(line: int) -> Iterator[None]:
    try:
        yield
    except Refused:
        raise
    except Fault as fault:
        raise Refused(Refusal(line, fault.kind, fault.reason)) from None
    except ValueError as error:  # from a format, an axis or a loop
        reason = ascii(str(error).partition("\n")[0])[1:-1][:200]
        raise Refused(Refusal(line, "syntax", reason)) from None


def _at_most(count: int, most: int, what: str) -> None:
    if count > most:
        raise Fault("limit", f"there are at most {most} {what}")


def _assigned(tokens: Tokens, what: str, least: int) -> dict[Dimension, int]:
    def pair() -> tuple[Dimension, int]:
        index, _ = tokens.index(), tokens.expect("=")
        return index, tokens.count(what, MAX_EXTENT, least)

    pairs = tokens.several(pair) if tokens.next else ()
    require(len(dict(pairs)) == len(pairs), "an index is given twice")
    _at_most(len(pairs), MAX_INDICES, "indices in a nest")
    return dict(pairs)


class _Reader:
    def __init__(self) -> None:
        self.document, self.started, self.count = Document(), False, 0
        self.target: Target | None = None
        self.fusion: Group | None = None
        self.nest: _NestReader | None = None

    def read(self, line: str, number: int) -> None:
        _at_most(len(line), MAX_LINE, "characters in a line")
        if self.nest and line.startswith("operand "):  # a format has a parser of its own
            return self.nest.operand(line)
        tokens = Tokens(line)
        if not self.started:
            tokens.expect("ust schedule")
            if (version := tokens.count("the version", 2**31)) != VERSION:
                raise Fault("syntax", f"this ust reads version {VERSION}, not {version}")
            self.started = True
        elif self.target is None:
            tokens.expect("target")
            self.target = host() if (name := tokens.name()) == host().name else named(name)
        elif self.nest and tokens.next in _LINES:
            self.nest.read(tokens, number)
        else:
            words = "nest", "end" if self.fusion else "fusion", *(_LINES if self.nest else ())
            word = tokens.expect(*words)
            self._close()
            self._open(word, tokens, number, self.target)
        return tokens.end()

    def _open(self, word: str, tokens: Tokens, number: int, target: Target) -> None:
        self.count += word != "end"
        _at_most(self.count, MAX_NESTS, "nests and fusions in a schedule")
        if word == "nest":
            self.nest = _NestReader(tokens, number, target, self.fusion or Group([]))
        elif word == "end":
            self.fusion = None
        else:
            require(isinstance(target, Cpu), "only a CPU fuses nests by tiles")
            label, _ = tokens.name(), tokens.expect(": tiles")
            self.fusion = Group([], label, _assigned(tokens, "a tile's size", 1))
            require(self.fusion.tiles, "a fusion needs tiles, as in `tiles i=32`")
            self.document.groups.append(self.fusion)

    def _close(self) -> None:
        if self.nest is None:
            return
        entry, self.nest = self.nest.finish(), None
        if self.fusion:
            self.fusion.entries.append(entry)
        else:
            self.document.groups.append(Group([entry]))

    def finish(self) -> Document:
        require(self.started, f"expected `ust schedule {VERSION}`")
        self._close()
        require(not self.fusion, "expected `end`, to close the fusion")
        return self.document


class _NestReader:
    """The lines that describe the nest come first, and then the choices in any order."""

    def __init__(self, tokens: Tokens, number: int, target: Target, group: Group) -> None:
        self.target, self.group, self.tiled = target, group, frozenset(group.tiles)
        self.lines: dict[int | str, int] = {"nest": number}
        self.output, _, self.value = tokens.access(), tokens.expect("="), tokens.expression()
        self.assignment: Assignment | None = None
        self.operands: dict[str, Operand] = {}
        self.described: Nest | None = None
        self.choices, self.any_size = Choices(Schedule(())), False

    @property
    def nest(self) -> Nest:
        if self.described is None:
            raise Fault("syntax", "expected the lines `in`, `operand` and `sizes` first")
        return self.described

    def finish(self) -> Entry:
        with _at(self.lines["nest"]):
            require("arithmetic" in self.lines, "the nest has no line `arithmetic`")
            return Entry(self.nest, self.choices, self.any_size, self.group.label, self.lines)

    def read(self, tokens: Tokens, number: int) -> None:
        word = tokens.expect(*_LINES)
        require(word != "operand", "expected `operand NAME: FORMAT; val TYPE[...]`")
        require(word in _REPEATED or word not in self.lines, f"`{word}` is given twice")
        self.lines[len(self.choices.schedule.loops) if word == "for" else word] = number
        getattr(self, f"_{word}")(tokens)

    def _choose(self, **fields: Any) -> None:
        self.choices = replace(self.choices, **fields)

    def _schedule(self, **fields: Any) -> None:
        self._choose(schedule=replace(self.choices.schedule, **fields))

    def _in(self, tokens: Tokens) -> None:
        assignment = Assignment(self.output, self.value, dtype_named(tokens.name()))
        for phrase in tokens.clauses("slots of", "watched", opening=";"):
            is_watch = phrase == "watched"
            fields: Any = {"watch": True} if is_watch else {"pattern": tokens.access()}
            assignment = replace(assignment, **fields)
        self.assignment = assignment

    def operand(self, line: str) -> None:
        require(self.assignment and not self.described, "operands come between `in` and `sizes`")
        assert self.assignment is not None
        name, _, rest = map(str.strip, line.removeprefix("operand ").partition(":"))
        text, _, clauses = rest.partition(";")
        reads = {len(each.indices) for each in self.assignment.accesses if each.operand == name}
        require(reads, f"the nest has no operand {quoted(name)}")
        require(len(reads) == 1, f"`{name}` is read with different numbers of indices")
        require(name not in self.operands, f"`{name}` is described twice")
        _at_most(len(self.operands) + 1, MAX_OPERANDS, "operands in a nest")
        _at_most(ndim := reads.pop(), MAX_INDICES, "indices in a nest")
        format = as_format(text.strip(), ndim)
        require(len(format.parts) == 1, "an operand has one format, not a sum")
        self.operands[name] = read_operand(name, format, Tokens(f";{clauses}"))

    def _sizes(self, tokens: Tokens) -> None:
        require(self.assignment, "expected the line `in` first")
        assert self.assignment is not None
        sizes = _assigned(tokens, "a size", 0)
        check_description(self.assignment, self.operands, sizes, self.tiled)
        operands, pairs = tuple(self.operands.values()), tuple(sizes.items())
        self.described = Nest(self.assignment, operands, pairs, self.target, self.tiled)
        for other in self.group.entries:
            check_agreement(self.described, other.nest)

    def _serves(self, tokens: Tokens) -> None:
        require(not self.tiled, "a fusion serves the sizes that its label stands for")
        self.any_size = tokens.expect("these sizes", "any size") == "any size"

    def _arithmetic(self, tokens: Tokens) -> None:
        words = tokens.several(partial(tokens.expect, "strict", "reassociate", "fma"))
        require("strict" not in words or len(words) == 1, "`strict` allows nothing else")
        self._choose(reassociates="reassociate" in words)
        self._schedule(fused="fma" in words)

    def _axis(self, tokens: Tokens) -> Axis:
        axis = tokens.axis()
        for index in axis.dimensions - dict(self.nest.sizes).keys():
            raise Fault("syntax", f"the nest has no index `{index}`")
        return axis

    def _tasks(self, tokens: Tokens) -> None:
        require(self.nest.on_cpu, "a GPU has no tasks; its loops are `spread`")
        require(not self.tiled, "the tasks of a fusion are its tiles")
        if (verb := tokens.expect("one", "own", "share", "filter")) == "one":
            return
        axis, problem = self._axis(tokens), self.nest.outline
        format = problem.sparse.format if problem.driver else None
        is_root = axis in problem.axes[:1] and verb != "filter"
        by_position = bool(format and is_root and not format.levels[0].full)
        slots = verb == "share" and problem.assignment.pattern is not None
        split = Split(axis, by_position, verb == "share" and not slots, slots, verb == "filter")
        for _ in tokens.clauses("share long rows"):
            split = replace(split, long_rows=0 if format and format.groups(0) else 1)
        self._choose(split=split)

    def _group(self, tokens: Tokens) -> None:
        require(not self.nest.on_cpu, "only a GPU has groups of threads")
        self._schedule(group=tokens.count("a group", MAX_GPU_LANES))
        for phrase in tokens.clauses("atomic", "tile product", "share"):
            if phrase == "share":
                self._schedule(share=tokens.count("a share", 2**20))
            else:
                self._schedule(**{"atomic" if phrase == "atomic" else "tiled": True})

    def _copy(self, tokens: Tokens) -> None:
        access, given = tokens.access(), set(tokens.clauses(*COPY_FLAGS.values()))
        require(access in self.nest.assignment.accesses, f"the nest does not read `{access}`")
        require(access not in dict(self.choices.copies), f"`{access}` is copied twice")
        self.lines[f"copy {access}"] = self.lines["copy"]
        pack = Pack("", **{name: words in given for name, words in COPY_FLAGS.items()})
        self._choose(copies=(*self.choices.copies, (access, pack)))

    def _stage(self, tokens: Tokens) -> None:
        self._choose(staged=True)

    def _contiguous(self, tokens: Tokens) -> None:
        require(isinstance(index := self._axis(tokens), Dimension), "expected an index")
        self._choose(contiguous=index)

    def _for(self, tokens: Tokens) -> None:
        axis, loops = self._axis(tokens), self.choices.schedule.loops
        _at_most(len(loops) + 1, MAX_LOOPS, "loops in a nest")
        names = {words: name for name, words in (LOOP_COUNTS | LOOP_FLAGS).items()}
        fields: dict[str, Any] = {}
        for phrase in tokens.clauses("steps", *names, "spread"):
            if phrase == "steps":
                fields["steps"] = tokens.several(partial(self._step, tokens))
                _at_most(len(fields["steps"]), MAX_STEPS, "steps in a loop")
            elif phrase == "spread":
                fields["spread"] = 1 + "xyz".index(tokens.expect(*"xyz"))
            else:
                name = names[phrase]
                fields[name] = name in LOOP_FLAGS or tokens.count(f"`{phrase}`", _MOST[name])
        last = fields.get("steps", [Step()])[-1]
        if (last.copies > 1 and not last.repeats) or (last.lanes > 1 and not last.masked):
            reason = f"the last step would leave iterations over; add `1x{last.lanes}"
            raise Fault("legality", reason + " masked" * (last.lanes > 1) + "`")
        self._schedule(loops=(*loops, Loop(axis, **fields)))

    def _step(self, tokens: Tokens) -> Step:
        copies = tokens.count("copies", MAX_COPIES)
        lanes = Tokens(tokens.matching("x[0-9]+", "a step such as `4x16`")[1:])
        most = MAX_LANES if self.nest.on_cpu else MAX_GPU_LANES
        return Step(copies, lanes.count("lanes", most), *map(tokens.take, ("masked", "repeating")))
