"""Random edits: whatever `check` accepts is right, and whatever cannot be read is refused."""

import os
import re
from collections import Counter

import numpy as np
import pytest
from schedule_cases import FORMATS, KINDS, contracted, fused, mutated, product, reduced, sampled
from support import pick

import ust
from ust import schedules
from ust.codegen.cpu import jit
from ust.schedules import reading

pytestmark = pytest.mark.usefixtures("fresh_schedules")


def walk(rng, case, edits):
    """Each accepted edit is run, and edited further."""
    text = re.sub("arithmetic (fma|strict)", "arithmetic reassociate", case.export())
    seen, outcomes = [reading.read(text)], Counter()
    for _ in range(edits):
        mutant = mutated(rng, text)
        if not schedules.check(mutant):
            outcomes["refused"] += 1
        elif (document := reading.read(mutant)) not in seen:
            seen.append(document)
            with schedules.using(text := mutant):
                running = reading.read(case.export())
                assert [x.choices for x in running.entries] == [x.choices for x in document.entries]
                case.verify()
            outcomes["accepted"] += 1
    return outcomes


@pytest.mark.parametrize("memory", ["plain", "guarded"])
def test_accepted_mutants_compute_the_right_answer(memory, seeds, eager_threads, request):
    if memory == "guarded":
        request.getfixturevalue("guarded")
    outcomes = Counter()
    for seed in range(seeds):
        rng = np.random.default_rng([seed, memory == "guarded"])
        case = KINDS[seed % len(KINDS)](rng, pick(rng, FORMATS))
        outcomes += walk(rng, case, 20)
    assert min(outcomes["accepted"], outcomes["refused"]) >= 1.5 * seeds, outcomes


def test_accepted_mutants_for_a_gpu(gpu, interpreted, seeds):
    outcomes = Counter()
    for seed in range(seeds // 3):
        rng = np.random.default_rng(seed)
        case = [product, reduced, sampled, reduced][seed % 4](rng, FORMATS[seed % 6], device="cuda")
        outcomes += walk(rng, case, 20)
    assert min(outcomes["accepted"], outcomes["refused"]) >= seeds // 2, outcomes


@pytest.fixture
def seeds():
    return max(12, int(os.environ.get("UST_TEST_SEEDS", 0)))


@pytest.fixture(scope="module")
def texts():
    rng = np.random.default_rng(0)
    cases = product(rng, "bsr(4, 2)"), sampled(rng, "coo"), fused(rng, "csr"), contracted(rng, "")
    return [case.export() for case in cases]


WORDS = ["0", "1", "-1", "33", "9" * 30, "1e999", "x0", "i", "j", "k", "A", "sum", "end", "dense"]
WORDS += [*"()[]:;,=/%*#\n\0\x1b\ud800é", "nest", "for", "bool", "int8", "complex64", "slots of A"]


def garbled(rng, text):
    tokens = re.findall(r"\w+|\s+|.", text)
    for _ in range(pick(rng, [1, 1, 2, 4])):
        at = rng.integers(len(tokens))
        alike = [each for each in tokens if each[:1].isalpha() == tokens[at][:1].isalpha()]
        tokens[at] = pick(rng, ["", pick(rng, WORDS), pick(rng, alike), tokens[at] * 2])
    lines = "".join(tokens).split("\n")
    if rng.random() < 0.2:
        lines.insert(rng.integers(len(lines)), lines.pop(rng.integers(len(lines))))
    return "\n".join(lines)


def test_garbled_text_gets_a_verdict(texts, seeds):
    outcomes = Counter()
    for seed in range(100 * seeds):
        rng = np.random.default_rng(seed)
        text = garbled(rng, pick(rng, texts))
        verdict = schedules.check(text)
        for refusal in verdict.refusals:
            assert 1 <= refusal.line <= text.count("\n") + 1
            assert refusal.reason.isprintable() and len(refusal.reason) < 400
        if verdict:
            assert len(schedules.rank([text])) == 1
        outcomes[bool(verdict)] += 1
    assert outcomes[False] > outcomes[True] > 0


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("$", "#" * reading.MAX_TEXT, "characters, not"),
        ("for i", "for " + "i" * reading.MAX_LINE, "characters in a line"),
        ("for i", "for " + "(" * 500 + "i", "nest at most"),
        ("for i", "for i" + " / 1" * 500, "nest at most"),
        ("= sum", "= " + "neg(" * 500, "nest at most"),
        ("= sum", "= " + "1 + " * 500 + "sum", "nest at most"),
        ("= sum", "= " + "(" * 40 + "1" + (" + 1" * 40 + ")") * 40 + "* sum", "nest at most"),
        ("= sum", "= " + "(" * 5000, "words and signs"),
        ("for i", "for i: steps 33x1, 1x1", "copies must be"),
        ("for i", "for i: steps 1x128 masked", "lanes must be"),
        ("for i", "for i: steps " + "1x1, " * 8 + "1x1", "steps in a loop"),
        ("for i", "for i\n" * 20, "loops in a nest"),
        ("for i\nfor k", "for i: steps 32x1, 1x1\nfor k: steps 32x1, 1x1", "copies of the body"),
    ],
    ids=lambda each: each[:24],
)
def test_limits_are_refused_before_anything_is_generated(old, new, words, monkeypatch):
    plan = ust.plan(ust.matmul, ust.asarray(np.eye(3), format="csr"), np.ones((3, 5)))
    text = plan.schedule.partition("  arithmetic")[0] + "arithmetic strict\nfor i\nfor k\nfor j\n"
    monkeypatch.setattr("ust.schedules.checking.probes", None)
    refusals = schedules.check(re.sub(old, new, text, count=1)).refusals
    assert any(each.kind == "limit" and words in each.reason for each in refusals), refusals


def test_huge_blocks_are_refused_or_checked_in_small(texts):
    assert "least operands" in str(schedules.check(re.sub("([/%]) 4", rf"\1 {2**30}", texts[0])))
    panels = "(i, j) -> (j / 65536: dense, i: dense, j % 65536: compressed)"
    A = ust.asarray(np.eye(5), format=panels)
    assert schedules.check(ust.plan(ust.matmul, A, np.ones((5, 9))).schedule)


def test_another_version_is_refused(texts):
    assert "reads version 1, not 2" in str(schedules.check(texts[0].replace(" 1\n", " 2\n", 1)))


@pytest.mark.parametrize("names", [("smuggled_a", "smuggled_j"), ("alarm", "thread")])
def test_names_stay_text(names, monkeypatch):
    sources, load = [], jit.load
    monkeypatch.setattr(jit, "load", lambda *given: sources.append(given[1]) or load(*given))
    A, x = ust.asarray(np.eye(3), format="csr"), np.ones((3, 5))
    head = ust.plan(ust.matmul, A, x).schedule.partition("  arithmetic")[0]
    text = head + "arithmetic strict\ntasks one\nfor i\nfor k: steps 5x1, 1x1\nfor j\n"
    renamed = re.sub(r"\bj\b", names[1], re.sub(r"\bA\b", names[0], text))
    ust.cache.clear()
    schedules.measure(renamed)
    with schedules.using(renamed):
        np.testing.assert_array_equal(A @ x, x)
        assert "for k: steps 5x1" in schedules.export(ust.matmul, A, x)
    assert sources and not any("smuggled" in source for source in sources)
    for name in ('x"; call', "__import__('os')", "a.b"):
        assert not schedules.check(re.sub(r"\bA\b", name, text))
