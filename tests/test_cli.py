"""The `ust` command, and the checking and racing behind `bench`. Nothing here asserts a speed."""

import json
import subprocess
import sys
import time

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from click.testing import CliRunner

import ust
from ust import cli, timing

PANELS = "(i, j) -> (j / 64: dense, i: dense, j % 64: compressed)"
BANNER = "%%MatrixMarket matrix coordinate"


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.setattr(timing, "WARM_UP_SECONDS", 1e-5)
    monkeypatch.setattr(timing, "TIMED_SECONDS", 1e-5)

    def run(*arguments):
        return CliRunner(env={"COLUMNS": "200"}).invoke(
            cli.main, ["bench", *map(str, arguments)], catch_exceptions=False
        )

    return run


@pytest.fixture
def scattered(tmp_path):
    matrix = scipy.sparse.random_array((90, 70), density=0.02, rng=np.random.default_rng(0))
    scipy.io.mmwrite(tmp_path / "scattered.mtx", matrix)
    return tmp_path / "scattered.mtx"


def timed_formats(result):
    assert result.exit_code == 0, result.output
    lines = [line.strip() for line in result.output.partition("vs SciPy")[2].splitlines()]
    return [line.split("  ")[0] for line in lines if line.endswith("x")]


def test_generated_matrix_suits_every_built_in_format(bench):
    assert timed_formats(bench()) == ["SciPy CSR", *cli.comparison.BUILT_IN_FORMATS, "tuned"]


def test_structure_is_shown(bench, tmp_path):
    path = tmp_path / "band.npz"
    band = scipy.sparse.diags_array([1.0, 2.0, 3.0], offsets=[-1, 0, 1], shape=(8, 8))
    scipy.sparse.save_npz(path, band)
    shown = " ".join(bench(path).output.split())
    assert (
        "Shape 8 x 8, float64 Entries 22 Density 34.4% Row lengths 2 to 3, mean 2.8 "
        "Diagonals 3, 91.7% full 4 x 4 blocks 34.4% full"
    ) in shown


def test_formats_that_are_mostly_fill_are_skipped_with_the_reason(bench, scattered):
    result = bench(scattered)
    assert timed_formats(result) == ["SciPy CSR", "csr", "csc", "coo", "dcsr", "tuned"]
    assert "Skipped dia: mostly fill" in result.output
    assert "Skipped bsr(4, 4): mostly fill" in result.output


def test_requested_formats_always_run_and_only_once(bench, scattered):
    result = bench(scattered, "--columns", 5, "--format", PANELS, "--format", "DIA")
    assert timed_formats(result) == [
        "SciPy CSR",
        "csr",
        "csc",
        "coo",
        "dcsr",
        PANELS,
        "DIA",
        "tuned",
    ]
    assert "5 columns" in result.output
    assert "Skipped dia" not in result.output


@pytest.mark.parametrize(
    "text",
    [
        "real general\n3 4 0",
        "real general\n3 0 0",
        "real general\n0 0 0",
        "real general\n2 2 3\n1 1 nan\n2 1 inf\n2 2 1",
        "real general\n2 2 3\n2 2 1\n1 1 2\n2 2 3",
        "integer general\n2 2 1\n1 2 18446744073709551615",
        "pattern symmetric\n2 2 1\n2 1",
        "complex hermitian\n2 2 1\n2 1 1 2",
    ],
)
def test_unusual_matrices(bench, tmp_path, text):
    (tmp_path / "m.mtx").write_text(f"{BANNER} {text}")
    assert "csr" in timed_formats(bench(tmp_path / "m.mtx"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{BANNER} real general\n2 2 1\n1 1 [/red]", "line 3: the value '[/red]' is not a number"),
        (f"{BANNER} real general\n{2**50} {2**50} 1\n1 1 1", "not enough memory"),
        ("%%MatrixMarket vector array real general\n1\n1", "expected a matrix"),
    ],
)
def test_bad_file_gets_a_message(bench, tmp_path, text, message):
    (tmp_path / "m.mtx").write_text(text)
    result = bench(tmp_path / "m.mtx")
    assert result.exit_code == 1
    assert message in result.output


def test_missing_file_gets_a_message(bench, tmp_path):
    result = bench(tmp_path / "absent.mtx")
    assert result.exit_code == 1
    assert "absent.mtx" in result.output


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("--format", "[/bold]", "[/bold]"),
        ("--format", "(i, j) -> (i: dense)", "not invertible"),
        ("--format", "(i) -> (i: compressed)", "dimensions"),
        ("--columns", "0", "--columns"),
    ],
)
def test_bad_option_gets_a_message(bench, scattered, option, value, message):
    result = bench(scattered, option, value)
    assert result.exit_code != 0
    assert message in result.output


def test_text_is_not_markup(bench, scattered):
    text = "[i, j] -> (j: compressed, i: compressed)"
    result = bench(scattered.rename(scattered.with_name("[red]m.mtx")), "--format", text)
    assert "[red]m.mtx" in result.output
    assert text in timed_formats(result)


def test_wrong_answer_is_not_timed(bench, scattered, monkeypatch):
    monkeypatch.setattr(ust.Tensor, "__matmul__", lambda self, other: np.zeros(90))
    result = bench(scattered)
    assert result.exit_code == 1
    assert "but SciPy gives" in result.output
    assert "vs SciPy" not in result.output


def test_runs_as_a_module():
    command = [sys.executable, "-m", "ust", "bench", "--help"]
    assert "Usage: ust bench" in subprocess.check_output(command, text=True)


@pytest.mark.parametrize("wrong", [[1e20, 1.001], [1e20, np.nan], [1e20], np.float32([1e20, 1])])
def test_check_sees_an_error_beside_a_large_element(wrong):
    matrix, vector = scipy.sparse.csr_array(np.diag([1e20, 1.0])), np.ones(2)
    timing.check_products({"right": lambda: np.array([1e20, 1 + 1e-15])}, matrix, vector)
    with pytest.raises(timing.WrongAnswer, match="mine gives"):
        timing.check_products({"mine": lambda: wrong}, matrix, vector)


def test_rounds_are_interleaved_and_give_medians():
    order = []

    def turn(name, samples):
        return lambda: order.append(name) or samples.pop()

    turns = {"a": turn("a", [1, 50, 2]), "b": turn("b", [7, 5, 6])}
    assert timing.interleave(turns, rounds=3) == {"a": 2, "b": 6}
    assert "".join(order) == "abbaab"


def test_warm_up_is_not_counted(monkeypatch):
    clock = [0.0]

    def call():
        clock[0] += 1.0 if clock[0] else 100.0

    timer = timing.timeit.Timer
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(timing.timeit, "Timer", lambda call: timer(call, timer=time.perf_counter))
    assert timing.take_turn(call) == 1.0


def command(*arguments, input=None):
    return CliRunner().invoke(cli.main, list(map(str, arguments)), input, catch_exceptions=False)


@pytest.fixture
def scheduled(tmp_path, monkeypatch, fresh_schedules):
    """A folder with a matrix, a dense operand, their schedule, and a wrong one."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("UST_CACHE_DIR", str(tmp_path))
    matrix = scipy.sparse.random_array((30, 20), density=0.2, rng=np.random.default_rng(0))
    scipy.sparse.save_npz("m.npz", matrix.tocsr())
    np.save("x.npy", np.ones((20, 8)))
    text = command("schedule", "m.npz", "--columns", 8).output
    (tmp_path / "good.txt").write_text(text)
    (tmp_path / "bad.txt").write_text(text.replace("tasks own i", "tasks own j"))
    return text


def test_check_answers_in_text_and_json(scheduled):
    good = command("check", "-", input=scheduled)
    assert (good.exit_code, good.output) == (0, "accepted\n")
    line = scheduled.splitlines().index("  tasks own i") + 1
    bad = command("check", "bad.txt")
    assert bad.exit_code == 1 and bad.output.startswith(f"line {line}: race: ")
    verdict = json.loads(command("check", "bad.txt", "--json").output)
    assert not verdict["accepted"] and verdict["refusals"][0]["line"] == line
    assert "line 1: syntax" in command("check", "x.npy").output
    assert "arithmetic strict" in command("schedule", "m.npz", "--strict").output


def test_measure_rank_and_keep(scheduled, tmp_path):
    assert "of the roofline" in command("measure", "good.txt", "--tier", "estimate").output
    real = "--tier", "full", "--operand", "A", "m.npz", "--operand", "x", "x.npy"
    for options in [(), real]:
        found = json.loads(command("measure", "good.txt", "--json", *options).output)
        assert found["seconds"] > 0 and found["roofline"]["bandwidth"] > 0
    assert command("measure", "good.txt", "--tier", "full").exit_code == 2
    assert not json.loads(command("measure", "bad.txt", "--json").output)["accepted"]
    ranked = json.loads(command("rank", "bad.txt", "good.txt", "--json").output)
    assert [each["file"] for each in ranked] == ["good.txt"]
    assert command("keep", "bad.txt").exit_code == 1 and not list(tmp_path.glob("schedules/*"))
    assert command("keep", "good.txt").exit_code == 0 and list(tmp_path.glob("schedules/*"))
