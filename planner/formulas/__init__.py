"""A formula as steps: the order of its sums, and the kind of loops for each."""
