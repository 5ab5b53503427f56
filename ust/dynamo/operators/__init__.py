"""ATen's operators on values. A rule raises NotImplementedError for a case that torch should keep.

A rule takes the recorder, torch's description of the result, and the operator's arguments.
"""

from . import pointwise, products, reductions  # noqa: F401 (they fill the tables)
from .rules import RULES, VIEWS, Rule
from .views import Pieces

__all__ = ["RULES", "VIEWS", "Pieces", "Rule"]
