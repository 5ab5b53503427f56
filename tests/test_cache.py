"""The caches save compiles, and never change or prevent an answer."""

import logging
import os

import numpy as np
import pytest
import scipy.sparse as sp
from processes import script
from support import assert_same, random_values

import ust
from ust.codegen import cache
from ust.codegen.cpu import launch
from ust.planner import kept

PRODUCT = """
    import numpy as np, ust
    assert (ust.asarray(np.eye(3), "csr") @ np.arange(3.0)).tolist() == [0, 1, 2]
    print(ust.cache.info().compiled)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("UST_CACHE_DIR", str(tmp_path))
    ust.cache.clear()
    return tmp_path


def compiles():
    """How many kernels a product compiles when there are none in memory."""
    kept.forget()
    launch.forget()
    before = ust.cache.info().compiled
    assert (ust.asarray(sp.eye_array(3, format="csr")) @ np.arange(3.0)).tolist() == [0, 1, 2]
    return ust.cache.info().compiled - before


def test_a_second_process_compiles_nothing(folder):
    assert int(script(PRODUCT, PYTHONHASHSEED=1)) > 0
    assert int(script(PRODUCT, PYTHONHASHSEED=2)) == 0


@pytest.mark.parametrize(
    "damage",
    [lambda code: b"", lambda code: code[:-9], lambda code: code[:99] + code[:98:-1]],
    ids=["empty", "cut short", "scrambled"],
)
def test_a_damaged_entry_is_rebuilt(folder, damage):
    compiles()
    for entry in folder.iterdir():
        entry.write_bytes(damage(entry.read_bytes()))
    assert [compiles(), compiles()] == [1, 0]


@pytest.mark.parametrize("name", ["read-only", "file", "file/below", "x" * 300])
def test_a_folder_that_cannot_be_written(folder, monkeypatch, name):
    (folder / "read-only").mkdir(mode=0o500)
    (folder / "file").touch()
    monkeypatch.setenv("UST_CACHE_DIR", str(folder / name))
    assert compiles() > 0
    ust.cache.clear()
    assert ust.cache.info().entries == 0


def test_a_failed_write_leaves_nothing(folder, monkeypatch):
    def full(*arguments):
        raise OSError("no space left")

    monkeypatch.setattr(os, "replace", full)
    assert compiles() > 0
    assert not list(folder.iterdir())


def test_the_size_is_bounded(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 200_000)
    for n in range(300):
        cache.fetch("test", str(n), lambda: bytes(10_000))
    assert 0 < ust.cache.info().nbytes < 4 * cache.MAX_BYTES


def test_the_entry_used_longest_ago_goes_first(folder):
    for key in "ab":
        cache.fetch("test", key, key.encode)
    for entry in folder.iterdir():
        os.utime(entry, (0, 0))
    cache.fetch("test", "a", bytes)
    cache.trim(5000)
    assert [cache.fetch("test", key, bytes) for key in "ab"] == [b"a", b""]


def test_clear(folder):
    (folder / "notes.txt").touch()
    tensor = ust.asarray(np.eye(3), "csr")
    tensor @ np.ones(3)
    before = ust.cache.info()
    assert before.entries and before.nbytes and before.folder == folder
    ust.cache.clear()
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]
    assert_same(tensor @ np.ones(3), np.ones(3))
    assert ust.cache.info().compiled == before.compiled + 1


def test_the_logger(folder, caplog):
    with caplog.at_level(logging.DEBUG, logger="ust"):
        compiles()
        compiles()
    assert {message.split()[0] for message in caplog.messages} == {"planned", "compiled", "loaded"}


def test_a_thousand_shapes_compile_a_handful_of_kernels(folder):
    rng, before = np.random.default_rng(0), ust.cache.info().compiled
    for rows, inner, columns in rng.integers(1, 200, (1000, 3)):
        dense = random_values(rng, (rows, inner), "float32", density=0.05)
        matrix, x = sp.csr_array(dense), np.ones((inner, columns), "f4")
        assert_same(ust.asarray(matrix) @ x, matrix @ x)
    assert ust.cache.info().compiled - before <= 10
