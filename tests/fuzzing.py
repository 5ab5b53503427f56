"""Seeded damage to format text and to files. Each is refused with a plain error, or else works.

`python tests/fuzzing.py 0 1000` tries those seeds, with a cap on memory and time.
"""

import faulthandler
import io
import json
import re
import resource
import sys
import tempfile
import warnings
import zipfile
from pathlib import Path

import numpy as np
from guard_pages import guarding
from support import pick, random_format, random_values

import ust
from ust.codegen.cpu import launch
from ust.formats.levels import LEVEL_TYPES
from ust.tuning import Tuned

NUMBERS = [0, 1, 2, 3, 7, -1, 64, 255, 2**31 - 1, 2**31, 2**40, 2**56, 2**63 - 1, -(2**63), 10**30]
_PRINTABLE = r"""i j d8 é None True lambda for if 1if 1e999 0x10 1j ... nan inf -0 1.5 '' '\d'
    nonunique unordered packed pos=8 crd=64 symmetric hermitian array pattern complex
    ( ) [ ] { } , : / // % + - * ** -> = := # \ ' " . ; @"""
WORDS = [*LEVEL_TYPES, *_PRINTABLE.split(), "\0", "\n", "\t", "\ud800", "\uff49"]
WORDS += ["9" * 5000, "(" * 300, "-" * 2000]
NAMES = ["csr", "csc", "coo", "dia", "bsr(2, 2)", "ell", "sell(4, 8)", "bitmap", "delta(2)"]
NAMES += ["structured(4, 4)", "diai_compact", "var_jagged", "const_jagged(0)", "dia + csr"]
TUNED = Path(__file__).parent / "golden" / "tuned_1.ust"


def damaged_text(rng, text):
    words = re.findall(r"\w+|\s+|.", text)
    for _ in range(pick(rng, [1, 1, 2, 3])):
        numbers = [n for n, word in enumerate(words) if word.isdigit()]
        if numbers and rng.random() < 0.5:
            words[pick(rng, numbers)] = str(pick(rng, NUMBERS))
        else:
            at = rng.integers(len(words) + 1)
            words[at : at + rng.integers(2)] = [pick(rng, pick(rng, [WORDS, words or WORDS, [""]]))]
    return "".join(words)


def damaged_json(rng, value):
    if isinstance(value, dict | list) and value and rng.random() < 0.95:
        key = pick(rng, list(value) if isinstance(value, dict) else range(len(value)))
        if rng.random() < 0.05:
            del value[key]
        else:
            value[key] = damaged_json(rng, value[key])
        return value
    if isinstance(value, str | int) and rng.random() < 0.8:
        return damaged_text(rng, value) if isinstance(value, str) else pick(rng, NUMBERS)
    return pick(rng, [None, True, 1.5, float("nan"), "", "csr", [], {}, [value] * 2, [value] * 99])


def damaged_array(rng, array):
    change = rng.integers(8)
    if array.dtype.kind in "iu" and array.size and change < 5:
        array = array.astype(pick(rng, [array.dtype, array.dtype, "i8", "u8", "i1"]))
        nearby = int(pick(rng, array.ravel())) % 2**63 + pick(rng, [-1, 1])
        array.flat[rng.integers(array.size)] = np.array(
            pick(rng, [nearby, pick(rng, NUMBERS[:-1])])
        ).astype(array.dtype)
        return array
    flat = array.ravel()
    retyped = (
        flat
        if array.dtype.kind in "SU"
        else array.astype(pick(rng, ["?", "f4", ">i4", "u1", "U3", "m8[s]"]))
    )
    hollow = np.empty(pick(rng, [(2**40, 0), (0, 2**40), (0, 0, 0)]), array.dtype)
    return pick(rng, [flat[:-1], flat[:0], np.tile(flat, 2), array[None], array.T, retyped, hollow])


def damage_archive(rng, path):
    """The checksums stay right, so the damage gets past them."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    header = json.loads(members.pop("ust.json", "null"))
    if header and rng.random() < 0.5:
        header["tensor"] = damaged_json(rng, header["tensor"])
    else:
        name = pick(rng, list(members))
        with np.errstate(all="ignore"):
            array = damaged_array(rng, np.load(io.BytesIO(members[name])))
        np.save(file := io.BytesIO(), array)
        members[name] = file.getvalue()
        if header:
            header["arrays"][name.removesuffix(".npy")] = array.dtype.name
    with zipfile.ZipFile(path, "w") as archive:
        for name, contents in (
            members | ({"ust.json": json.dumps(header)} if header else {})
        ).items():
            archive.writestr(name, contents)


def use(tensor):
    """Whatever was accepted must be consistent, and safe to compute with."""
    repr(tensor)
    entries = tensor.convert("coo")
    # A tuned tensor's selections could hide any slot, and only its checksums tell.
    is_small = all(0 < extent < 1000 for extent in tensor.shape)
    if is_small and tensor.dtype.kind == "f":
        dense = entries.to_numpy()
        if (abs(dense) < 1000).all():
            np.testing.assert_array_equal(tensor.to_numpy(), dense)
            sums = tensor @ np.ones(tensor.shape[-1])
            assert isinstance(tensor, Tuned) or np.allclose(sums, dense.sum(-1), atol=1e-3)


def fuzz_format(rng, folder):
    for _ in range(20):
        text = damaged_text(rng, pick(rng, [pick(rng, NAMES), str(random_format(rng, 2))]))
        try:
            format = ust.TensorFormat(text)
        except ust.FormatError:
            continue
        assert ust.TensorFormat(str(format)) == format, text


def fuzz_file(rng, folder):
    path = folder / pick(rng, ["m.ust"] * 5 + ["m.npz", "m.npz", "m.mtx", "m.tns"])
    formats = [*NAMES, random_format(rng, 2)] if path.suffix == ".ust" else NAMES[:5]
    dense = random_values(rng, (6, 8), "float64", pick(rng, [0, 0.3, 0.3, 0.3]))
    is_tuned = path.suffix == ".ust" and rng.random() < 0.2
    ust.save(path, ust.load(TUNED) if is_tuned else ust.asarray(dense, pick(rng, formats)))
    whole = path.read_bytes()
    for _ in range(10):
        path.write_bytes(whole)
        if path.suffix in (".ust", ".npz"):
            damage_archive(rng, path)
        else:
            path.write_bytes(damaged_text(rng, whole.decode()).encode(errors="replace"))
        try:
            tensor = ust.load(path)
        except ValueError as error:
            assert str(error).startswith(str(path)) and len(str(error)) < 10_000
        else:
            use(tensor)


def cap_memory(extra=2**30):
    """On the address space, which only Linux enforces."""
    if sys.platform == "linux":
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(
            resource.RLIMIT_AS, (used + extra, resource.getrlimit(resource.RLIMIT_AS)[1])
        )


def main(seeds):
    ust.set_num_threads(1)
    launch.prepare = guarding
    faulthandler.enable()
    warnings.simplefilter("error")
    warnings.simplefilter("ignore", DeprecationWarning)  # an older SciPy's, on a damaged file
    cap_memory()
    with tempfile.TemporaryDirectory() as folder:
        for seed in seeds:
            faulthandler.dump_traceback_later(60, exit=True)
            print(seed, end=" ", flush=True)
            for fuzz in (fuzz_format, fuzz_file):
                fuzz(np.random.default_rng(seed), Path(folder))


if __name__ == "__main__":
    main(range(*map(int, sys.argv[1:])))
