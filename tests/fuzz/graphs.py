"""Random valid graphs, with data on which every backend has to agree."""

import contextlib
import math
from typing import NamedTuple

import numpy as np

from webnn_native.ir import dims
from webnn_native.ir.data_types import FLOATS, INTEGER_RANGE, STANDARD, STORAGE
from webnn_native.ir.graph import Graph
from webnn_native.ops import Builder
from webnn_native.passes.optimize.dead_code import prune
from webnn_native.passes.specialize import specialize

from . import calls, patterns
from .oracle import Estimate, Unspecified, estimate, estimate_graph

MAX_ELEMENTS = 6000
_FLOAT_EXTREMES = {
    "float32": [0, -0.0, 1e-30, -1e-30, 1e-7, 88, -88, 104, -104, 2**24, 1e10, -1e10, 1e30, -1e30, 3.4e38, -3.4e38],
    "float16": [0, -0.0, 6.2e-5, -6.2e-5, 11, -11, 255, -300, 2048, 65504, -65504],
}


def named_sizes(size):
    """Two names with different sizes, as a batch and a length have. A runtime may take one for the other."""
    return {"n": size, "k": size + 1}


class Case(NamedTuple):
    graph: Graph
    size: int  # Of the dimension "n", if the graph has it.
    fillers: dict  # For each input, a function from a shape to its data.

    def feeds(self, size):
        return {
            name: self.fillers[name](tuple(dims.evaluate(dim, named_sizes(size)) for dim in value.shape))
            for name, value in self.graph.inputs.items()
        }

    def with_number(self, size):
        """The graph as it would have been written for one size, and what it must give."""
        graph = specialize(self.graph, named_sizes(size))
        known = estimate_graph(graph, self.feeds(size))
        return graph, {name: known[value] for name, value in graph.outputs.items()}


def random_case(random, named=False):
    while True:
        maker = Maker(random, named)
        for _ in range(random.choice([1, 2, 3, 4, 6, 9])):
            step = random.choice(patterns.PATTERNS if random.random() < 0.3 else calls.CALLS)
            with contextlib.suppress(TypeError, Unspecified):
                step(maker)
        if maker._nodes:
            return maker.finish()


class Maker(Builder):
    """A builder that evaluates each node as it is added, and turns down those whose result is left open."""

    def __init__(self, random, named):
        super().__init__()
        self.random = random
        self.size = random.choice([2, 3, 5])
        self._named = named
        self._known = {}
        self._fillers = {}
        self._operands = []
        self._main_type = random.choice(["float32"] * 8 + ["float16", "int32", "int64", *STANDARD])
        self._extreme = random.random() < 0.3

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, *choices):
        return self.random.choice(choices)

    def between(self, lowest, highest):
        return self.random.randint(lowest, highest)

    def number(self, dim):
        return dims.evaluate(dim, named_sizes(self.size))

    def some_axes(self, rank):
        return self.random.sample(range(rank), self.between(0, rank))

    def some_shape(self, rank):
        sizes = (1, 1, 2, 2, 3) if rank > 4 else (1, 2, 3, 4, 5, 7, 8, 16, 17, 33)
        shape = [self.pick(*sizes) for _ in range(rank)]
        while math.prod(shape) > MAX_ELEMENTS // 5:
            shape[self.between(0, rank - 1)] = self.pick(1, 2, 3)
        if self._named and rank and self.chance(0.85):
            shape[self.pick(0, self.between(0, rank - 1))] = dims.named("n")
            if self.chance(0.35):
                shape[self.between(0, rank - 1)] = dims.named(self.pick("k", "k", "n"))
        return shape

    def some(self, types=STANDARD, ranks=range(9)):
        """An operand to work on: most often the last that was made, so that graphs are deep."""
        fitting = [x for x in self._operands if x.data_type in types and len(x.shape) in ranks]
        if fitting and self.chance(0.93):
            return fitting[-1] if self.chance(0.7) else self.pick(*fitting)
        data_type = self._main_type if self._main_type in types else self.pick(*types)
        rank = self.pick(*ranks, *[rank for rank in (2, 3, 4, 4, 4) if rank in ranks])
        self._operands.append(self.fresh(self.some_shape(rank), data_type, constant=0.04))
        return self._operands[-1]

    def beside(self, x, data_type=None):
        """An operand that broadcasts with `x`."""
        data_type = data_type or x.data_type
        twins = [y for y in self._operands if y.data_type == data_type and y.shape == x.shape]
        if twins and self.chance(0.3):
            return self.pick(*twins)
        if self.chance(0.25):
            number = self.pick(0, 1, 1, 2, 3, 6, -1, 0.5, -2)
            return self.reshape(self.constant(number, data_type), [1] * self.pick(0, 0, 1, min(len(x.shape) + 1, 8)))
        shape = [1 if self.chance(0.3) else 3 if size == 1 and self.chance(0.2) else size for size in x.shape]
        other = self.fresh(shape[self.pick(0, self.between(0, len(shape))) :], data_type)
        if self._named and self.chance(0.2):  # As exporters write it.
            return self.reshape(other, [1] * (len(shape) - len(other.shape)) + list(other.shape))
        return other

    def fresh(self, shape, data_type, fill=None, constant=0.6):
        """New data, as a constant or an input. `fill` takes a generator and a shape."""
        if math.prod(map(self.number, shape)) > MAX_ELEMENTS:
            raise Unspecified
        fill, seed = fill or self._some_fill(data_type), self.between(0, 2**16)

        def filler(sizes):
            with np.errstate(over="ignore"):
                return np.asarray(fill(np.random.default_rng(seed), sizes)).astype(STORAGE[data_type])

        data = filler(tuple(map(self.number, shape)))
        if self.chance(constant) and all(isinstance(size, int) for size in shape):
            return self.constant(data, data_type)
        name = f"x{len(self._inputs)}"
        operand = self.input(name, shape, data_type)
        self._fillers[name], self._known[operand._value] = filler, Estimate.exactly(data)
        return operand

    def finish(self):
        made = [value for node in self._nodes for value in node.outputs]
        read = {value for node in self._nodes for value in node.inputs}
        outputs = [value for value in made if value not in read or self.chance(0.08)]
        outputs += [self.pick(*outputs)] * self.chance(0.05)
        graph = prune(Graph(self._inputs, self._nodes, {f"y{index}": value for index, value in enumerate(outputs)}))
        return Case(graph, self.size, self._fillers)

    def _some_fill(self, data_type):
        extreme = self._extreme and self.chance(0.6)
        if data_type in FLOATS:
            spread = self.pick(1, 1, 1, 0.1, 5, 30)
            plain = self.pick(
                lambda rng, shape: rng.normal(0, spread, shape),
                lambda rng, shape: rng.normal(0, spread, shape),
                lambda rng, shape: rng.uniform(0.1, 3, shape),
                lambda rng, shape: -rng.uniform(0.1, 3, shape),
                lambda rng, shape: rng.integers(-8, 9, shape) / 2,
            )
            special = np.array(self.random.sample(_FLOAT_EXTREMES[data_type], 4))
        else:
            lowest, highest = INTEGER_RANGE[data_type]
            limit = self.pick(1, 4, 100, 100, highest if extreme or highest < 256 else 1000)
            storage = STORAGE[data_type]

            def plain(rng, shape):
                return rng.integers(max(lowest, -limit), min(highest, limit), shape, storage, endpoint=True)

            edges = (lowest, lowest + 1, -1, 0, 1, 2**24 + 1, 2**31, 2**32 - 1, 2**53, 2**53 + 1, highest - 1, highest)
            special = np.array([edge for edge in edges if lowest <= edge <= highest], storage)
        if not extreme:
            return plain
        return lambda rng, shape: np.where(rng.random(shape) < 0.4, rng.choice(special, shape), plain(rng, shape))

    def _add(self, node):
        if any(not 0 < math.prod(map(self.number, value.shape)) <= MAX_ELEMENTS for value in node.outputs):
            raise Unspecified
        if not all(condition.holds(named_sizes(self.size)) for condition in self._conditions):
            self._conditions = {c: origin for c, origin in self._conditions.items() if c.holds(named_sizes(self.size))}
            raise Unspecified
        numeric = node
        if node.dimension_names():
            numeric = type(node)(
                node.op, node.roles, node.inputs, self._with_numbers(node.options), node.outputs, node.origin
            )
        self._known.update(zip(node.outputs, estimate(numeric, self._known)))
        if any(value.weight is None for value in node.inputs):
            self._operands += map(self._operand, node.outputs)
        return super()._add(node)

    def _with_numbers(self, options):
        def fixed(option):
            if isinstance(option, tuple):
                return tuple(map(fixed, option))
            return self.number(option) if isinstance(option, dims.Expression) else option

        return {name: fixed(option) for name, option in options.items()}
