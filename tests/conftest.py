import os
import shutil
from importlib import import_module

import ml_dtypes  # noqa: F401 (it teaches NumPy the name "bfloat16")
import mock_cusparse
import pytest
import stand_in
from guard_pages import guarding
from stand_in import interpreter
from support import interpreting

import ust
from ust.codegen.cpu import launch
from ust.codegen.cuda import launch as gpu_launch
from ust.codegen.cuda import nvrtc
from ust.planner import kept, threads


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["UST_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def fresh_programs():
    """None is kept from before the test, or for after it."""
    kept.forget()
    yield
    kept.forget()


@pytest.fixture
def interpreted(has_gpu, monkeypatch, fresh_programs):
    """Run kernels in the interpreter, which checks every access."""
    monkeypatch.setattr(launch, "prepare", interpreting)
    if not has_gpu:
        monkeypatch.setattr(gpu_launch, "prepare", interpreter.prepare)


@pytest.fixture
def guarded(monkeypatch, fresh_programs):
    """Run the CPU's kernels with every array against a guard page."""
    monkeypatch.setattr(launch, "prepare", guarding)


@pytest.fixture
def eager_threads(monkeypatch):
    """Split even the smallest job three ways, so that small tests reach the parallel paths."""
    before = ust.get_num_threads()
    monkeypatch.setattr(threads, "_WORTH_A_THREAD", 0.01)
    ust.set_num_threads(3)
    yield
    ust.set_num_threads(before)


@pytest.fixture(scope="session")
def has_gpu():
    try:
        return import_module("cupy").cuda.is_available()
    except ImportError:
        return False


@pytest.fixture
def gpu(has_gpu, monkeypatch):
    """CuPy on a real device or else the stand-in, whose record of activity this yields."""
    if has_gpu:
        yield None
        return
    if not shutil.which("g++"):
        pytest.skip("without a GPU, the emitted source is run through g++")
    monkeypatch.setattr(nvrtc, "cubin", lambda name, source, gpu: source.encode())
    with stand_in.installed() as activity:
        yield activity


@pytest.fixture
def cupy(gpu):
    return import_module("cupy")


@pytest.fixture
def record(gpu):
    if gpu is None:
        pytest.skip("only the stand-in keeps a record")
    return gpu


@pytest.fixture
def cusparse(gpu, monkeypatch):
    """The mock, with its record of calls, or None for the real library."""
    if gpu is None:
        pytest.importorskip("nvmath.bindings.cusparse")
        return None
    return mock_cusparse.install(monkeypatch)


@pytest.fixture
def fresh_schedules():
    """Drop whatever schedules a test has put to use."""
    yield
    ust.schedules.reset()
