"""Pictures show what the tensor holds, at any size."""

import base64
import re
import subprocess
import sys

import numpy as np
import pytest
from support import DTYPES, random_format, random_values

import ust
from ust.drawing import draw, notebook, notebook_bundle

matplotlib = pytest.importorskip("matplotlib")
matplotlib.use("agg")
pyplot = pytest.importorskip("matplotlib.pyplot")
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")

DENSE = np.array([[1.5, 0, 2], [0, 0, 0], [0, 3, 0]])


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def rendered(tensor, kind="pattern"):
    figure = draw(tensor, kind)
    figure.canvas.draw()
    return figure.axes[0]


def rows_of_text(ax):
    rows = {}
    for text in ax.texts:
        rows.setdefault(text.get_position()[1], []).append(text.get_text())
    return [" ".join(" ".join(row).split()) for row in rows.values()]


@pytest.mark.parametrize("format", ["dense", "csr", "csc", "dia", "bsr(2, 2)"])
def test_small_pattern_shows_entries_and_values(format):
    ax = rendered(ust.asarray(DENSE, format))
    assert np.array_equal(ax.images[0].get_array().mask, DENSE == 0)
    written = {text.get_position(): text.get_text() for text in ax.texts}
    assert written == {(0, 0): "1.5", (2, 0): "2", (1, 2): "3"}


def test_stored_zero_differs_from_a_value_and_from_nothing():
    ax = rendered(ust.from_coords([[0, 1]], [0.0, np.nan], (3,)))
    assert ax.images[0].get_array().tolist() == [[1, 2, None]]


@pytest.mark.parametrize("ndim", [1, 2, 3])
@pytest.mark.parametrize("extent", [1001, 2**56])
def test_large_patterns_count_every_entry(ndim, extent):
    coords = [[0, 1, extent - 1]] * ndim
    ax = rendered(ust.from_coords(coords, [1.0, 2.0, 3.0], (extent,) * ndim))
    images = [image for each in (ax, *ax.child_axes) for image in each.images]
    assert len(images) == (3 if ndim == 3 else 1)
    for counts in (image.get_array() for image in images):
        assert (counts[0, 0], counts[-1, -1], counts.sum()) == (2, 1, 3)


@pytest.mark.parametrize("kind", ["pattern", "storage"])
@pytest.mark.parametrize("shape", [(0,), (3, 0), (1, 1), (2, 3), (2, 0, 2), (1, 1, 1)])
def test_no_entries(kind, shape):
    rendered(ust.asarray(np.zeros(shape), "csf"), kind)


def test_storage_lists_each_level_and_joins_parents_to_children():
    ax = rendered(ust.asarray(DENSE, "csr"), "storage")
    assert rows_of_text(ax) == [
        "0 i: dense 0 1 2",
        "1 j: compressed pos 0 2 2 3",
        "crd 0 2 1",
        "values val 1.5 2 3",
    ]
    assert sum(isinstance(patch, matplotlib.patches.Polygon) for patch in ax.patches) == 2


@pytest.mark.parametrize("format", ["ell", "sell(2, 2)", "diaj_compact"])
def test_children_that_are_not_runs_get_no_bands(format):
    ax = rendered(ust.asarray(DENSE, format), "storage")
    assert not any(isinstance(patch, matplotlib.patches.Polygon) for patch in ax.patches)


def test_storage_of_batches():
    format = "(b, i) -> (b: batch, i: compressed)"
    rows = rows_of_text(rendered(ust.asarray([[0, 5], [6, 0]], format), "storage"))
    assert rows[-4:] == ["crd[0] 1", "crd[1] 0", "values val[0] 5", "val[1] 6"]


def test_storage_leaves_out_a_vast_implied_level():
    format = "(i, j) -> (i: dense, j: dense)"
    rendered(ust.asarray(np.zeros((2**40, 0)), format), "storage")


@pytest.mark.parametrize("seed", range(len(DTYPES)))
def test_any_format_and_type(seed):
    rng, shape = np.random.default_rng(seed), (3, 2, 2)[: 1 + seed % 3]
    dense = random_values(rng, shape, DTYPES[seed], density=0.5)
    tensor = ust.asarray(dense, random_format(rng, len(shape)))
    assert f"{np.count_nonzero(dense)} entr" in rendered(tensor).get_title()
    try:
        assert len(rows_of_text(rendered(tensor, "storage"))[-1].split()) == 2 + tensor.nse
    except ValueError as error:
        assert "has room for" in str(error)


@pytest.mark.parametrize(
    ("tensor", "kind", "cause"),
    [
        (np.eye(100), "storage", 'one of 10,000; .* kind="pattern"'),
        (np.ones((1, 1, 1, 1)), "pattern", "1 to 3 dimensions"),
        (DENSE, "spy", "'pattern' or 'storage', not 'spy'"),
    ],
)
def test_refusals_leave_no_figure(tensor, kind, cause):
    with pytest.raises(ValueError, match=cause):
        draw(tensor, kind)
    assert not pyplot.get_fignums()


def test_drawing_into_given_axes():
    figure = pyplot.figure()
    left, right = figure.subfigures(1, 2)
    cube = np.ones((2, 2, 2))
    assert draw(DENSE, "storage", left.add_subplot(211)) is figure
    assert draw(cube, ax=left.add_subplot(212)) is figure
    assert draw(cube, ax=right.add_subplot(projection="3d")) is figure
    figure.canvas.draw()
    assert len(pyplot.get_fignums()) == 1


def test_notebook_shows_text_and_a_picture(monkeypatch):
    monkeypatch.setattr(ust.Tensor, "__repr__", lambda self: "<b>i</b> & j")
    bundle = notebook_bundle(ust.asarray(DENSE))
    assert bundle["text/plain"] == "<b>i</b> & j"
    assert "<pre>&lt;b&gt;i&lt;/b&gt; &amp; j</pre>" in bundle["text/html"]
    assert base64.b64decode(re.search('base64,(.*?)"', bundle["text/html"])[1])[1:4] == b"PNG"
    assert not pyplot.get_fignums()


def test_notebook_shows_text_alone_when_it_must(monkeypatch):
    monkeypatch.setattr(notebook, "MOST_VALUES", 8)
    for array in (DENSE, np.array(1.0), np.ones((1, 1, 1, 1))):
        assert "<img" not in notebook_bundle(ust.asarray(array))["text/html"]


def test_without_matplotlib():
    script = """
import sys, ust, ust.drawing
assert "matplotlib" not in sys.modules
sys.modules["matplotlib"] = None
print(ust.drawing.notebook_bundle(ust.asarray([1.0]))["text/html"])
ust.drawing.draw([1.0])
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert re.fullmatch(r"<pre>ust\.Tensor.*</pre>\n", result.stdout, re.DOTALL)
    assert "pip install '.[plot]'" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize("extent", [67, 1001, 1003, 10**6 + 1])
def test_lone_entry_in_the_last_bin_reaches_the_screen(extent):
    ax = rendered(ust.from_coords([[extent - 1]] * 2, [1.0], (extent, extent)))
    before = np.array(ax.figure.canvas.buffer_rgba())
    ax.images[0].set_visible(False)
    ax.figure.set_layout_engine("none")
    ax.figure.canvas.draw()
    assert (before != np.array(ax.figure.canvas.buffer_rgba())).any(axis=2).sum() >= 16
