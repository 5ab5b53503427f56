"""Processes that race, die or fork, and disks that fill: the answers stay right."""

import signal
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse as sp
from processes import script
from support import assert_same, random_values

import ust

PRODUCTS = """
    import os, signal, sys, threading
    import numpy as np, ust

    def product(format="csr", dtype="float32"):
        dense = (np.arange(48).reshape(6, 8) % 3).astype(dtype)
        assert (ust.asarray(dense, format) @ np.ones(8, dtype) == dense.sum(axis=1)).all()
"""
COMPILED = "product(); print(ust.cache.info().compiled)"
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def started(*parts, **options):
    source = "\n".join(map(textwrap.dedent, parts))
    return subprocess.Popen([sys.executable, "-c", source], **options)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("UST_CACHE_DIR", str(tmp_path))
    return tmp_path


def test_eight_processes_share_a_cache_that_one_keeps_clearing(folder):
    steps = """
        children = []
        for n in range(8):
            children.append(os.fork())
            if not children[-1]:
                for format in ("csr", "csc", "coo"):
                    product(format)
                    if n == 0:
                        ust.cache.clear()
                os._exit(0)
        assert [os.waitpid(child, 0)[1] for child in children] == [0] * 8
    """
    script(PRODUCTS, steps)


# Past this size a write fails as on a full disk, or by the signal's default action kills.
SMALL_FILES = """
    import resource
    sys.dont_write_bytecode = True
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (300, 300))
"""
FATAL = "signal.signal(signal.SIGXFSZ, signal.SIG_DFL)"


def test_a_kill_in_the_middle_of_writing_an_entry(folder):
    assert started(PRODUCTS, SMALL_FILES, FATAL, "product()").wait() == -signal.SIGXFSZ
    assert [entry.stat().st_size for entry in folder.iterdir()] == [300]
    assert int(script(PRODUCTS, COMPILED)) > 0
    ust.cache.clear()
    assert not list(folder.iterdir())


def test_a_full_disk_under_the_cache(folder):
    script(PRODUCTS, SMALL_FILES, "product()")
    assert not list(folder.iterdir())


@pytest.mark.parametrize("killed", [False, True])
def test_a_save_that_is_cut_short_leaves_the_old_file(tmp_path, killed):
    ust.save(path := tmp_path / "m.ust", np.eye(2))
    save = f"ust.save({str(path)!r}, np.eye(99))"
    child = started(PRODUCTS, SMALL_FILES, FATAL * killed, save, stderr=subprocess.PIPE)
    assert (b"File too large" in child.communicate()[1]) != killed
    assert_same(ust.load(path).to_numpy(), np.eye(2))
    assert len(list(tmp_path.iterdir())) == 1 + killed


@pytest.mark.parametrize(
    "change",
    [
        "jit.host = lambda cpu=jit.host(): dataclasses.replace(cpu, model='generic')",
        "jit.llvmlite.__version__ = '0.0'",
    ],
    ids=["processor", "compiler"],
)
def test_entries_from_elsewhere_are_not_used(folder, change):
    other = script(
        PRODUCTS, "import dataclasses; from ust.codegen.cpu import jit", change, COMPILED
    )
    assert script(PRODUCTS, COMPILED) == other != "0"


def test_sixteen_threads_run_one_plan(eager_threads):
    rng = np.random.default_rng(0)
    matrix = sp.csc_array(random_values(rng, (60, 50), "float32", density=0.2))
    operands = [random_values(rng, (50, 9), "float32") for _ in range(16)]
    plan, together = ust.plan(ust.matmul, matrix, operands[0]), threading.Barrier(16)

    def work(x):
        together.wait()
        for _ in range(40):
            assert_same(plan(matrix, x), matrix @ x)

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(work, operands))


def test_fork_while_another_thread_plans_and_compiles(folder):
    steps = """
        def compile_for_ever():
            for size in range(2, 10**6):
                product(f"bsr({size % 7 + 1}, {size})")

        product()
        sys.setswitchinterval(1e-5)
        threading.Thread(target=compile_for_ever, daemon=True).start()
        for _ in range(int(os.environ.get("UST_TEST_SEEDS", 10))):
            if not (child := os.fork()):
                import faulthandler
                faulthandler.dump_traceback_later(20, exit=True)
                product("dcsc", "int16")
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
    """
    script(PRODUCTS, steps)


@linux
def test_compiling_does_not_leak(folder):
    steps = """
        from ust.codegen.cpu import jit

        def resident_after(numbers):
            for n in numbers:
                jit.load("k", f"define i64 @task() {{ ret i64 {n} }}", ["task"], {})
            return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

        product()
        print(-resident_after(range(260)) + resident_after(range(260, 660)))
        product()
    """
    assert int(script(PRODUCTS, steps)) < 400 * 8000
