"""Schedules as text: what is exported, what is refused, and what runs once one is in use."""

import re

import numpy as np
import pytest
import scipy.sparse
from processes import script
from schedule_cases import FORMATS, KINDS, PANELS, fused, product, ragged, sampled, sparse
from support import random_values

import ust
from ust import schedules
from ust.codegen.cpu import jit
from ust.codegen.target import host
from ust.schedules import checking, rules

pytestmark = pytest.mark.usefixtures("fresh_schedules")


@pytest.fixture
def operands():
    rng = np.random.default_rng(0)
    matrix = scipy.sparse.random_array((60, 70), density=0.4, rng=rng, dtype=np.float32).tocsr()
    return ust.asarray(matrix), rng.standard_normal((70, 24), np.float32)


def described(*operands, target=None):
    """The lines of a product's schedule that come before its choices."""
    text = ust.plan(ust.matmul, *operands, target=target).schedule
    return re.split("(?m)^ *arithmetic", text)[0]


def edit(head, choices):
    return head + choices.replace(" | ", "\n") + "\n"


def choices_of(text):
    return [line.strip() for line in text[text.index("arithmetic") :].splitlines()]


def assert_refused(text, kind, line, words):
    lines = text.split("\n")
    found = [(x.kind, lines[x.line - 1].strip(), x.reason) for x in schedules.check(text).refusals]
    assert any(k == kind and at.startswith(line) and words in why for k, at, why in found), found


def sequential(tensor, x):
    """Each stored value in turn, with every product and sum rounded."""
    listed = tensor.to_scipy().tocoo()
    out = np.zeros((tensor.shape[0], *x.shape[1:]), x.dtype)
    for i, j, value in zip(*listed.coords, listed.data):
        out[i] = out[i] + value * x[j]
    return out


@pytest.mark.parametrize("seed", range(len(FORMATS) * 2))
def test_the_planners_own_schedules_pass_and_read_back(seed):
    rng = np.random.default_rng(seed)
    case = KINDS[seed % len(KINDS)](rng, FORMATS[seed % len(FORMATS)])
    text = case.export()
    assert schedules.check(text), text
    assert schedules.check(schedules.strict(text))
    with schedules.using(text):
        again = case.export()
        case.verify()
    uncounted = (re.sub("positions .*", "", each) for each in (text, again))
    assert len(set(uncounted)) == 1


def test_a_sum_to_one_number_passes():
    text = schedules.export(ust.sum, ust.asarray(np.ones((50, 30)), format="csr"))
    assert "nest " in text and schedules.check(text), text


def test_a_plan_generates_what_its_schedule_says(operands):
    plan, head = ust.plan(ust.matmul, *operands), described(*operands)
    choices = "arithmetic strict | tasks one | for i | for k: steps 1x4, 1x1 | for j"
    plan.schedule = edit(head, choices)
    assert choices_of(plan.schedule) == choices.split(" | ")
    assert "fmul <4 x float>" in plan.source and "llvm.fma" not in plan.source
    assert "for k: steps 1x4" in repr(plan)
    assert choices_of(schedules.export(plan, *operands)) == choices.split(" | ")
    np.testing.assert_array_equal(plan(*operands), sequential(*operands))
    if host().fma:
        plan.schedule = edit(head, choices.replace("strict", "fma"))
        assert "llvm.fma" in plan.source
        assert (plan(*operands) != sequential(*operands)).any()
    with pytest.raises(ValueError, match="none of this plan's nests"):
        plan.schedule = ust.plan(ust.matmul, operands[0], operands[1][:, 0]).schedule


@pytest.mark.parametrize("columns", [(), (24,)])
@pytest.mark.parametrize("format", ["csr", "csc", "coo", "bsr(2, 2)", "ell", "dia", PANELS])
def test_strict_gives_the_bits_of_the_sequential_loop(operands, format, columns, eager_threads):
    A, x = operands[0].convert(format), operands[1] if columns else operands[1][:, 0].copy()
    text = schedules.strict(schedules.export(ust.matmul, A, x))
    assert "arithmetic strict" in text
    with schedules.using(text):
        np.testing.assert_array_equal(A @ x, sequential(operands[0], x))


FREE = "arithmetic reassociate"
REFUSED = [
    ("csr", f"{FREE} | for j | for i | for k", "legality", "for j", "stored under"),
    ("csr", f"{FREE} | for i | for j", "legality", "nest", "do not cover `k`"),
    ("csr", f"{FREE} | for i | for j | for k: steps 1x8", "legality", "for k", "iterations over"),
    ("csr", f"{FREE} | for i | for j: steps 1x4 masked | for k", "race", "for j", "one output"),
    ("csr", f"{FREE} | for i | for k: steps 1x3 masked | for j", "legality", "for k", "power"),
    ("csr", f"{FREE} | for i: steps 2x1, 1x1 | for k | for j", "legality", "for i", "of its own"),
    ("csr", f"{FREE} | for k | for i | for j: steps 4x1 repeating", "legality", "for j", "again"),
    ("csr", f"{FREE} | for i | for k: extent 24 | for j", "legality", "for k", "summed"),
    ("csr", f"{FREE} | for i | for k | for j: runs 4", "legality", "for j", "runs"),
    ("csr", f"{FREE} | tasks share i | for i | for k | for j", "legality", "tasks", "own"),
    ("csc", f"{FREE} | tasks own j | for j | for i | for k", "race", "tasks", "same outputs"),
    ("coo", f"{FREE} | for k | for i: steps 1x4 masked | for j", "race", "for i", "twice"),
    ("csc", "arithmetic fma | tasks share j | for j | for i | for k", "arithmetic", "tasks", "sum"),
    (
        "csr",
        "arithmetic strict | for i | for k | for j: steps 2x1, 1x1; partial sums 2",
        "arithmetic",
        "for j",
        "reassociate",
    ),
    (
        "csr",
        f"{FREE} | for k: steps 1x4 masked | for i | for j: steps 1x4 masked",
        "legality",
        "for j",
        "only one loop",
    ),
]


@pytest.mark.parametrize(("format", "choices", "kind", "line", "words"), REFUSED)
def test_a_refusal_names_the_line_and_the_reason(operands, format, choices, kind, line, words):
    text = edit(described(operands[0].convert(format), operands[1]), choices)
    assert_refused(text, kind, line, words)
    with pytest.raises(schedules.Refused, match=r"line \d+"):
        schedules.use(text)


@pytest.mark.parametrize(
    ("format", "choices", "kind", "line"),
    [
        ("csc", "group 1 | for j: spread x | for i | for k", "race", "for j"),
        ("csc", "group 4 | for k: steps 1x4 masked | for j | for i", "barrier", "group"),
        (
            "csr",
            "group 64 | for k | for i: spread x | for j: steps 1x64 masked",
            "barrier",
            "group",
        ),
        ("csr", "group 1 | for k: spread x | for i: spread x | for j", "legality", "for i"),
        ("csr", "group 128: tile product | for k | for i | for j", "legality", "group"),
    ],
)
def test_refusals_for_a_gpu(operands, format, choices, kind, line):
    head = described(operands[0].convert(format), operands[1], target="sm_90")
    assert_refused(edit(head, f"{FREE} | {choices}"), kind, line, "")


@pytest.mark.parametrize("format", [*FORMATS, "bsr(16, 16)"])
def test_the_planners_schedules_for_a_gpu_pass(format):
    rng = np.random.default_rng(0)
    A = sparse(rng, ragged(rng), format)
    for shape in (A.shape[1:], (A.shape[1], 40)):
        text = ust.plan(ust.matmul, A, np.ones(shape, np.float32), target="sm_90").schedule
        assert "target sm_90" in text and schedules.check(text), text
        assert schedules.check(schedules.strict(text))


@pytest.mark.parametrize(
    ("format", "choices", "kind"),
    [
        ("csr", "for k | for i | for j: steps 4x1 repeating", "equivalence"),
        ("csr", "for i | for k | for j: steps 3x1, 1x1 | tasks share i", "bounds"),
        ("csr", "for i | for j: steps 1x4 masked | for k", "legality"),
        ("csc", "tasks own j | for k | for j | for i", "race"),
        ("coo", "for k | for i: steps 1x4 masked | for j", "race"),
    ],
)
def test_simulation_finds_faults_without_the_rules(operands, format, choices, kind, monkeypatch):
    monkeypatch.setattr(rules, "faults", lambda *_: [])
    text = edit(described(operands[0].convert(format), operands[1]), f"{FREE} | {choices}")
    assert [each.kind for each in schedules.check(text).refusals] == [kind]


def test_checking_and_ranking_run_no_native_code(operands, monkeypatch):
    A, x = operands
    texts = [ust.plan(ust.matmul, A.convert(f), x).schedule for f in ("delta(3)", "ell", "csr")]
    checking._simulated.cache_clear()
    ust.cache.clear()
    monkeypatch.setattr(jit, "load", None)
    assert all(map(schedules.check, texts))
    assert len(schedules.rank(texts)) == 3


def test_rank_prefers_lanes_and_skips_the_refused(operands):
    head = described(*operands)
    texts = [
        edit(head, "arithmetic strict | for k | for i | for j"),
        edit(head, "arithmetic strict | for j | for i | for k: steps 1x8 masked"),
        edit(head, "arithmetic strict | for i | for k: steps 3x8 masked, 1x8 masked | for j"),
        "nonsense",
        edit(head, "arithmetic strict | for i | for k: steps 1x2 masked | for j"),
    ]
    assert [each.number for each in schedules.rank(texts, 9)] == [2, 4, 0]
    assert [each.text for each in schedules.rank(texts, 1)] == [texts[2]]


def test_every_tier_stands_beside_the_roofline(operands):
    A, x = operands
    text = schedules.export(ust.matmul, A, x)
    found = [schedules.measure(text, tier) for tier in ("estimate", "short")]
    found.append(schedules.measure(text, "full", call=lambda: A @ x))
    found.append(schedules.measure(text, "full", operands={"A": A, "x": x}))
    for each in found:
        assert each.flops == pytest.approx(2 * A.nse * 24, rel=0.15)
        assert each.nbytes == pytest.approx(A.nbytes + x.nbytes + (A @ x).nbytes, rel=0.15)
        assert min(each.seconds, each.floor) > 0 and "of the roofline" in str(each)
    with pytest.raises(ValueError, match="another type, shape or layout"):
        schedules.measure(text, "full", operands={"x": x[:-1]})
    with pytest.raises(ValueError, match="none of the schedule's nests"):
        schedules.measure(text, "full", call=lambda: A @ x[:, 0])
    with pytest.raises(ValueError, match="takes one of"):
        schedules.measure(text, "full")


@pytest.mark.parametrize(("kind", "format"), [(fused, "csr"), (sampled, "coo"), (product, "ell")])
def test_short_timings_stay_in_bounds(kind, format, guarded):
    text = kind(np.random.default_rng(1), format).export()
    assert schedules.measure(text).seconds > 0


def test_rows_can_be_fetched_ahead(operands, guarded):
    choices = "arithmetic strict | tasks one | for i | for k | for j: fetch rows 64"
    with schedules.using(edit(described(*operands), choices)):
        assert choices_of(schedules.export(ust.matmul, *operands)) == choices.split(" | ")
        np.testing.assert_array_equal(ust.matmul(*operands), sequential(*operands))


def test_a_schedule_serves_its_sizes_or_any(operands):
    A, x = operands
    text = edit(described(A, x), "arithmetic strict | tasks one | for k | for i | for j")
    narrow = x[:, :9].copy()
    with schedules.using(text):
        assert "for k\n" not in schedules.export(ust.matmul, A, narrow)
    with schedules.using(text.replace("these sizes", "any size")):
        assert "for k\n" in schedules.export(ust.matmul, A, narrow)
        np.testing.assert_array_equal(A @ narrow, sequential(A, narrow))
    assert "for k\n" not in schedules.export(ust.matmul, A, x)


def test_a_superoptimized_function_takes_its_schedule_back(operands):
    A, x = operands
    w = random_values(np.random.default_rng(0), (24, 20), "float32")
    g = ust.superoptimize(lambda A, x, w: ust.relu(A @ x) * 2 + 1)
    text = schedules.strict(schedules.export(g, A, x, w))
    with schedules.using(text):
        assert "fma" not in schedules.export(g, A, x, w)
        np.testing.assert_allclose(g(A, x, w), np.maximum(sequential(A, x), 0) * 2 + 1, 1e-6)


def test_the_tiles_of_a_fusion_can_be_edited():
    case = fused(np.random.default_rng(0), "csr")
    with schedules.using(case.export().replace("tiles i=16", "tiles i=7")):
        assert "tiles i=7" in case.export()
        case.verify()


def test_an_injected_model_takes_a_schedule():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    model, x = torch.nn.Sequential(torch.nn.Linear(256, 192)).eval(), torch.randn(16, 256)
    ust.torch.prune(model, amount=0.97)
    weight, bias = (each.detach().numpy().copy() for each in (model[0].weight, model[0].bias))
    ust.torch.inject(model, (x,), format="csr")
    expected = sequential(ust.asarray(weight, format="csr"), x.numpy().T).T + bias
    with torch.no_grad():
        assert not host().fma or (model(x).numpy() != expected).any()
        schedules.use(schedules.strict(schedules.export(model, x)))
        np.testing.assert_array_equal(model(x).numpy(), expected)
        np.testing.assert_array_equal(model(x[:11]).numpy(), expected[:11])


def test_steps_without_a_schedule_are_listed(operands):
    text = schedules.export(ust.matmul, operands[0], operands[0].T)
    assert "# Not editable" in text and schedules.check(text)


PRODUCT = """
import numpy as np, ust
A, x = ust.asarray(np.eye(9), format="csr"), np.ones((9, 7))
print(ust.schedules.export(ust.matmul, A, x))
"""


def test_a_kept_schedule_reaches_later_processes(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("UST_CACHE_DIR", str(tmp_path))
    A, x = ust.asarray(np.eye(9), format="csr"), np.ones((9, 7))
    loops = "arithmetic strict | tasks one | for i | for j | for k: steps 3x1, 1x1"
    schedules.use(edit(described(A, x), loops), keep=True)
    assert "steps 3x1" in script(PRODUCT)
    (file,) = tmp_path.glob("schedules/*")
    file.write_text(file.read_text().replace("for j", "for j: steps 4x1 repeating"))
    schedules.reset()
    np.testing.assert_array_equal(A @ x, x)
    assert "is ignored" in caplog.text
    schedules.reset(kept=True)
    assert not file.exists()
