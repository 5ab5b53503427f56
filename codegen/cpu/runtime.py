"""The native side of a launch: a Python entry point, and a parallel-for.

Each thread starts on its own part of a stage's tasks, so that the same data meets the same cache
from call to call, and then helps with the others'. The caller works too, and waits only for threads
that have begun, so a busy core costs it nothing.

A worker is reached through one word, its mailbox. Whoever swaps a job into it has the worker, so
Python threads share the pool without a lock.
"""

from collections.abc import Callable
from enum import IntEnum
from inspect import signature

from ..kernel.builder import KernelBuilder, parameter
from ..kernel.nodes import Expr, Kernel
from .printer import module

MAX_THREADS = 256
WORD = 8
LINE = 128  # words that different threads write lie this far apart
SPINS = 2**13  # about 0.2 ms: longer than the Python between two products of a solver
TAKEN = 1  # added to a job's address once the worker has begun on it

PYTHON_SYMBOLS = (
    *("PyLong_Type", "PyLong_AsVoidPtr", "Py_IncRef", "PyEval_SaveThread", "PyEval_RestoreThread"),
    *("PyThread_start_new_thread", "PyThread_allocate_lock"),
    *("PyThread_acquire_lock", "PyThread_release_lock"),
)


class Mailbox(IntEnum):
    UNBORN = 0
    IDLE = 1
    ASLEEP = 2


RELEASES_GIL, ON_HOST_THREADS = 1, 2

# A program is a table of words: those flags, the number of stages, and each stage.
# A stage is these words, then a row of arguments for each task.
FUNCTION, TASKS, THREADS, WIDTH, STAGE_WORDS = range(5)
# `state` has a line for each thread. Line 0 holds a host's parallel-for, if there is one, and the
# others a worker's mailbox and its lock. A job has a line of its own, then one for each thread.
STATE_BYTES = LINE * MAX_THREADS

_PRIMITIVES = {
    "peek": "%r = load atomic i64, ptr %p acquire, align 8",
    "poke": "store atomic i64 %b, ptr %p release, align 8\n  %r = add i64 0, 0",
    "fetch_add": "%r = atomicrmw add ptr %p, i64 %b monotonic",
    "swap_if": "%s = cmpxchg ptr %p, i64 %b, i64 %c acq_rel acquire\n"
    "  %r = extractvalue {i64, i1} %s, 0",
    "invoke": "%r = call i64 %p(i64 %b, i64 %c, i64 %d, i64 %e, i64 %f)",
}
_ARITIES = {"peek": 1, "poke": 2, "fetch_add": 2, "swap_if": 3, "invoke": 6}
_PAUSES = {"x86": ("llvm.x86.sse2.pause", "", ""), "arm": ("llvm.aarch64.isb", "i32", "i32 15")}

_GLUE = f"""
@state = global [{STATE_BYTES} x i8] zeroinitializer, align {LINE}
@PyLong_Type = external global i8

define ptr @launch(ptr %none, i64 %objects, i64 %count) #0 {{
  %memories = alloca i64, i64 %count
  %job = alloca [{STATE_BYTES + LINE} x i8], align {LINE}
  %m = ptrtoint ptr %memories to i64
  %j = ptrtoint ptr %job to i64
  %n = ptrtoint ptr %none to i64
  call i64 @enter(i64 %n, i64 %objects, i64 %count, i64 %m, i64 %j)
  ret ptr %none
}}
"""


def source(triple: str) -> str:
    """A module that exports `state` and the METH_FASTCALL function `launch(program, *memories)`."""
    pause, type, argument = _PAUSES["x86" if triple.startswith("x86") else "arm"]
    written = [_GLUE, f"declare void @{pause}({type})"]
    written.append(_define("pause", 0, f"call void @{pause}({argument})\n  ret i64 0"))
    for name, body in _PRIMITIVES.items():
        written.append(
            _define(name, _ARITIES[name], f"%p = inttoptr i64 %a to ptr\n  {body}\n  ret i64 %r")
        )
    for symbol in ("state", "PyLong_Type", "serve", "work_for_host"):
        written.append(
            _define(f"address_of_{symbol}", 0, f"ret i64 ptrtoint (ptr @{symbol} to i64)")
        )
    functions: list[Callable[..., None]] = [enter, run, offer, recall, serve, work, work_for_host]
    return module(map(_traced, functions), "\n".join(written))


def _define(name: str, arity: int, body: str) -> str:
    parameters = ", ".join(f"i64 %{letter}" for letter in "abcdef"[:arity])
    return f"define internal i64 @{name}({parameters}) #0 {{\n  {body}\n}}"


class Native(KernelBuilder):
    def word(self, address: Expr, n: Expr | int = 0) -> Expr:
        return self.call("peek", address + n * WORD)

    def mailbox(self, thread: Expr | int) -> Expr:
        return self.call("address_of_state") + thread * LINE


def _traced(function: Callable[..., None]) -> Kernel:
    native, parameters = Native(), tuple(map(parameter, list(signature(function).parameters)[1:]))
    function(native, *parameters)
    return Kernel(function.__name__, parameters, native.finish(function.__name__).body)


def enter(
    native: Native, none: Expr, objects: Expr, count: Expr, memories: Expr, job: Expr
) -> None:
    """An argument is an address, or a NumPy array, whose first field is the address of its data."""
    header = object.__basicsize__ // WORD
    for n in native.count("n", 0, count):
        argument = native.word(objects, n)
        is_address = native.word(argument, header - 1).equals(native.call("address_of_PyLong_Type"))
        native.call("poke", memories + n * WORD, native.word(argument, header))
        with native.when(is_address):
            native.call("poke", memories + n * WORD, native.call("PyLong_AsVoidPtr", argument))
    program = native.word(memories)
    releases, saved = (native.word(program) & RELEASES_GIL).differs(0), native.variable("saved", 0)
    with native.when(releases):
        native.assign(saved, native.call("PyEval_SaveThread"))
    native.call("poke", job + WORD, memories + count * WORD)
    on_host = (native.word(program) & ON_HOST_THREADS).differs(0)
    native.call("poke", job + 2 * WORD, native.select(on_host, native.word(native.mailbox(0)), 0))
    stage = native.variable("stage", program + 2 * WORD)
    for _ in native.count("n", 0, native.word(program, 1)):
        native.call("run", job, stage)
        words = STAGE_WORDS + native.word(stage, TASKS) * native.word(stage, WIDTH)
        native.assign(stage, stage + words * WORD)
    with native.when(releases):
        native.call("PyEval_RestoreThread", saved)
    native.call("Py_IncRef", none)


def run(native: Native, job: Expr, stage: Expr) -> None:
    tasks, threads = native.word(stage, TASKS), native.word(stage, THREADS)
    native.call("poke", job, stage)
    for thread in native.count("thread", 0, threads):
        native.call("poke", job + (thread + 1) * LINE, thread * tasks // threads)
    parallel_for = native.word(job, 2)
    with native.when((threads > 1) & parallel_for.differs(0)):
        native.call(
            "invoke", parallel_for, 0, threads, 1, native.call("address_of_work_for_host"), job
        )
    with native.when(threads.equals(1) | parallel_for.equals(0)):
        for thread in native.count("thread", 1, threads):
            native.call("offer", job, thread)
        native.call("work", job, 0)
        for thread in native.count("thread", 1, threads):
            native.call("recall", job, thread)


def offer(native: Native, job: Expr, thread: Expr) -> None:
    """Hand a job to a worker, unless another caller has it."""
    mailbox = native.mailbox(thread)
    seen = native.word(mailbox)
    with (
        native.when(seen <= Mailbox.ASLEEP),
        native.when(native.call("swap_if", mailbox, seen, job).equals(seen)),
    ):
        with native.when(seen.equals(Mailbox.UNBORN)):
            native.call("PyThread_start_new_thread", native.call("address_of_serve"), thread)
        with native.when(seen.equals(Mailbox.ASLEEP)):
            native.call("PyThread_release_lock", native.word(mailbox, 1))


def recall(native: Native, job: Expr, thread: Expr) -> None:
    """Take back an offer, or wait for the worker that took it."""
    mailbox, spins = native.mailbox(thread), native.variable("spins", 0)
    seen = native.variable("seen", native.call("swap_if", mailbox, job, Mailbox.IDLE))
    with native.repeat_while(seen.equals(job + TAKEN)):
        native.call("pause")
        native.assign(spins, spins + 1)
        with native.when(spins > SPINS // 8):  # the worker may be waiting for this core
            native.call("sched_yield")
        native.assign(seen, native.word(mailbox))


def serve(native: Native, thread: Expr) -> None:
    """A worker's life."""
    mailbox, lock = native.mailbox(thread), native.call("PyThread_allocate_lock")
    native.call("PyThread_acquire_lock", lock, 1)
    native.call("poke", mailbox + WORD, lock)
    spins = native.variable("spins", 0)
    with native.repeat_while(thread > 0):
        native.call("pause")
        native.assign(spins, spins + 1)
        job = native.word(mailbox)
        with (
            native.when(job > Mailbox.ASLEEP),
            native.when(native.call("swap_if", mailbox, job, job + TAKEN).equals(job)),
        ):
            native.call("work", job, thread)
            native.call("poke", mailbox, Mailbox.IDLE)
            native.assign(spins, 0)
        with native.when(spins > SPINS):
            before = native.call("swap_if", mailbox, Mailbox.IDLE, Mailbox.ASLEEP)
            with native.when(before.equals(Mailbox.IDLE)):
                native.call("PyThread_acquire_lock", lock, 1)
            native.assign(spins, 0)


def work(native: Native, job: Expr, thread: Expr) -> None:
    stage, memories = native.word(job), native.word(job, 1)
    function, tasks, threads, width = (native.word(stage, n) for n in range(STAGE_WORDS))
    for turn in native.count("turn", thread, thread + threads):
        owner = turn % threads
        cursor, stop = job + (owner + 1) * LINE, native.let("stop", (owner + 1) * tasks // threads)
        task = native.variable("task", native.word(cursor))
        with native.repeat_while(task < stop):
            native.assign(task, native.call("fetch_add", cursor, 1))
            with native.when(task < stop):
                arguments = stage + (STAGE_WORDS + task * width) * WORD
                native.call("invoke", function, arguments, memories, thread, 0, 0)
            native.assign(task, task + 1)


def work_for_host(native: Native, first: Expr, last: Expr, job: Expr) -> None:
    """The callback of a host's parallel-for. One `work` drains every thread's part."""
    native.call("work", job, first)
