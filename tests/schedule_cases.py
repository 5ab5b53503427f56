"""Calls with NumPy's answers, and random edits to the text of their schedules."""

import re
from typing import Any, NamedTuple

import numpy as np
from support import pick, random_values, restrided, scrambled

import ust
from ust.codegen.expression import Access, Apply, Assignment, Reduce, joined
from ust.evaluation.fused import Fused
from ust.planner.pipelines.fusion import Fusion

PANELS = "(i, j) -> (j / 8: dense, i: dense, j % 8: compressed)"
BITMAP = "(i, j) -> (i: dense, j / 16: dense, j % 16: bitmap)"
SLICED = "(i, j) -> (i: dense, j: sliced(4, 8))"
FORMATS = ["csr", "csc", "coo", "dcsr", "dia", "bsr(4, 2)", "ell", "delta(2)"]
FORMATS += [PANELS, BITMAP, SLICED, "scrambled"]
ROWS, DEPTH, COLUMNS = 45, 53, 37


class Case(NamedTuple):
    call: Any
    expected: np.ndarray

    def export(self):
        return ust.schedules.export(self.call)

    def verify(self):
        found = self.call()
        np.testing.assert_allclose(ust.asarray(found).to_numpy(), self.expected, 1e-5, 1e-6)


def ragged(rng, dtype="float32", shape=(ROWS, DEPTH)):
    """Empty, sparse and full rows, of which one outweighs the rest."""
    density = rng.choice([0, 0.04, 0.04, 0.15], (shape[0], 1))
    density[rng.integers(shape[0], size=2)] = 1
    return random_values(rng, shape, dtype, density)


def sparse(rng, dense, format, device="cpu"):
    tensor = scrambled(rng, dense) if format == "scrambled" else ust.asarray(dense).convert(format)
    return tensor.to(device)


def placed(array, device):
    return array if device == "cpu" else ust.asarray(array).to(device).to_cupy()


def product(rng, format, dtype="float32", device="cpu"):
    dense = ragged(rng, dtype)
    A, columns = sparse(rng, dense, format, device), pick(rng, [(), (COLUMNS,)])
    if rng.random() < 0.3:
        A, dense = A.T, dense.T
    x = restrided(rng, random_values(rng, (dense.shape[1], *columns), dtype))
    expected, x = dense @ x, placed(x, device)
    options = {} if device == "cpu" else {"backend": "generated"}
    if rng.random() < 0.75 or dtype == "bool":
        return Case(lambda: ust.matmul(A, x, **options), expected)
    old = random_values(rng, expected.shape, dtype)
    return Case(
        lambda: ust.matmul(A, x, placed(old.copy(), device), alpha=2, beta=3, **options),
        2 * expected + 3 * old,
    )


def sampled(rng, format, dtype="float32", device="cpu"):
    dense, depth = ragged(rng, dtype), pick(rng, [16, 21])
    U, V = (random_values(rng, (n, depth), dtype) for n in dense.shape)
    operands = sparse(rng, dense, format, device), placed(U, device), placed(V, device)
    return Case(lambda: ust.einsum("ij,ik,jk->ij", *operands), dense * (U @ V.T))


def reduced(rng, format, dtype="float32", device="cpu"):
    dense, axis = ragged(rng, dtype), pick(rng, [0, 1])
    A, name = sparse(rng, dense, format, device), pick(rng, ["sum", "max"])
    return Case(lambda: getattr(ust, name)(A, axis=axis), getattr(dense, name)(axis))


def scaled(rng, format, dtype="float32", device="cpu"):
    dense, row = ragged(rng, dtype), random_values(rng, (DEPTH,), dtype)
    A, factors = sparse(rng, dense, format, device), placed(row, device)
    return Case(lambda: A * factors, dense * row)


def contracted(rng, format, dtype="float32", device="cpu"):
    """Of dense operands, too small for BLAS."""
    a, b = (restrided(rng, random_values(rng, s, dtype)) for s in ((11, 19, 3), (19, 3, 21)))
    subscripts, operands = pick(rng, ["ijk,jkl->il", "ijk,jkl->ijl"]), (a, b)
    operands = [placed(each, device) for each in operands]
    return Case(lambda: ust.einsum(subscripts, *operands), np.einsum(subscripts, a, b))


def fused(rng, format, dtype="float32", device="cpu"):
    """`square(A @ x) @ w`, on a tile of rows at a time."""
    i, j, k, n = ust.dimensions("i j k n")
    dense, dtype = ragged(rng, dtype), np.dtype(dtype)
    x, w = (random_values(rng, shape, dtype) for shape in ((DEPTH, COLUMNS), (COLUMNS, 19)))
    hidden = Access("hidden", (i, k))
    total = Reduce(joined("mul", [Access("A", (i, j)), Access("x", (j, k))]), (j,))
    assignments = (
        Assignment(hidden, Apply("mul", (total, total)), dtype),
        Assignment(
            Access("out", (i, n)), Reduce(joined("mul", [hidden, Access("w", (k, n))]), (k,)), dtype
        ),
    )
    run = Fused([Fusion(assignments, ((i, 16),))], {"out": dtype}, {"A": "A"})
    format = "csr" if format in ("ell", SLICED) else format
    operands = {"A": sparse(rng, dense, format), "x": x, "w": w}
    return Case(lambda: run(operands)[0]["out"], (dense @ x) ** 2 @ w)


KINDS = [product, product, product, sampled, reduced, scaled, contracted, fused]


def mutated(rng, text):
    """One to three edits, each of which reads as a schedule might."""
    lines = text.splitlines()
    for _ in range(pick(rng, [1, 1, 2, 3])):
        if loops := [n for n, line in enumerate(lines) if line.split()[:1] == ["for"]]:
            edits = _GPU_EDITS if "target sm_" in text else _CPU_EDITS
            pick(rng, edits)(rng, lines, pick(rng, loops))
    return "\n".join(lines)


def _nest(lines, at):
    start = max(n for n in range(at) if lines[n].split()[:1] == ["nest"])
    return range(start, next((n for n in range(at, len(lines)) if not lines[n]), len(lines)))


def _find(lines, at, word):
    return [n for n in _nest(lines, at) if lines[n].split()[0] == word]


def _axis(line):
    return line.partition(":")[0].removeprefix("  ").strip().removeprefix("for ")


def _set(lines, at, word, clause):
    """Replace or add a clause of a line; or, with none, remove it."""
    head, _, rest = lines[at].partition(":")
    kept = [each.strip() for each in rest.split(";") if each and not each.strip().startswith(word)]
    clauses = "; ".join([*kept, *filter(None, [clause])])
    lines[at] = f"{head}: {clauses}" if clauses else head


def _toggle(lines, at, word, clause):
    _set(lines, at, word, None if word in lines[at] else clause)


def _restep(rng, lines, at):
    lanes, copies = pick(rng, [1, 1, 1, 2, 4, 8, 16, 32]), pick(rng, [1, 2, 2, 3, 4, 5])
    masked = " masked" * (lanes > 1)
    endings = [f"1x{lanes}{masked}", f"1x{lanes}{masked}", "1x1", f"1x{lanes}, 1x1"]
    endings += [f"1x{max(lanes // 2, 1)}, 1x1", "2x1 repeating"]
    first = f"{copies}x{lanes}{masked * pick(rng, [0, 1])}"
    _set(lines, at, "steps", f"steps {first}, {pick(rng, endings)}")


def _plain(rng, lines, at):
    lines[at] = lines[at].partition(":")[0]


def _swap(rng, lines, at):
    other = pick(rng, _find(lines, at, "for"))
    lines[at], lines[other] = lines[other], lines[at]


def _move_steps(rng, lines, at):
    other = pick(rng, _find(lines, at, "for"))
    (a, *ours), (b, *theirs) = (lines[n].partition(":") for n in (at, other))
    lines[at], lines[other] = a + "".join(theirs), b + "".join(ours)


def _option(rng, lines, at):
    options = {"partial sums": pick(rng, [2, 3, 4]), "runs": pick(rng, [1, 4, 16])}
    options |= {"preload": "", "jam": "", "interleave": "", "prefetch": 64, "fetch rows": 8}
    options |= {"extent": pick(rng, [3, 16, 19, 21, COLUMNS])}
    word = pick(rng, list(options))
    _toggle(lines, at, word, f"{word} {options[word]}".strip())


def _block(rng, lines, at):
    axis, size = _axis(lines[at]), pick(rng, [2, 4, 5, 16])
    if found := re.fullmatch(r"(\w+) [/%] \d+", axis):
        lines[at] = f"for {found[1]}"
        others = [n for n in _find(lines, at, "for") if _axis(lines[n]).startswith(f"{found[1]} ")]
        for n in others:
            lines[n] = "#"
    else:
        lines[at] = lines[at].replace(f"for {axis}", f"for ({axis}) % {size}")
        lines.insert(
            pick(rng, [n for n in _find(lines, at, "for") if n <= at]), f"for ({axis}) / {size}"
        )


def _divide(rng, lines, at):
    verb, axis = pick(rng, ["own", "own", "share", "filter"]), _axis(lines[at])
    for n in _find(lines, at, "tasks"):
        tasks = f"{verb} {axis}" + ": share long rows" * (rng.random() < 0.3)
        lines[n] = f"tasks {tasks if rng.random() < 0.9 else 'one'}"
    for n, line in enumerate(lines):
        lines[n] = re.sub(r"(tiles \w+)=\d+", rf"\1={pick(rng, [1, 2, 7, 32, 500])}", line)


def _temporary(rng, lines, at):
    accesses = re.findall(r"\w+\[[\w, ]*\](?!\()", lines[_nest(lines, at)[0]])
    flags = pick(rng, ["", ": for each thread", ": for each thread; unless aligned"])
    choices = ["stage", f"copy {pick(rng, accesses)}{flags}", f"contiguous {_axis(lines[at])}"]
    line = pick(rng, choices)
    if old := _find(lines, at, line.split()[0]):
        lines[old[0]] = pick(rng, ["#", line])
    else:
        lines.insert(at, line)


def _arithmetic(rng, lines, at):
    (n,) = _find(lines, at, "arithmetic")
    lines[n] = f"arithmetic {pick(rng, ['strict', 'fma', 'reassociate', 'reassociate, fma'])}"


def _regroup(rng, lines, at):
    (n,), group = _find(lines, at, "group"), pick(rng, [1, 2, 4, 32, 64, 128])
    lines[n] = re.sub(r"group \d+", f"group {group}", lines[n])
    for other in _find(lines, at, "for"):
        if "masked" in lines[other]:
            _set(lines, other, "steps", None)
    lanes = group * pick(rng, [1, 1, 2])
    _set(lines, at, "steps", f"steps 1x{lanes}" + " masked" * (lanes > 1))


def _respread(rng, lines, at):
    _toggle(lines, at, "spread", f"spread {pick(rng, 'xyz')}")


def _share(rng, lines, at):
    (n,), word = _find(lines, at, "group"), pick(rng, ["atomic", "atomic", "share"])
    _toggle(lines, n, word, word + " 16" * (word == "share"))


_EDITS = [_restep, _restep, _plain, _swap, _swap, _move_steps, _option, _block, _temporary]
_CPU_EDITS = [*_EDITS, _divide, _divide, _option, _arithmetic]
_GPU_EDITS = [*_EDITS, _regroup, _regroup, _respread, _respread, _share, _arithmetic]
