"""LLVM IR to machine code, and into this process."""

import ctypes
import itertools
import os
import re
import threading
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from .. import cache as disk
from ..target import Cpu, host
from . import soft_halves

# llvmlite is not safe from threads, and a child must not inherit it halfway through a compile.
lock = threading.RLock()
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)

_library_numbers = itertools.count()
_OPTIONS = {"loop_vectorization": False, "slp_vectorization": False, "loop_unrolling": False}


def load(name: str, source: str, exports: Sequence[str], imports: Mapping[str, int]) -> Any:
    """A library that maps each export to its address, and stays loaded while it is referred to."""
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
        return library.link(_engine(), f"{name}.{next(_library_numbers)}")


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
    passes.getModulePassManager().run(module, passes)
    return module


@cache
def _machine(cpu: Cpu) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(cpu.triple)
    return target.create_target_machine(
        cpu.model, cpu.features, opt=2, reloc="pic", codemodel="small"
    )


@cache
def _engine() -> Any:
    return immortal(llvm.create_lljit_compiler(_machine(host()), use_jit_link=True))
