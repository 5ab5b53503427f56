"""The coded levels: their layouts, what they refuse, and raw arrays that are wrong or untidy."""

import tracemalloc

import numpy as np
import pytest
from support import assert_same, assert_stores, pick, random_values, stored_entries

import ust
from ust.formats.levels import LEVEL_TYPES
from ust.planner import memory

MATRIX = np.array(
    [[1, 2, 0, 0, 0, 0], [0, 3, 0, 0, 0, 4], [0, 0, 0, 0, 0, 0], [0, 0, 5, 6, 0, 0]], float
)
# For each format: the arrays of its last level, and the values.
LAYOUTS = {
    "delta(1)": (
        {"pos": [0, 2, 5, 5, 8], "crd": [0, 0, 1, 1, 1, 1, 0, 0]},
        [1, 2, 3, 0, 4, 0, 5, 6],
    ),
    "packed_delta(1)": ({"pos": [0, 2, 5, 5, 8], "crd": [0b00111100]}, [1, 2, 3, 0, 4, 0, 5, 6]),
    "packed_delta(4)": ({"pos": [0, 2, 4, 4, 6], "crd": [0x00, 0x31, 0x02]}, [1, 2, 3, 4, 5, 6]),
    "diai_compact": ({"pos": [-1, 3, 7, 11]}, [0, 0, 5, 1, 3, 0, 6, 2, 0, 0, 0, 0, 4]),
    "structured(2, 3)": (
        {"crd": [0, 1, 0, 1, 0, 1, 0, 2, 0, 1, 0, 1, 0, 2, 0, 1]},
        [1, 2, 0, 0, 0, 3, 0, 4, 0, 0, 0, 0, 0, 5, 6, 0],
    ),
    "const_jagged(0)": ({"pos": [0, 2, 8, 8, 12]}, [1, 2, 0, 3, 0, 0, 0, 4, 0, 0, 5, 6]),
    "var_jagged": ({"pos": [0, 2, 7, 7, 9], "crd": [0, 1, 0, 2]}, [1, 2, 3, 0, 0, 0, 4, 5, 6]),
    "bitmap": ({"pos": [0, 2, 4, 4, 6], "crd": [0b11, 0b100010, 0, 0b1100]}, [1, 2, 3, 4, 5, 6]),
    "ell": (
        {"pos": [0, 8], "crd": [0, 1, 0, 2, 1, 5, 0, 3], "length": [2, 2, 0, 2]},
        [1, 3, 0, 5, 2, 4, 0, 6],
    ),
    "sell(2, 4)": (
        {
            "pos": [0, 4, 8],
            "crd": [0, 1, 1, 5, 2, 0, 3, 0],
            "length": [2, 2, 2, 0],
            "order": [0, 1, 3, 2],
            "place": [0, 1, 3, 2],
        },
        [1, 3, 2, 4, 5, 0, 6, 0],
    ),
}
NESTED = [
    "(i, j) -> (i: delta(2), j: var_offset)",
    "(i, j) -> (i: compressed, j: sliced(2, 2))",
    "(i, j) -> (i / 4: dense, i % 4: bitmap, j: compressed)",
    "(i, j) -> (j / 2: dense, i: ell, j % 2: dense)",
]


def raw_arrays(tensor):
    """Copies, as the keyword arguments of `from_levels`."""
    arrays = {}
    for k, level in enumerate(tensor.format.levels):
        for name in level.arrays:
            arrays.setdefault(name, {})[k] = tensor.indices(name, k).copy()
    return arrays


def assert_acts_as(tensor, dense):
    rng = np.random.default_rng(0)
    assert_same(tensor.to_numpy(), dense)
    for columns in [(), (3,)]:
        x, y = (random_values(rng, (size, *columns), dense.dtype) for size in dense.shape[::-1])
        assert_same(tensor @ x, dense @ x)
        assert_same(y.T @ tensor, y.T @ dense)
    assert_stores(tensor.convert("csr"), dense)


@pytest.mark.parametrize("name", LAYOUTS)
def test_literal_layout(name):
    tensor, (arrays, values) = ust.asarray(MATRIX, name), LAYOUTS[name]
    *_, last = tensor.format.levels
    k = len(tensor.format.levels) - 1
    assert {each: tensor.indices(each, k).tolist() for each in last.arrays} == arrays
    assert tensor.val.tolist() == values


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("structured(1, 2)", r"does not fit level 2 \(j % 2: structured\(1\)\).* position 0 "),
        ("structured(1, 6)", "does not fit level 2"),
        ("const_jagged(1)", r"does not fit level 1 \(j: const_offset\(1\)\).* position 0 "),
        ("(i, j) -> (i: dense, j / 64: dense, j % 64: bitmap(crd=8))", "8 bits cannot"),
    ],
)
def test_misfits(name, message):
    with pytest.raises(ValueError, match=message):
        ust.asarray(np.tile(MATRIX, 2), name)


@pytest.mark.parametrize(
    ("levels", "message"),
    [
        ("i: dense, j: bitmap", "needs an axis such as `j % 64`"),
        ("i: dense, j / 65: dense, j % 65: bitmap", "at most 64"),
        ("i: dense, j: structured(2)", "needs an axis such as `j % m`"),
        ("i: dense, j / 2: dense, j % 2: structured(3)", "n <= m"),
        ("i: dense, j: compact_range", "just under a level"),
        ("j - i: dense, j: compact_range", "just under a level"),
        ("i: ell, j: compressed", "only dense levels may follow ell"),
        ("i: delta(2), j: singleton", "followed by dense levels only"),
        ("i: delta(2), j: sliced", "followed by dense levels only"),
        ("i: batch, j: delta(2)", "under a batch level"),
        ("i: dense, j: delta(0)", "1 to 31 bits"),
        ("i: dense, j: delta(3, packed)", "1, 2 or 4"),
        ("i: dense, j: sliced(3, 6)", "height is 2, 4"),
        ("i: dense, j: sliced(4, 6)", "divides a window"),
    ],
)
def test_misplaced_levels(levels, message):
    with pytest.raises(ust.FormatError, match=message):
        ust.TensorFormat(f"(i, j) -> ({levels})")


@pytest.mark.parametrize(
    ("name", "gap"), [("delta(2)", 4), ("delta(2)", -1), ("packed_delta(4)", 0x100)]
)
def test_a_gap_must_fit_its_bits(name, gap):
    with pytest.raises(ValueError, match="crd must be from 0 to"):
        ust.from_levels(name, (1, 9), {1: [0, 1]}, {1: [gap]}, [1.0])


def mutated(rng, array):
    """With one fault: in its length, its type, or an element or two."""
    kind = rng.integers(8)
    if kind == 0 or not array.size:
        return pick(rng, [array[:-1], array[1:], array[:0], np.append(array, array[-1:])])
    if kind == 1:
        return array.astype(pick(rng, ["int8", "uint8", "int64", "uint64"]))
    array, (a, b) = (
        array.astype(pick(rng, [array.dtype, "int64"])),
        rng.integers(len(array), size=2),
    )
    if kind == 2:
        array[[a, b]] = array[[b, a]]
    else:
        limits, old = np.iinfo(array.dtype), int(array[a])
        value = pick(rng, [old + 1, old - 1, old ^ 2, int(array[b]), -1, limits.min, limits.max])
        array[a] = min(max(value, limits.min), limits.max)
    return array


def decoded(tensor):
    """What the arrays mean by the documented rules, read without any kernel."""
    format, dense = tensor.format, np.zeros(tensor.shape, tensor.dtype)
    points = {
        tuple(axis.at(dict(zip(format.dimensions, point))) for axis in format.axes): point
        for point in np.ndindex(tensor.shape)
    }
    for at, value in stored_entries(tensor):
        if at in points:
            dense[points[at]] += value
    return dense


@pytest.mark.parametrize("name", [*LAYOUTS, *NESTED])
def test_malformed_arrays_are_refused_or_read_by_the_rules(name, interpreted):
    rng, refused = np.random.default_rng(0), 0
    tensor = ust.asarray(np.vstack([MATRIX, MATRIX[1]]), name)
    for _ in range(40):
        arrays = raw_arrays(tensor)
        own = arrays[pick(rng, list(arrays))]
        k = pick(rng, list(own))
        own[k] = mutated(rng, own[k])
        try:
            made = ust.from_levels(name, tensor.shape, val=tensor.val, **arrays)
        except ValueError as error:
            assert str(error).startswith(("level ", "val has shape"))
            refused += 1
            continue
        dense, x = decoded(made), np.arange(1.0, 7)
        assert_same(made.to_numpy(), dense)
        assert_same(made @ x, dense @ x)
    assert refused


@pytest.mark.parametrize("checked", [False, True], ids=["compiled", "interpreted"])
@pytest.mark.parametrize("name", ["ell", "sell(8, 16)"])
def test_padding_is_no_entry_whatever_it_holds(name, checked, request):
    if checked:
        request.getfixturevalue("interpreted")
    dense = random_values(np.random.default_rng(1), (21, 12), "float64", 0.3)
    tensor = ust.asarray(dense, name)
    arrays, val = raw_arrays(tensor), tensor.val.copy()
    crd, padding = arrays["crd"][1].astype(np.int32), val == 0
    crd[padding], val[padding] = np.resize([2**31 - 1, -(2**31), 12, 3], padding.sum()), np.nan
    made = ust.from_levels(name, dense.shape, val=val, **(arrays | {"crd": {1: crd}}))
    assert made.format == tensor.format
    assert_acts_as(made, dense)
    assert made.convert("csr").nse == (made + made).nnz == np.count_nonzero(dense)
    x = np.where(np.arange(12) == 3, np.inf, 1)
    assert_same(np.isfinite(made @ x), dense[:, 3] == 0)


@pytest.mark.parametrize(
    ("name", "arrays"),
    [
        ("ell", {"pos": [0, 4], "crd": [3, 2, 0, 2], "length": [2, 2]}),
        (
            "sell(2, 2)",
            {
                "pos": [0, 4],
                "crd": [3, 2, 0, 2],
                "length": [2, 2],
                "order": [0, 1],
                "place": [0, 1],
            },
        ),
        ("structured(2, 4)", {"crd": [3, 0, 2, 2]}),
    ],
)
def test_unsorted_and_repeated_coordinates(name, arrays):
    format, dense = ust.TensorFormat(name), np.array([[2.0, 0, 0, 1], [0, 0, 7, 0]])
    val = [1.0, 3, 2, 4] if format.levels[-1].interleaves else [1.0, 2, 3, 4]
    given = {key: {len(format.levels) - 1: array} for key, array in arrays.items()}
    tensor = ust.from_levels(format, (2, 4), val=val, **given)
    assert not tensor.format.levels[-1].ordered and not tensor.format.levels[-1].unique
    assert_acts_as(tensor, dense)
    assert_stores(tensor.convert(format), dense)
    assert_stores(tensor + tensor, 2 * dense)


def test_ell_of_one_huge_row_is_refused_before_it_is_allocated(monkeypatch):
    size = 20_000
    row = ust.from_coords([np.zeros(size, int), np.arange(size)], np.ones(size), (size, size))
    monkeypatch.setattr(memory, "PHYSICAL", 2**30)
    assert row.convert("sell(8, 8)").nse == 8 * size
    tracemalloc.start()
    try:
        with pytest.raises(MemoryError, match=r"ell for shape \(20000, 20000\) would take 3.0 GiB"):
            row.convert("ell")
        assert tracemalloc.get_traced_memory()[1] < 2**26
    finally:
        tracemalloc.stop()


PICTURED = [*LAYOUTS, "coo", "dia", "(i, j) -> (i: batch, j: dense)"]


def test_every_level_is_pictured():
    names = {level.name for name in PICTURED for level in ust.TensorFormat(name).levels}
    assert names == {name for name, kind in LEVEL_TYPES.items() if kind.__module__[:4] == "ust."}


@pytest.mark.parametrize("name", PICTURED)
def test_storage_picture(name):
    pytest.importorskip("matplotlib")
    tensor = ust.asarray(MATRIX, name)
    figure = tensor.draw("storage")
    figure.draw_without_rendering()
    texts = {text.get_text() for text in figure.axes[0].texts}
    assert {"val", *raw_arrays(tensor)} <= {text.partition("[")[0] for text in texts}
