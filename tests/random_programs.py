"""Random functions of a few matrices, each with a twin in dense NumPy."""

from types import SimpleNamespace

import numpy as np
import scipy.sparse

import ust


def _softmax(x, axis=-1, mask=None):
    taking_part = np.broadcast_to(True if mask is None else mask != 0, x.shape)
    peaks = x.max(axis, keepdims=True, where=taking_part, initial=-np.inf)
    weights = np.exp(x - peaks, where=taking_part, out=np.zeros(x.shape))
    return weights / np.maximum(weights.sum(axis, keepdims=True), 1)


NUMPY = SimpleNamespace(
    **{name: getattr(np, name) for name in ["sum", "mean", "max", "exp", "tanh", "sqrt", "where"]},
    relu=lambda x: np.maximum(x, 0),
    silu=lambda x: x / (1 + np.exp(-x)),
    softmax=_softmax,
)
UNARY = [
    lambda m, x: m.relu(x),
    lambda m, x: m.silu(x),
    lambda m, x: m.tanh(x),
    lambda m, x: m.exp(m.tanh(x)),
    lambda m, x: x**2,
    lambda m, x: -x * 0.3,
    lambda m, x: x + 1,
    lambda m, x: m.softmax(x),
    lambda m, x: x / m.sqrt(m.mean(x * x, axis=1, keepdims=True) + 0.5),
    lambda m, x: x - m.mean(x, axis=0, keepdims=True),
    lambda m, x: x * m.max(x, axis=1, keepdims=True),
]
BINARY = [
    lambda m, x, y: x + y,
    lambda m, x, y: x - y,
    lambda m, x, y: x * y,
    lambda m, x, y: x * y,
    lambda m, x, y: x / (y * y + 1),
    lambda m, x, y: m.where(x > 0.05, y, x),
]
ENDINGS = [
    lambda m, x: x,
    lambda m, x: x,
    lambda m, x: m.sum(x),
    lambda m, x: m.sum(x, axis=1),
    lambda m, x: m.sum(x, axis=0, keepdims=True),
]


class RandomProgram:
    def __init__(self, seed, dtype="float64", depth=3):
        self.random, self.dtype = np.random.default_rng(seed), dtype
        self.sides = [int(side) for side in self.random.integers(2, 24, 3)]
        self.arguments, self.made = [], {}
        shapes = [
            (self._pick(self.sides), self._pick(self.sides)) for _ in range(1 + seed % 3 // 2)
        ]
        self.results = [(self._pick(ENDINGS), self._matrix(shape, depth)) for shape in shapes]

    def __call__(self, *arguments, module=ust):
        return tuple(end(module, value(module, arguments)) for end, value in self.results)

    def expected(self):
        dense = [ust.asarray(each).to_numpy().astype(np.float64) for each in self.arguments]
        return self(*dense, module=NUMPY)

    def _pick(self, options):
        return options[self.random.integers(len(options))]

    def _operand(self, shape, sparse):
        if sparse:
            matrix = scipy.sparse.random_array(
                shape, density=0.3, dtype=self.dtype, rng=self.random
            )
            value = ust.asarray(matrix, format=self._pick(["csr"] * 4 + ["csc", "coo", "dcsr"]))
        else:
            value = self.random.uniform(-1, 1, shape).astype(self.dtype)
        self.arguments.append(value)
        place = len(self.arguments) - 1
        return lambda m, arguments: arguments[place]

    def _matrix(self, shape, depth):
        if shape in self.made and self.random.random() < 0.3:
            return self._pick(self.made[shape])
        made = self._new(shape, depth)
        self.made.setdefault(shape, []).append(made)
        return made

    def _new(self, shape, depth):
        kinds = ["product"] * 4 + ["binary"] * 3 + ["unary"] * 2 + ["turned", "scaled", "masked"]
        kind = self._pick(kinds) if depth else "operand"
        if kind == "operand":
            return self._operand(shape, sparse=self.random.random() < 0.3)
        if kind == "product":
            inner = self._pick(self.sides)
            x, y = (
                self._matrix(each, depth - 1) for each in ((shape[0], inner), (inner, shape[1]))
            )
            return lambda m, given: x(m, given) @ y(m, given)
        x = self._matrix(shape[::-1] if kind == "turned" else shape, depth - 1)
        if kind == "turned":
            return lambda m, given: x(m, given).T
        if kind == "scaled":
            y = self._operand(self._pick([(shape[0], 1), shape[1:]]), sparse=False)
            return lambda m, given: x(m, given) * y(m, given)
        if kind == "masked":
            y, is_softmax = self._operand(shape, sparse=True), self.random.random() < 0.5
            if is_softmax:
                return lambda m, given: m.softmax(x(m, given), mask=y(m, given))
            return lambda m, given: y(m, given) * x(m, given)
        if kind == "unary":
            return lambda m, given, f=self._pick(UNARY): f(m, x(m, given))  # noqa: B008
        y, f = self._matrix(shape, self.random.integers(depth)), self._pick(BINARY)
        return lambda m, given: f(m, x(m, given), y(m, given))
