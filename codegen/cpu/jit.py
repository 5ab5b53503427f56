"""LLVM IR to machine code, and into this process."""

import ctypes
import itertools
import os
import re
import sys
import weakref
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from .. import cache as disk
from ..forks import unlock_cached_properties
from ..target import Cpu, host
from . import soft_halves

# llvmlite is not safe from threads, and a child must not inherit it halfway through a compile.
# The lock is llvmlite's own, which finalisers and other users of it take too.
lock = llvm.ffi.lib._lock._lock
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
if sys.version_info < (3, 12):
    os.register_at_fork(after_in_child=unlock_cached_properties)

_library_numbers = itertools.count()
# An engine keeps some memory for each library that it has ever held, so it is replaced in time.
_LIBRARIES_PER_ENGINE = 128
_OPTIONS = {"loop_vectorization": False, "slp_vectorization": False, "loop_unrolling": False}


class Library:
    """Maps each export to its address, and stays loaded while it is referred to."""

    def __init__(self, code: Any, engine: Any) -> None:
        self._code = code
        # Left to the garbage collector, the engine might go before the code.
        weakref.finalize(self, lambda _: code.close(), engine).atexit = False

    def __getitem__(self, export: str) -> int:
        return self._code[export]


def load(name: str, source: str, exports: Sequence[str], imports: Mapping[str, int]) -> Library:
    cpu = host()
    if cpu.name == "sse2" and re.search(r"\bhalf\b", source):
        source += soft_halves.SOURCE
    key = repr((llvmlite.__version__, llvm.llvm_version_info, cpu, _OPTIONS, source))
    with lock:
        code = disk.fetch(name, key, lambda: _machine(cpu).emit_object(_optimised(source, cpu)))
        library = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for symbol, address in imports.items():
            library.import_symbol(symbol, address)
        for symbol in exports:
            library.export_symbol(symbol)
        number = next(_library_numbers)
        engine = _engine(number // _LIBRARIES_PER_ENGINE)
        return Library(library.link(engine, f"{name}.{number}"), engine)


def assembly(source: str, cpu: Cpu) -> str:
    with lock:
        return _machine(cpu).emit_assembly(_optimised(source, cpu))


def immortal(resource: Any) -> Any:
    """Keep `resource` through interpreter shutdown, when threads may still be inside its code."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(resource))
    return resource


def _optimised(source: str, cpu: Cpu) -> Any:
    machine = _machine(cpu)
    # A context keeps every constant that it has seen, so each module gets its own.
    module = llvm.parse_assembly(source, llvm.create_context())
    module.triple, module.data_layout = cpu.triple, str(machine.target_data)
    module.verify()
    # Vectors and unrolling are the schedule's business.
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    for option, value in _OPTIONS.items():
        setattr(options, option, value)
    passes = llvm.create_pass_builder(machine, options)
    manager = passes.getModulePassManager()
    manager.run(module, passes)
    # llvmlite never frees a manager: an empty `_dispose` comes first among its base classes.
    llvm.newpassmanagers.NewPassManager._dispose(manager)
    manager.detach()
    return module


@cache
def _machine(cpu: Cpu) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(cpu.triple)
    return target.create_target_machine(
        cpu.model, cpu.features, opt=2, reloc="pic", codemodel="small"
    )


@lru_cache(maxsize=1)
def _engine(generation: int) -> Any:
    return llvm.create_lljit_compiler(_machine(host()), use_jit_link=True)
