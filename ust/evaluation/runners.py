"""Running each kind of step."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ust.codegen.cuda.tasks import for_each_task
from ust.codegen.expression import ORIGIN, Access, accesses
from ust.codegen.target import Cpu, Target
from ust.formats.dtypes import Array, accumulator_type
from ust.formats.storage import Storage
from ust.planner import overrides
from ust.planner.conversions import conversion
from ust.planner.conversions.routes import route_for
from ust.planner.formulas import steps
from ust.planner.formulas.appenders import Appender
from ust.planner.formulas.cpu_appenders import CpuAppender
from ust.planner.formulas.gpu_appenders import GpuAppender

from ..interop import Library, View
from .computing import Computing, revalued
from .operands import Held
from .runner import Explanation, Named, Runner, storage_of


class _Alias(Runner[steps.Alias]):
    def _names(self) -> tuple[str, list[str]]:
        return self.step.result.operand, [self.step.source.operand]

    def run(self, held: Named) -> Held:
        old, new = self.step.source.indices, self.step.result.indices
        source = held[self.step.source.operand]
        if old == new:
            return source
        if isinstance(source, View):
            return source.transposed([old.index(index) for index in new])
        array = source[(..., *(0 if d == ORIGIN else slice(None) for d in old))]
        names = [d for d in old if d != ORIGIN]
        while twice := next((index for index in names if names.count(index) > 1), None):
            first, second = [n for n, index in enumerate(names) if index == twice][:2]
            array = array.diagonal(0, first, second)
            names = [*(d for n, d in enumerate(names) if n not in (first, second)), twice]
        array = array.transpose([names.index(index) for index in new if index != ORIGIN])
        return array[(..., *(None if index == ORIGIN else slice(None) for index in new))]


class _Convert(Runner[steps.Convert]):
    def _names(self) -> tuple[str, list[str]]:
        return self.step.result, [self.step.source]

    def run(self, held: Named) -> Held:
        step, source = self.step, storage_of(held[self.step.source])
        result = conversion.convert(source, step.format, step.dtype, step.keeps_fill)
        return result.strided if step.format.is_strided else View.of(result, self.library, True)

    def explain(self, held: Named, target: Target) -> Explanation:
        step, on_gpu = self.step, not isinstance(target, Cpu)
        source = conversion.to_convert(storage_of(held[step.source]), step.dtype)
        passes = route_for(source, step.format.plain, on_gpu, step.keeps_fill)
        kernels = [kernel for each in passes for kernel in each.kernels]
        return [str(step)], [for_each_task(k, frozenset()) if on_gpu else k for k in kernels]


class _Unwrap(Runner[steps.Unwrap]):
    def _names(self) -> tuple[str, list[str]]:
        return self.step.result, [self.step.source]

    def run(self, held: Named) -> Held:
        return held[self.step.source].storage.val


class _Wrap(Runner[steps.Wrap]):
    def _names(self) -> tuple[str, list[str]]:
        return self.step.result, [self.step.values, self.step.pattern]

    def run(self, held: Named) -> Held:
        return revalued(held[self.step.pattern], held[self.step.values], self.library)


class _Multiply(Runner[steps.Multiply]):
    def _names(self) -> tuple[str, list[str]]:
        return self.step.result.operand, [self.step.left.operand, self.step.right.operand]

    def run(self, held: Named) -> Held:
        step = self.step
        result, left, right, dtype = step.result, step.left, step.right, step.dtype
        extents = {d: n for e in (left, right) for d, n in zip(e.indices, held[e.operand].shape)}
        shared = [index for index in left.indices if index in right.indices]
        batch = [index for index in shared if index in result.indices]
        summed = [index for index in shared if index not in batch]
        rows, columns = ([d for d in each.indices if d not in shared] for each in (left, right))

        def matrices(access: Access, *groups: list[Any]) -> Array:
            order = [access.indices.index(index) for group in groups for index in group]
            shape = [math.prod(extents[index] for index in group) for group in groups]
            array = held[access.operand].astype(accumulator_type(dtype), copy=False)
            return array.transpose(order).reshape(shape)

        with np.errstate(all="ignore"):
            product = matrices(left, batch, rows, summed) @ matrices(right, batch, summed, columns)
            found = [*batch, *rows, *columns]
            product = product.reshape([extents[index] for index in found]).astype(dtype, copy=False)
        return product.transpose([found.index(index) for index in result.indices])


class _Append(Runner[steps.Append]):
    def _names(self) -> tuple[str, list[str]]:
        step = self.step
        names = [each.operand for each in step.assignment.accesses[:-1]]
        for coordinate in step.placement.coordinates if step.placement else ():
            names += (each.operand for each in accesses(coordinate))
        return step.assignment.output.operand, list(dict.fromkeys(names))

    def run(self, held: Named) -> Held:
        storages, arrays = {}, []
        for name in self.reads:
            if isinstance(each := held[name], View):
                storages[name] = each.storage
                arrays += each.storage.arrays
            else:
                arrays.append(each)
        layouts = [(array.dtype, array.strides) for array in arrays]
        key = *layouts, *[each.inside for each in storages.values()]
        if (appender := self.programs.get(key, ())) is None:
            described = {name: storage_of(held[name]) for name in self.reads}
            appender = self._bind(described, self.library.device is None)
            self.programs.add(key, (), appender)
        return View.of(appender(storages, arrays), self.library, owned=True)

    def _bind(self, storages: Mapping[str, Storage], on_cpu: bool) -> Appender:
        return (CpuAppender if on_cpu else GpuAppender)(self.step, storages)

    def explain(self, held: Named, target: Target) -> Explanation:
        storages = {name: storage_of(held[name]) for name in self.reads}
        appender = self._bind(storages, isinstance(target, Cpu))
        return [str(appender.step)], appender.kernels


_RUNNERS: dict[type, type[Runner[Any]]] = {
    steps.Alias: _Alias,
    steps.Convert: _Convert,
    steps.Unwrap: _Unwrap,
    steps.Wrap: _Wrap,
    steps.Multiply: _Multiply,
    steps.Compute: Computing,
    steps.Append: _Append,
}


def runner_for(step: steps.Step, library: Library, deterministic: bool) -> Runner[Any]:
    overrides.adviser.mention(step)
    return _RUNNERS[type(step)](step, library, deterministic)
