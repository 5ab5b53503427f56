"""How long an outside optimiser waits: `python benchmarks/schedules.py`.

Every timed text is new to the process, and the kernel cache starts empty.
"""

import itertools
import re
import statistics
import time

import numpy as np
import scipy.sparse
from report import markdown_table
from tuning import nothing_remembered

import ust
from ust import schedules
from ust.timing import format_seconds

EDITS = 7


def programs():
    rng = np.random.default_rng(0)

    def dense(*shape):
        return rng.standard_normal(shape, np.float32)

    def gated(x, gate, up, down):
        return (ust.silu(x @ gate) * (x @ up)) @ down

    def attention(mask, q, k, v):
        return ust.softmax(q @ k.T, axis=-1, mask=mask) @ v

    graph = scipy.sparse.random_array((8000, 8000), density=0.003, rng=rng, dtype=np.float32)
    A, rows = ust.asarray(graph, format="csr"), [dense(8000, 64) for _ in range(3)]
    weights = dense(64, 256), dense(64, 256), dense(256, 64)
    yield "Gated MLP", gated, (dense(256, 64), *weights)
    yield "Sparse attention", attention, (A, *rows)
    yield "Graph layer", lambda A, x, w: ust.relu(A @ x) @ w, (A, rows[0], dense(64, 64))


def variants(text, nests):
    """The text with so many nests edited, so that their kernels are new but of the same size."""
    for number in itertools.count(1):
        head, *parts = re.split(r"(?m)^(?= *nest )", text)
        edited = [with_prefetch(part, 64 * number + nests) for part in parts[:nests]]
        yield "".join([head, *edited, *parts[nests:]])


def with_prefetch(nest, distance):
    lines = nest.splitlines(keepends=True)
    loops = [n for n, line in enumerate(lines) if line.split()[:1] == ["for"]]
    at = loops[0]
    if "compressed" in nest:  # the loop over entries, which is the one after their rows
        entries = re.search(r"\bA\[\w+, (\w+)\]", nest)[1]
        at = next(n for n in loops if re.match(rf" *for {entries}\b", lines[n]))
    line = re.sub(r"[:;] prefetch \d+", "", lines[at].rstrip())
    lines[at] = f"{line}{';' if ':' in line else ':'} prefetch {distance}\n"
    return "".join(lines)


def seconds(action, texts):
    times = []
    for text in itertools.islice(texts, EDITS):
        start = time.perf_counter()
        action(text)
        times.append(time.perf_counter() - start)
    return f"{format_seconds(statistics.median(times))} ({format_seconds(max(times))})"


def passing(text):
    verdict = schedules.check(text)
    assert verdict, f"{verdict}\n{text}"


def main():
    rows = []
    for name, function, operands in programs():
        text = schedules.export(ust.superoptimize(function), *operands)
        nests = len(re.findall(r"(?m)^ *nest ", text))
        schedules.measure(text)  # which makes operands, and measures the roofline
        one, every = variants(text, 1), variants(text, nests + 1)
        times = seconds(passing, one), seconds(passing, every), seconds(schedules.measure, one)
        rows.append([name, f"{nests} in {text.count('fusion ')}", *times])
    header = ["Program", "Nests, in fusions", "Check, one nest edited", "Check, all edited"]
    print(markdown_table([*header, "Edit, check, compile, short timing"], rows))
    print("\nMedians, with the worst in brackets. The targets are 100 ms and 1 s.")


if __name__ == "__main__":
    with nothing_remembered():
        main()
