"""Text and files from strangers: past a limit they are refused at once, and names stay text."""

import gzip
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
from guard_pages import fenced
from processes import python, script

import ust
from ust.planner import memory

TESTS = Path(__file__).parent
BANNER = b"%%MatrixMarket matrix coordinate real general\n"
CSR = {"format": "csr", "shape": [1, 1]}


def test_damaged_formats_and_files():
    assert python(str(TESTS / "fuzzing.py"), "0", "30").endswith("29")


@pytest.mark.parametrize(("at_end", "step"), [(True, 1), (False, -1)])
def test_a_guard_page_stops_a_stray_access(at_end, step, tmp_path):
    """The system call reports what would kill the process."""
    memory, edge = fenced(100, at_end), 99 * at_end
    with open(tmp_path / "byte", "wb", buffering=0) as file:
        beyond = np.lib.stride_tricks.as_strided(memory[edge:], (2,), (step,))
        assert file.write(beyond[:1]) == 1
        with pytest.raises(OSError, match="Bad address"):
            file.write(beyond[1:])


def test_compressed_text_is_refused_before_it_is_unpacked(tmp_path):
    files = {
        "line.mtx.gz": (BANNER + b"2 2 1\n", b"1"),
        "banner.mtx.gz": (b"%", b"%"),
        "line.tns.gz": (b"", b"1 "),
        "entries.mtx.gz": (BANNER + b"2 2 1\n", b"1 1 1\n"),
    }
    for name, (start, unit) in files.items():
        (tmp_path / name).write_bytes(gzip.compress(start) + gzip.compress(unit * 2**20) * 500)
    steps = f"""
        import sys; sys.path.append({str(TESTS)!r})
        import fuzzing, ust
        fuzzing.cap_memory(2**27)
        for name in {list(files)}:
            try:
                ust.load({str(tmp_path)!r} + "/" + name)
            except ValueError as error:
                print(error)
    """
    *long, many = script(steps).splitlines()
    assert ["a line is limited to 1,048,576" in each for each in long] == [True] * 3
    assert "line 4: one entry too many" in many


@pytest.mark.parametrize(
    ("tensor", "members", "cause"),
    [
        (CSR | {"shape": [1] * 10**5}, 0, "at most 32 dimensions"),
        (CSR | {"shape": [1, 2**57]}, 0, r"from 0 to 2\*\*56"),
        (CSR | {"format": " " * 5000}, 0, "4096 characters"),
        (CSR | {"note": " " * 2**22}, 0, "ust.json is over the limit"),
        ({"parts": [CSR] * 9}, 0, "at most 8 parts"),
        (CSR, 10_000, "the limit is 10,000"),
    ],
    ids=["dimensions", "extent", "format", "header", "parts", "members"],
)
def test_containers_past_a_limit(tmp_path, tensor, members, cause):
    with zipfile.ZipFile(tmp_path / "m.ust", "w") as archive:
        header = {"version": 1, "tensor": tensor, "arrays": {"val": "float64"}}
        archive.writestr("ust.json", json.dumps(header))
        with archive.open("val.npy", "w") as file:
            np.save(file, np.ones(1))
        for n in range(members):
            archive.writestr(str(n), "")
    with pytest.raises(ValueError, match=cause):
        ust.load(tmp_path / "m.ust")


@pytest.mark.parametrize("name", ["m.ust", "m.npz"])
def test_arrays_larger_than_memory(tmp_path, monkeypatch, name):
    ust.save(tmp_path / name, ust.asarray(np.ones((99, 99)), "csr"))
    monkeypatch.setattr(memory, "PHYSICAL", 50_000)
    with pytest.raises(MemoryError, match=f"{name} would take"):
        ust.load(tmp_path / name)


def test_blocks_without_rows(tmp_path):
    arrays = {"data": np.zeros((0, 0, 0)), "indices": np.zeros(0, int), "indptr": [0, 0]}
    np.savez(tmp_path / "m.npz", format="bsr", shape=[2, 2], **arrays)
    with pytest.raises(ValueError, match="not a sparse matrix"):
        ust.load(tmp_path / "m.npz")


def test_empty_batches_are_not_visited_one_by_one():
    format, hollow = "(b, i, j) -> (b: batch, i: dense, j: singleton)", np.zeros((2**40, 0), int)
    assert ust.from_levels(format, (2**40, 0, 3), crd={2: hollow}, val=hollow).nse == 0


@pytest.mark.parametrize(
    "levels",
    [
        "i: dense, j / 2 % B: dense, j % 2: dense",
        "i: dense, (j / B + i) / B: dense, (j / B + i) % B: compressed, j % B: compressed",
    ],
)
def test_blocks_that_would_overflow_an_index(levels):
    with pytest.raises(ust.FormatError, match="not invertible"):
        ust.TensorFormat(f"(i, j) -> ({levels.replace('B', str(2**56))})")


def test_names_never_reach_code(tmp_path):
    format = "(exit, données) -> (exit: dense, données / 2: compressed, données % 2: dense)"
    ust.save(tmp_path / "m.ust", ust.asarray(np.eye(4), format))
    loaded = ust.load(tmp_path / "m.ust")
    assert "données" in str(loaded.format)
    for target in ("avx2", "sm_90"):
        source = ust.plan(ust.matmul, loaded, np.ones(4), target=target).source
        assert "donn" not in source and "exit" not in source


def test_format_text_is_never_run(tmp_path):
    call = f"open({str(tmp_path / 'ran')!r}, 'w')"
    for levels in (f"{call}: dense", f"i: {call}", f"i: delta({call})", f"i: dense(pos={call})"):
        with pytest.raises(ust.FormatError):
            ust.TensorFormat(f"(i) -> ({levels})")
    assert not list(tmp_path.iterdir())
