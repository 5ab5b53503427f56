"""The tuner. Timings are replaced by a script, so that each format can be made to win."""

import copy
import math
import pickle
import weakref
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from support import assert_same, random_values, scrambled

import ust
from ust import state
from ust.tuning import race

WINNERS = [
    "csr",
    "diai",
    "bsr(2, 3)",
    "dia + csr",
    "sell(8, 16)",
    "delta(2)",
    "bitmap",
    "var_jagged",
]


@pytest.fixture(autouse=True)
def fresh_cache(monkeypatch, tmp_path):
    """Kernels stay loaded, but no earlier test's choice is remembered."""
    monkeypatch.setenv("UST_CACHE_DIR", str(tmp_path))


@pytest.fixture
def favour(monkeypatch):
    def favour(text):
        format = ust.TensorFormat(text)
        monkeypatch.setattr(race, "candidates", lambda *_: [])
        monkeypatch.setattr(
            race.Race, "_turn", lambda _, tensor: 1 if tensor.format == format else 2
        )
        return [text]

    return favour


def matrix(dtype="float64"):
    rng = np.random.default_rng(1)
    dense = random_values(rng, (41, 37), dtype, density=0.1)
    dense[np.eye(41, 37, 2, bool)] = 1
    dense[3, 5] = 0
    source = sp.csr_array(dense)
    source.data[::7] = 0  # stored zeros are entries
    return source, random_values(rng, (37, 3), dtype)


@pytest.mark.parametrize("format", WINNERS)
def test_the_choice_changes_no_answer(format, favour):
    source, x = matrix()
    tuned = ust.tune(source, x, favour(format))
    assert tuned.format == ust.TensorFormat(format)
    x[5], x[20, 1] = np.nan, np.inf
    for operand in (x, x[:, 0].copy(), x[:, 1], np.ones(37), torch.from_numpy(x)):
        for _ in range(2):
            assert_same(np.asarray(tuned @ operand), source @ np.asarray(operand))
    y = np.where(np.arange(41) == 3, np.inf, 1)
    assert_same(y @ tuned, y @ source)
    assert_same(tuned.T @ y, source.T @ y)
    assert_same(ust.matmul(tuned, x, np.ones((41, 3)), 2, 3), 2 * (source @ x) + 3)
    exported = tuned.convert("csr").to_scipy()
    for name in ("indptr", "indices", "data"):
        np.testing.assert_array_equal(getattr(exported, name), getattr(source, name))


@pytest.mark.parametrize("format", WINNERS)
@pytest.mark.parametrize("layout", ["csc", "duplicates", "dia"])
def test_set_values(format, layout, favour):
    source, x = matrix()
    rng = np.random.default_rng(2)
    original = (
        scrambled(rng, source.toarray()) if layout == "duplicates" else ust.asarray(source, layout)
    )
    tuned = ust.tune(original, x, favour(format), transpose=True)
    transposed = tuned.T
    original.val[...] = random_values(rng, original.val.shape, "float64")
    tuned.set_values(original.val)
    dense = original.to_numpy()
    assert_same(tuned @ x, dense @ x)
    assert_same(transposed @ (dense @ x), dense.T @ dense @ x)
    assert_same(np.ones(41) @ tuned, dense.sum(axis=0))
    with pytest.raises(ValueError, match="stored values"):
        tuned.set_values(np.ones(3))


def test_it_is_a_copy_that_can_be_kept(favour, tmp_path):
    source, x = matrix()
    tuned, expected = ust.tune(source, x, favour("dia + csr"), transpose=True), source @ x
    ust.save(tmp_path / "tuned.ust", tuned)
    kept = [
        pickle.loads(pickle.dumps(tuned)),
        copy.deepcopy(tuned),
        ust.load(tmp_path / "tuned.ust"),
    ]
    source.data *= 2
    tuned.to_scipy().data[:] = 0
    assert_same(tuned @ x, expected)
    for each in kept:
        assert (each.format, each.T.format, str(each.report)) == (
            tuned.format,
            tuned.T.format,
            str(tuned.report),
        )
        each.set_values(source.data)
        assert_same(each @ x, 2 * expected)
    assert_same(tuned @ x, expected)


def test_the_input_wins_a_tie(monkeypatch):
    monkeypatch.setattr(race.Race, "_turn", lambda *_: 1.0)
    source, x = matrix()
    assert ust.tune(source.tocsc(), x).format == ust.TensorFormat("csc")


def test_the_choice_is_remembered_for_a_pattern(favour, monkeypatch):
    source, x = matrix()
    formats = favour("diai")
    assert not ust.tune(source, x, formats).report.remembered
    monkeypatch.setattr(race.Race, "_race", lambda *_: pytest.fail("it raced again"))
    again = ust.tune(source * 3, x, formats)
    assert again.report.remembered
    assert_same(again @ x, 3 * source @ x)
    for other in ((source[::-1], x), (source, x[:, 0])):
        with pytest.raises(pytest.fail.Exception):
            ust.tune(*other, formats)


@pytest.mark.parametrize("columns", [(), (40,)])
@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_a_real_race_reports_every_candidate(columns, dtype):
    source, _ = matrix(dtype)
    x = np.ones((37, *columns), dtype)
    tuned = ust.tune(source, x, ["structured(1, 4)", "ell"], budget=math.inf)
    assert_same(tuned @ x, source @ x)
    trials = tuned.report.trials
    assert "does not fit" in trials[1].note
    assert all(trial.seconds or trial.note for trial in trials)
    assert sum(bool(trial.seconds) for trial in trials) > 10
    assert trials[tuned.report.chosen].seconds <= trials[0].seconds
    assert all(trial.format in str(tuned.report) for trial in trials)


def test_no_budget_times_only_what_was_asked_for():
    source, x = matrix()
    trials = ust.tune(source, x, ["ell"], budget=0).report.trials
    assert [bool(trial.seconds) for trial in trials] == [True, True] + [False] * (len(trials) - 2)


@pytest.mark.parametrize(
    ("make", "columns", "expected"),
    [
        (lambda: sp.diags_array([1.0, 2, 3], offsets=[-9, 0, 1], shape=(5000, 5000)), (), "j - i"),
        (
            lambda: sp.kron(sp.random_array((300, 300), density=0.03, rng=0), np.ones((6, 6))),
            (64,),
            "i % 6",
        ),
    ],
)
def test_the_cost_model_ranks_by_structure(make, columns, expected):
    source = sp.csr_array(make())
    trials = ust.tune(source, np.ones((source.shape[1], *columns)), budget=0).report.trials
    least = min(trial.estimate or math.inf for trial in trials)
    assert any(expected in trial.format for trial in trials if trial.estimate == least)


@pytest.mark.parametrize("shape", [(0, 4), (4, 0), (5, 4), (4,), (2, 3, 4)])
def test_other_shapes(shape):
    dense = random_values(
        np.random.default_rng(0), shape, "float64", density=0.5 * (shape != (5, 4))
    )
    x = np.ones((shape[-1], 2))
    assert_same(ust.tune(ust.asarray(dense, "coo"), x, budget=0.05) @ x, dense @ x)


def test_refusals():
    source, x = matrix()
    with pytest.raises(TypeError, match="sparse tensor"):
        ust.tune(source.toarray(), x)
    with pytest.raises(ValueError, match="37 columns"):
        ust.tune(source, x[1:])
    with pytest.raises(ValueError, match="budget"):
        ust.tune(source, x, budget=-1)


def test_on_a_gpu(gpu):
    import cupy

    source, x = matrix()
    tuned = ust.tune(ust.asarray(source).to("cuda"), cupy.asarray(x), ["ell", "dia"], budget=0)
    tuned.set_values(cupy.asarray(2 * source.data))
    assert_same(tuned @ cupy.asarray(x), 2 * source @ x)
    assert [bool(trial.seconds) for trial in tuned.report.trials[:3]] == [True, True, False]


@pytest.mark.parametrize("first", ["csr", "dia + csr", "sell(8, 16)", "delta(2)"])
@pytest.mark.parametrize("layout", ["csc", "duplicates", "dia"])
def test_tuning_again_keeps_the_order_of_values(first, layout, favour):
    source, x = matrix()
    rng = np.random.default_rng(2)
    original = (
        scrambled(rng, source.toarray()) if layout == "duplicates" else ust.asarray(source, layout)
    )
    once = ust.tune(original, x, favour(first))
    twice = ust.tune(once, x, favour("bsr(2, 3)"), transpose=True)
    assert twice.convert("csr").nse == once.convert("csr").nse
    for _ in range(2):
        assert_same(twice.to_numpy(), original.to_numpy())
        assert_same(twice.T.to_numpy(), original.to_numpy().T)
        original.val[...] = random_values(rng, original.val.shape, "float64")
        twice.set_values(original.val)


def test_a_sum_gives_its_values_part_by_part(favour):
    source, x = matrix()
    original = ust.asarray(source, "dia + csr")
    tuned = ust.tune(original, x, favour("csr"), transpose=True)
    x[2] = np.nan  # meets the stored zero that starts the diagonal
    assert_same(tuned @ x, original @ x)
    for part in original.parts:
        part.val[...] = random_values(np.random.default_rng(3), part.val.shape, "float64")
    tuned.set_values(np.concatenate([part.val.ravel() for part in original.parts]))
    assert_same(tuned.to_numpy(), original.to_numpy())
    assert_same(tuned.T.to_numpy(), original.to_numpy().T)


@pytest.mark.parametrize("format", ["bsr(2, 3)", "dia + csr"])
def test_another_type_keeps_the_fill_hidden(format, favour):
    source, x = matrix()
    narrow = ust.asarray(ust.tune(source, x, favour(format), transpose=True), dtype="float32")
    x = x.astype("float32")
    x[5] = np.nan
    assert_same(narrow @ x, source.astype("float32") @ x)
    narrow.set_values(2 * source.data)
    assert_same(narrow.T.to_numpy(), 2 * source.toarray().T.astype("float32"))


def test_values_are_loaded_as_they_are(favour):
    source = sp.csr_array(np.array([[complex(np.inf, 0), complex(1, -np.inf)]]))
    tuned = ust.tune(source, np.ones(2), favour("bsr(2, 3)"))
    assert tuned.to_numpy().tolist() == source.toarray().tolist()
    twice = sp.coo_array(([1, 2], ([0, 0], [1, 1])), shape=(1, 2))
    tuned = ust.tune(twice, np.ones(2), favour("csr"))
    tuned.set_values([True, True])
    assert tuned.to_numpy().tolist() == [[0, 2]]
    with pytest.raises(TypeError, match="holds int64"):
        tuned.set_values([0.5, 1])
    with pytest.raises(ValueError, match="read-only"):
        tuned.val[0] = 3


def test_an_export_of_a_part_cannot_damage_it(favour):
    source, x = matrix()
    tuned = ust.tune(source, x, favour("csr"))
    tuned.parts[0].to_scipy().eliminate_zeros()
    tuned.parts[0].T.to_scipy().eliminate_zeros()
    tuned.set_values(2 * source.data)
    assert_same(tuned @ x, 2 * source @ x)


def test_a_dense_format_is_refused():
    with pytest.raises(ValueError, match="only sparse formats"):
        ust.tune(*matrix(), ["dense"])


def test_plans_show_and_check_what_runs(favour):
    source, x = matrix()
    tuned, y = ust.tune(source, x, favour("csr"), transpose=True), np.ones(41)
    plan = ust.plan(ust.matmul, y, tuned)
    assert str(ust.TensorFormat("csc")) in str(plan)
    assert_same(plan(y, tuned), y @ source)
    with pytest.raises(TypeError, match="make another"):
        ust.plan(ust.matmul, source.tocoo(), x)(tuned, x)


def test_it_is_freed_without_the_collector(favour):
    source, x = matrix()
    tuned = ust.tune(source, x, favour("dia + csr"), transpose=True)
    tuned.transpose(0, 1) @ x, tuned @ x, np.ones(41) @ tuned, tuned.T.T @ x
    alive = weakref.ref(tuned)
    del tuned
    assert alive() is None


@pytest.mark.parametrize(
    "damage",
    [
        lambda header: header["hints"].update(tile="4"),
        lambda header: header["hints"].update(tile=1.5),
        lambda header: header["hints"].update(other=1),
        lambda header: header["report"].update(chosen=99),
        lambda header: header["report"].update(seconds=None),
        lambda header: header["mirrors"][0].pop("report"),
        lambda header: header["mirrors"][0]["parts"][0].update(shape=[37, 50]),
        lambda header: header["selections"][0]["shape"].__setitem__(1, 10**6),
        lambda header: header.update(parts=[]),
    ],
)
def test_a_damaged_description_is_refused(damage, favour):
    header, arrays = state.flatten(ust.tune(*matrix(), favour("csr"), transpose=True))
    damage(header)
    with pytest.raises(ValueError, match=r"\w"):
        state.unflatten(header, arrays)


def test_what_the_first_release_stored_still_opens():
    golden, dense = Path(__file__).parent / "golden", np.diag([1.0, 2, 3, 4, 5])
    dense[0, 4] = 6
    pickled, format = pickle.loads((golden / "tuned_1.pickle").read_bytes())
    for tuned in (pickled, ust.load(golden / "tuned_1.ust")):
        assert tuned.format == format == ust.TensorFormat("dia + sell(4, 8)")
        assert_same(tuned.to_numpy(), dense)
        tuned.set_values(2 * sp.csr_array(dense).data)
        assert_same(tuned.T @ np.ones(5), 2 * dense.sum(axis=0))
