"""What a plain install holds, loads and says, without the extras."""

import tomllib
from pathlib import Path

from processes import script

ROOT = Path(__file__).parent.parent
WITHOUT_EXTRAS = """
    import sys
    sys.modules.update(dict.fromkeys(["torch", "cupy", "nvmath", "matplotlib", "safetensors"]))
    import numpy as np, ust
    A = ust.asarray(np.eye(3), "csr")
"""


def test_every_package_is_shipped():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    found = {
        ".".join([package, *source.parent.relative_to(ROOT / folder).parts])
        for package, folder in settings["package-dir"].items()
        for source in (ROOT / folder).rglob("*.py")
    }
    assert found == set(settings["packages"])
    assert "py.typed" in settings["package-data"]["ust"] and (ROOT / "ust/py.typed").exists()


def test_a_product_loads_nothing_heavy():
    steps = """
        import sys, numpy as np, ust
        ust.asarray(np.eye(3), "csr") @ np.ones(3)
        print(*{"torch", "sympy", "rich", "click", "matplotlib", "ml_dtypes"} & set(sys.modules))
    """
    assert script(steps) == ""


def test_a_missing_extra_names_its_install_command():
    steps = """
        for use in (A.to_torch, A.to_nvmath, A.to_cupy, A.draw, lambda: ust.torch):
            try:
                print(use())
            except ImportError as error:
                print(error)
    """
    messages = script(WITHOUT_EXTRAS, steps).splitlines()
    assert [each for each in messages if "pip install" not in each] == []
    assert len(messages) == 5
