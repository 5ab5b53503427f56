"""`load` and `save`: every value comes back, and a bad file or a failed save does no harm."""

import io
import json
import os
import re
import stat
import zipfile
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal
from support import DTYPES, random_format, random_values
from test_matrix_market import SHARED, needs_shared

import ust
from ust.files import load, save

NAMES = ["m.ust", "m.npz", "m.mtx", "m.mtx.gz", "M.MTX.BZ2", "m.tns", "m.tns.gz", "m.tns.bz2"]
DENSE = np.array([[1.5, 0, -2, 0], [0, 0, 0, 0], [0, 3, 0, 0], [0, 0, 0, 0]])
VERSION_1 = Path(__file__).parent / "golden" / "version_1.ust"
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files")


def round_trip(path, tensor, **options):
    save(path, tensor)
    return load(path, **options)


def hard_values(dtype):
    """Extremes, and random bits for everything in between."""
    if dtype.kind == "b":
        return np.array([True, False])
    if dtype.kind in "iu":
        return np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1], dtype)
    random = np.frombuffer(np.random.default_rng(0).bytes(200 * dtype.itemsize), dtype)
    with np.errstate(invalid="ignore"):
        random = random[~np.isnan(random)]
    return np.concatenate([np.array([np.nan, np.inf, -np.inf, -0.0, 0.0]).astype(dtype), random])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["m.ust", "m.npz", "m.mtx", "m.tns"])
def test_every_value_is_exact(tmp_path, name, dtype):
    values = hard_values(np.dtype(dtype))
    count = len(values)
    tensor = ust.from_levels("csr", (1, count), {1: [0, count]}, {1: np.arange(count)}, values)
    if name == "m.tns" and values.dtype.kind == "c":
        with pytest.raises(ValueError, match=r"real values .* save it as \.ust"):
            save(tmp_path / name, tensor)
    else:
        assert round_trip(tmp_path / name, tensor, dtype=dtype).val.tobytes() == values.tobytes()


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "dense", [DENSE, DENSE.T[::-1], DENSE[0], np.zeros((2, 3)), np.zeros((3, 0))], ids=np.shape
)
def test_shapes_survive(tmp_path, name, dense):
    assert_array_equal(round_trip(tmp_path / name, dense).to_numpy(), dense, strict=True)


@pytest.mark.parametrize("name", NAMES)
def test_vast_shapes_and_options(tmp_path, name):
    tensor = ust.from_coords([[0, 2**56 - 1], [2**31, 5]], [1.0, 2.0], (2**56, 2**40))
    loaded = round_trip(str(tmp_path / name), tensor, format="dcsr", dtype="float32")
    assert (loaded.shape, loaded.dtype) == (tensor.shape, np.float32)
    assert loaded.format == ust.TensorFormat("dcsr")
    assert (loaded.crd(0).tolist(), loaded.crd(1).tolist()) == ([0, 2**56 - 1], [2**31, 5])


def test_narrow_indices_do_not_wrap_when_counted_from_one(tmp_path):
    tensor = ust.from_coords([[255]], [1.0], (256,), "(i) -> (i: compressed(crd=8))")
    assert round_trip(tmp_path / "m.tns", tensor).crd(0).tolist() == [255]


def test_an_old_scipy_is_not_left_to_lose_coordinates(tmp_path, monkeypatch):
    monkeypatch.setattr(scipy, "__version__", "1.16.2")
    with pytest.raises(ValueError, match="only matrices"):
        save(tmp_path / "m.npz", np.ones((2, 3, 4)))


def test_foreign_arrays_are_saved(tmp_path):
    torch = pytest.importorskip("torch")
    for source in (DENSE.tolist(), scipy.sparse.lil_array(DENSE), torch.tensor(DENSE).to_sparse()):
        for name in NAMES:
            assert_array_equal(round_trip(tmp_path / name, source).to_numpy(), DENSE)


@pytest.mark.parametrize("format", ["csr", "csc", "coo", "dia", "bsr(2, 2)"])
def test_npz_keeps_its_format(tmp_path, format):
    assert round_trip(tmp_path / "m.npz", ust.asarray(DENSE, format)).format == (
        ust.TensorFormat(format)
    )
    matrix = scipy.sparse.load_npz(tmp_path / "m.npz")
    assert matrix.format == format[:3]
    assert_array_equal(matrix.toarray(), DENSE)


@pytest.mark.parametrize("name", ["m", "m.txt", "m.gz", "m.ust.gz"])
def test_unknown_names(tmp_path, name):
    for action in (load, lambda path: save(path, DENSE)):
        with pytest.raises(ValueError, match=r"must end in one of \.ust"):
            action(tmp_path / name)


# FROSTT

SAMPLE = "1 1 2 1.5\n2 3 1 -4\n1 1 2 1e1\n"


@pytest.fixture
def read_tns(tmp_path):
    def write_and_read(text):
        (tmp_path / "t.tns").write_bytes(text.encode())
        return load(tmp_path / "t.tns")

    return write_and_read


@pytest.mark.parametrize(
    "text",
    [
        SAMPLE,
        SAMPLE.replace("\n", "\r\n").replace(" ", "\t"),
        "\ufeff" + SAMPLE.rstrip() + " ",
        "# shape: unknown\n\n" + SAMPLE.replace("\n", " # note\n\n"),
        "\ufeff#UST Shape:\t2 3 2\r\n" + SAMPLE,
    ],
)
def test_tns_variations(read_tns, text):
    expected = np.zeros((2, 3, 2))
    expected[0, 0, 1], expected[1, 2, 0] = 11.5, -4
    assert_array_equal(read_tns(text).to_numpy(), expected, strict=True)


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("", 1, "no entries"),
        ("1 1 1|#|0 1 1", 3, "counts from 1"),
        ("1 1 1|1 1", 2, "too few fields"),
        ("1 1 1|1 1 1 1", 2, "line 1 sets the number of indices"),
        ("3|2 2 2|1 1 1 1", 1, "no header"),
        ("3 1|2 2 2|1 1 1 1", 2, "too many fields"),
        ("1,1,5", 1, "spaces or tabs"),
        ("1 1 1,5", 1, "has a comma"),
        ("1 1.5 1", 1, "not written as an integer"),
        (f"{2**56 + 1} 1", 1, "is outside 1 to"),
        ("# ust shape: 2 2|1 3 1", 2, "mode-2 index 3 is outside 1 to 2"),
        ("# ust shape: 2 2|1 1 1 1", 2, "too many fields"),
        ("# ust shape: 2 x 2", 1, "extents"),
    ],
)
def test_tns_errors_name_the_line_and_the_cause(read_tns, text, line, cause):
    with pytest.raises(ValueError, match=rf"t\.tns: line {line}: .*{re.escape(cause)}"):
        read_tns(text.replace("|", "\n"))


@needs_shared
@pytest.mark.parametrize("path", sorted(SHARED.glob("tensors/*")), ids=lambda path: path.name)
def test_shared_tensors(path):
    tensor, rows = load(path), np.unique(np.loadtxt(path), axis=0)
    assert tensor.shape == tuple(rows[:, :3].max(axis=0))
    assert_array_equal([*(tensor.crd(k) + 1 for k in range(3)), tensor.val], rows.T)


# The container


def test_version_1_opens_for_ever():
    tensor = load(VERSION_1)
    assert (tensor.format, tensor.dtype.name) == (ust.TensorFormat("csr"), "bfloat16")
    assert tensor.to_numpy().astype(float).tolist() == [[1.5, 0, -2], [0, 0, 0], [0, 3, 0]]


@pytest.mark.parametrize("seed", range(12))
def test_container_keeps_any_format(tmp_path, seed):
    rng, shape = np.random.default_rng(seed), (5, 3, 4)[: 1 + seed % 3]
    dense = random_values(rng, shape, DTYPES[seed], density=0.4)
    tensor = ust.asarray(dense, random_format(rng, len(shape))).T
    loaded = round_trip(tmp_path / "m.ust", tensor)
    assert (loaded.format, loaded.nbytes) == (tensor.format, tensor.nbytes)
    assert_array_equal(loaded.to_numpy(), dense.T, strict=True)


def test_container_holds_a_scalar_and_strided_halves(tmp_path):
    for dense in (np.array(2.5), DENSE.astype("bfloat16")[::-1, ::2]):
        assert_array_equal(round_trip(tmp_path / "m.ust", dense).to_numpy(), dense, strict=True)


def test_truncated_or_flipped_bytes_are_never_misread(tmp_path):
    whole, path, expected = VERSION_1.read_bytes(), tmp_path / "m.ust", repr(load(VERSION_1))
    for at, byte in enumerate(whole):
        path.write_bytes(whole[:at])
        with pytest.raises(ValueError, match="cut short"):
            load(path)
        path.write_bytes(whole[:at] + bytes([byte ^ 1 << at % 8]) + whole[at + 1 :])
        try:
            assert repr(load(path)) == expected  # the byte was in a date or the like
        except ValueError as error:
            assert str(error).startswith(str(path))


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def vast_npy():
    header = {"descr": "<f8", "fortran_order": False, "shape": (2**50,)}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), header)
    return file.getvalue()


@pytest.mark.parametrize(
    ("header", "members", "cause"),
    [
        ({"version": 2, "arrays": None}, {}, "version 2, .* upgrade ust"),
        ({"version": "1"}, {}, "its version is '1'"),
        ({"tensor": 3}, {}, "not a valid"),
        ({}, {"ust.json": None}, "'ust.json' is missing"),
        ({}, {"ust.json": b"[" * 100_000}, "not a valid"),
        ({}, {"val.npy": None}, "'val.npy' is missing"),
        ({}, {"val.npy": vast_npy()}, "declares shape .* but holds 0 bytes"),
        ({}, {"val.npy": npy(np.array([None]))}, "pickled"),
        ({}, {"val.npy": npy(np.ones(3))}, "the header says bfloat16"),
        ({}, {"crd.1.npy": npy(np.int32([0, 9, 1]))}, "out of range"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_containers(tmp_path, header, members, cause):
    with zipfile.ZipFile(VERSION_1) as old, zipfile.ZipFile(tmp_path / "m.ust", "w") as new:
        contents = {name: old.read(name) for name in old.namelist()}
        contents["ust.json"] = json.dumps(json.loads(contents["ust.json"]) | header)
        for name, data in (contents | members).items():
            if data is not None:
                new.writestr(name, data)
    with pytest.raises(ValueError, match=cause):
        load(tmp_path / "m.ust")


@pytest.mark.parametrize("name", ["m.ust", "m.npz"])
@pytest.mark.parametrize("fields", [["file_size"], ["file_size", "compress_size"]])
def test_members_that_declare_absurd_sizes(tmp_path, name, fields):
    with zipfile.ZipFile(tmp_path / name, "w") as archive:
        archive.writestr("val.npy", vast_npy())
        for field in fields:
            setattr(archive.getinfo("val.npy"), field, 2**53 + len(vast_npy()))
    with pytest.raises(ValueError, match="declare"):
        load(tmp_path / name)


# Saving over a file


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("failure", [OSError("no space left"), KeyboardInterrupt()], ids=repr)
def test_failed_save_leaves_the_old_file(tmp_path, monkeypatch, name, failure):
    def fail(descriptor):
        raise failure

    save(tmp_path / name, DENSE)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(failure)):
        save(tmp_path / name, 2 * DENSE)
    assert os.listdir(tmp_path) == [name]
    assert_array_equal(load(tmp_path / name).to_numpy(), DENSE)


def test_refused_save_leaves_nothing(tmp_path):
    with pytest.raises(ValueError, match="a matrix or a vector"):
        save(tmp_path / "m.mtx.gz", np.ones((2, 2, 2)))
    with pytest.raises(FileNotFoundError, match=r"m\.ust"):
        save(tmp_path / "absent" / "m.ust", DENSE)
    assert not os.listdir(tmp_path)


@posix
def test_save_keeps_permissions_and_follows_links(tmp_path):
    real, link, plain = tmp_path / "real", tmp_path / "link.mtx.gz", tmp_path / "plain"
    link.symlink_to("real")
    plain.touch()
    save(link, DENSE)
    assert real.stat().st_mode == plain.stat().st_mode
    real.chmod(0o640)
    assert_array_equal(round_trip(link, 2 * DENSE).to_numpy(), 2 * DENSE)
    assert link.is_symlink()
    assert stat.S_IMODE(real.stat().st_mode) == 0o640


@posix
def test_save_replaces_only_writable_regular_files(tmp_path):
    os.mkfifo(tmp_path / "pipe.mtx")
    with pytest.raises(OSError, match="not a regular file"):
        save(tmp_path / "pipe.mtx", DENSE)
    (tmp_path / "m.ust").touch(0o444)
    if os.geteuid():
        with pytest.raises(PermissionError):
            save(tmp_path / "m.ust", DENSE)
