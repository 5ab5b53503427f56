"""A level type defined outside the package, and `check_format`, which is how users test one."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from processes import script
from support import assert_same

import ust
from ust.formats.levels import LEVEL_TYPES
from ust.levels import Cursor, Slot, VarOffset
from ust.testing import check_format

EXAMPLE = Path(__file__).parents[1] / "examples" / "own_level.py"
RUNS = "(i, j) -> (i: dense, j: run_length)"


@pytest.fixture(autouse=True)
def own_names():
    before = dict(LEVEL_TYPES)
    runpy.run_path(str(EXAMPLE))
    yield
    LEVEL_TYPES.clear()
    LEVEL_TYPES.update(before)


def test_the_example_passes(capsys):
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert "passes" in capsys.readouterr().out


def test_the_example_on_a_gpu(gpu):
    check_format(RUNS, device="cuda", dtypes=["float32"], shapes=[(13, 77)])


def test_the_example_stores_one_coordinate_for_a_run():
    tensor = ust.asarray(np.array([[0, 1, 2, 0, 3], [0, 0, 0, 0, 0], [4, 5, 6, 0, 0]]), RUNS)
    arrays = {name: tensor.indices(name, 1).tolist() for name in tensor.format.levels[1].arrays}
    assert arrays == {
        "pos": [0, 3, 3, 6],
        "runs": [0, 2, 2, 3],
        "heads": [0b1101],
        "crd": [1, 2, 0],
    }
    with pytest.raises(ValueError, match="must start a run"):
        broken = {name: {1: array} for name, array in (arrays | {"heads": [0b1110]}).items()}
        ust.from_levels(RUNS, (3, 5), val=tensor.val, **broken)


EDITED = """
    import numpy as np
    import ust
    from ust.levels import Cursor, Slot, VarOffset

    def column(shift):
        '''Where a level that is edited to shift its runs puts an entry stored at column 1.'''
        class Edited(VarOffset, name="edited"):
            def cursor(self, code, view, parent, lanes):
                offset = view.crd[parent] - view.pos[parent] + shift
                start, stop = view.pos[parent], view.pos[parent + 1]
                return Cursor(start, stop, lambda _, p: Slot(p, p + offset))

        format = "(i, j) -> (i: dense, j: edited)"
        raw = ust.from_levels(format, (1, 5), {1: [0, 1]}, {1: [1]}, [1.0])
        converted = ust.asarray(np.eye(1, 5, 1), ust.TensorFormat(format))
        x = np.arange(5.0)
        found = {raw.to_numpy().argmax(), (raw @ x)[0], (converted @ x)[0], (x @ raw.T)[0]}
        return [int(each) for each in found]
"""


def test_redefining_a_class_never_reuses_a_kernel():
    assert script(EDITED, "print(column(0), column(2), column(0))") == "[1] [3] [1]"


def test_editing_between_processes_never_reuses_a_kernel(tmp_path):
    def run(shift):
        report = f"print(column({shift}), ust.cache.info().compiled > 0)"
        return script(EDITED, report, UST_CACHE_DIR=tmp_path)

    assert [run(0), run(2), run(0)] == ["[1] True", "[3] True", "[1] False"]


@pytest.mark.parametrize(
    "format",
    [
        "structured(1, 4)",
        "const_jagged(2)",
        "(b, i, j) -> (b: batch, i: dense, j: compressed(crd=8))",
        "block_vector(4)",
        "dia + csr",
        "() -> ()",
    ],
)
def test_check_format_finds_patterns_that_fit(format):
    check_format(format, dtypes=["float32"])


ONE_A_ROW = "(i, j) -> (i: dense, j: singleton)"


def test_check_format_finds_one_entry_for_each_row():
    check_format(ONE_A_ROW, dtypes=["float32"], shapes=[(13, 77), (1, 1), (0, 5), (1201, 203)])


def test_a_singleton_on_an_empty_axis():
    with pytest.raises(ValueError, match="its axis is empty"):
        ust.asarray(np.ones((5, 0)), ONE_A_ROW)


def test_check_format_reports_a_fault_with_a_call_that_repeats_it():
    class Faulty(VarOffset, name="faulty"):
        """Right one entry at a time, and wrong in vectors."""

        def cursor(self, code, view, parent, lanes):
            start, stop, visit = super().cursor(code, view, parent, lanes)
            if lanes == 1:
                return Cursor(start, stop, visit)
            return Cursor(start, stop, lambda v, p: Slot(p, visit(v, p).coordinate // 2))

        consecutive = False

    threads = ust.get_num_threads()
    with pytest.raises(AssertionError, match=r"failed at .*@.* elements are wrong") as first:
        check_format("(i, j) -> (i: dense, j: faulty)")
    with pytest.raises(AssertionError) as again:
        exec(str(first.value).splitlines()[-1], {"ust": ust})
    assert str(again.value) == str(first.value)
    assert ust.get_num_threads() == threads


def test_check_format_does_not_pass_a_format_that_holds_nothing():
    with pytest.raises(AssertionError, match="refused every pattern"):
        check_format("const_jagged(9)", dtypes=["float32"], shapes=[(3, 4)])


def test_the_level_works_above_dense_blocks():
    dense = np.arange(60.0).reshape(5, 12) % 7 // 4
    format = "(i, j) -> (i / 2: dense, j: run_length, i % 2: dense)"
    assert_same(ust.asarray(dense, format) @ dense.T, dense @ dense.T)


def test_a_name_takes_its_dimensions_from_the_shapes():
    ust.testing.check_format("csf", dtypes=["bfloat16"], shapes=[(2, 3, 4)])
    with pytest.raises(ust.FormatError, match="has 3 dimensions"):
        ust.testing.check_format(ust.TensorFormat("csr"), shapes=[(2, 3, 4)])
