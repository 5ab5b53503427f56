"""A level type of one's own: run-length coding, which stores one coordinate for each unbroken run.

Finite-element and banded matrices have long runs, so their indices shrink to about a bit an entry.
"""

import numpy as np

import ust
from ust.levels import (
    Coded,
    Cursor,
    Layout,
    Slot,
    check_length,
    check_offsets,
    module_of,
    narrow,
    offsets,
)


class RunLength(Coded, name="run_length"):
    """`heads` has a bit for each position, set where a run starts. Parent `p`'s first run is
    `runs[p]`, and the n-th of its entries has coordinate `n + crd[run]`.
    """

    arrays = ("pos", "runs", "heads", "crd")

    def cursor(self, code, view, parent, lanes):
        start = view.pos[parent]
        previous = code.variable("previous", view.runs[parent] - 1)

        def visit(view, position):  # one position, or a vector of them
            head = code.let("head", view.heads[position // 8] >> position % 8 & 1)
            run = code.let("run", code.let("before", previous) + code.running_sum(head))
            code.assign(previous, previous + code.total(head))
            return Slot(position, position - start + view.crd[run])

        return Cursor(start, view.pos[parent + 1], visit)

    def arrange(self, view, sizes):
        # Runs are not counted yet, so there is room for one at every position until `seal`.
        xp, pos = module_of(sizes), offsets(sizes)
        count = int(pos[-1])
        heads = xp.zeros(-(-count // 8) * 8, "uint8")
        crd = xp.zeros(len(heads), narrow(view))
        return Layout({"pos": pos, "runs": pos, "heads": heads, "crd": crd}, pos[:-1], count)

    def encode(self, code, view, parent, start, children):
        previous = code.variable("previous", view.origin - 1)
        for child in code.count("child", children.start, children.stop):
            n = child - children.start
            skipped = code.let("skipped", children.coordinate(child) - n)
            with code.when(skipped > previous):
                view.heads[start + n] = 1
                view.crd[start + n] = skipped
            code.assign(previous, skipped)
            yield child, start + n

    def seal(self, arrays):
        pos, heads = arrays["pos"], arrays["heads"]
        bits = heads.reshape(-1, 8)
        return {
            "pos": pos,
            "runs": offsets(heads)[pos],
            "heads": sum(bits[:, n] << n for n in range(8)),
            "crd": arrays["crd"][heads != 0],
        }

    def count(self, view, parents):
        count = check_offsets(view.pos, parents)
        check_length("crd", view.crd, check_offsets(view.runs, parents))
        check_length("heads", view.heads, -(-count // 8))
        positions = module_of(view.pos).arange(count)
        heads = view.heads[positions // 8].astype("int64") >> positions % 8 & 1
        firsts = view.pos[:-1][view.pos[:-1] < view.pos[1:]]
        if not heads[firsts].all() or (offsets(heads)[view.pos] != view.runs).any():
            raise ValueError("each parent must start a run, and `runs` must count those before it")
        return count


if __name__ == "__main__":
    rows, columns = np.indices((2000, 2000))
    band = np.where(abs(rows - columns) % 700 < 20, 1 + rows % 5, 0).astype(np.float32)
    x = np.arange(2000, dtype=np.float32) % 7

    for format in ("csr", "(i, j) -> (i: dense, j: run_length)"):
        A = ust.asarray(band, format=format)
        assert np.array_equal(A @ x, band @ x)
        print(f"{A.nbytes - A.val.nbytes:9,} bytes of indices in {A.format}")

    ust.testing.check_format(A.format)
    print("run_length passes check_format")
