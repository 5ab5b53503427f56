"""The snippets of the page on GPUs run, on a device or its stand-in."""

import numpy as np
from test_docs import ROOT, program


def test_snippets(gpu, capsys):
    page, names = ROOT / "docs/gpu.md", {}
    exec(compile(program(page), page, "exec"), names)
    expected = names["m"] @ names["x"].get()
    np.testing.assert_allclose(names["y"].get(), expected, rtol=1e-5)
    np.testing.assert_allclose(names["z"].get(), expected, rtol=1e-2)
    assert "__global__" in capsys.readouterr().out
