"""NumPy's operations, each defined once, on symbols that stand for arrays."""
