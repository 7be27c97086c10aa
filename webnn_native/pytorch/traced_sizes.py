"""Whether an export holds at sizes other than its example's.

PyTorch traces one path through `forward`, and notes what that path assumes of the sizes. Its ONNX exporter drops those
notes. Most are harmless, as that of a tensor being contiguous, so the module and its trace run where each fails.
"""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import sympy
import torch
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from ..errors import NotSupportedError

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_Sizes = Mapping[Any, int]  # By PyTorch's symbol.

_LARGEST_SIZE = 1024
_MOST_ELEMENTS = 1 << 22  # Of an input that a trial makes larger.
_TOLERANCE = 1e-3  # Of an output's largest value.


class SizeLimit(NamedTuple):
    input: int  # Its place among the tensors that are inputs.
    axis: int
    size: int
    is_upper: bool


class TracedSizes:
    def __init__(self, program: torch.export.ExportedProgram, arguments: Arguments, dynamic_shapes: Any) -> None:
        self._program, self._arguments = program, arguments
        names = program.graph_signature.input_specs
        traced = {node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")}
        self._names = [spec.arg.name for spec in names if spec.kind == InputKind.USER_INPUT]
        sizes = {
            (index, axis): size.node
            for index, name in enumerate(self._names)
            for axis, size in enumerate(getattr(traced.get(name), "shape", ()))
            if isinstance(size, torch.SymInt)
        }
        self._example = {size.expr: int(size.hint) for size in sizes.values() if size.expr.is_Symbol}
        self._axes = {place: size.expr for place, size in sizes.items() if size.expr.free_symbols <= {*self._example}}
        dims = pytree.tree_leaves(dynamic_shapes)
        self._least, self._most = ([getattr(dim, end, None) for dim in dims] for end in ("min", "max"))
        self._assumptions = self._find_assumptions(next(iter(sizes.values())).shape_env) if sizes else []

    def wider_example(self) -> Arguments | None:
        """With 2 for each dynamic size of 1, if the trace took one of them to be always 1."""
        sizes = {symbol: 2 for symbol, size in self._example.items() if size == 1}
        return self._resized(sizes) if sizes and any(self._breaks(a, sizes) for a in self._assumptions) else None

    def check(self, module: torch.nn.Module) -> None:
        for sizes in self._trials():
            # What differs on the example too, as with dropout, is not a matter of sizes.
            if self._differs(module, sizes) and not self._differs(module, {}):
                symbol, size = next(iter(sizes.items()))
                index, axis = self._place_of(symbol)
                example = self._example[symbol]
                limit = f"min={size + 1}" if size < example else f"max={size - 1}"
                raise NotSupportedError(
                    f"{type(module).__name__} takes another path when axis {axis} of {self._names[index]!r} has the "
                    f"size {size} than for the example's {example}, and PyTorch exports only one. Load it once for "
                    f'each path, with that axis fixed or limited, as by torch.export.Dim("size", {limit})'
                )

    def limits(self, module: torch.nn.Module) -> Iterator[SizeLimit]:
        """The ends of the traced ranges beyond which no trial speaks for the export."""
        leaves = pytree.tree_leaves(self._arguments)
        for symbol, bounds in self._program.range_constraints.items():
            if symbol not in self._example:
                continue
            index, axis = self._place_of(symbol)
            place = sum(isinstance(leaf, torch.Tensor) for leaf in leaves[:index])
            least, most = bounds.lower, bounds.upper
            # A least size of 2 is mostly given only because PyTorch asks for it.
            if least in self._least and (least > 2 or (least == 2 and self._differs(module, {symbol: 1}))):
                yield SizeLimit(place, axis, int(least), is_upper=False)
            if most.is_Integer and (
                most in self._most or most >= _LARGEST_SIZE or self._resized({symbol: int(most) + 1}) is None
            ):
                yield SizeLimit(place, axis, int(most), is_upper=True)

    def _place_of(self, symbol: Any) -> tuple[int, int]:
        return next(place for place, found in self._axes.items() if found == symbol)

    def _find_assumptions(self, shape_env: Any) -> list[Any]:
        """Without the limits that the user gave."""
        deferred = (check for checks in shape_env.deferred_runtime_asserts.values() for check in checks)
        found = [shape_env.replace(check.expr) for check in (*shape_env.guards, *deferred)]
        for symbol, bounds in self._program.range_constraints.items():
            found += [symbol >= bounds.lower] if bounds.lower.is_Integer and bounds.lower not in self._least else []
            found += [symbol <= bounds.upper] if bounds.upper.is_Integer and bounds.upper not in self._most else []
        return found

    def _trials(self) -> Iterator[_Sizes]:
        """For each assumption, the nearest size on either side of the example at which it fails."""
        tried = []
        for assumption in self._assumptions:
            for symbol in sorted(assumption.free_symbols & self._example.keys(), key=str):
                example = self._example[symbol]
                # Two inputs may need equal sizes without PyTorch knowing it.
                alike = [symbol, *(other for other, size in self._example.items() if size == example)]
                near = {1, 2, *(int(abs(n)) for n in assumption.atoms(sympy.Integer)), example}
                near = {size + step for size in near for step in (-1, 0, 1)}
                below = sorted((size for size in near if 0 < size < example), reverse=True)
                above = sorted(size for size in near if example < size <= _LARGEST_SIZE)
                for group, side in ((group, side) for group in ([symbol], alike) for side in (below, above)):
                    trials = (dict.fromkeys(group, size) for size in side)
                    sizes = next((sizes for sizes in trials if self._breaks(assumption, sizes)), None)
                    if sizes and sizes not in tried:
                        tried.append(sizes)
                        yield sizes

    def _breaks(self, assumption: Any, sizes: _Sizes) -> bool:
        with contextlib.suppress(ZeroDivisionError):
            return assumption.subs({**self._example, **sizes}) == sympy.false
        return True

    def _resized(self, sizes: _Sizes) -> Arguments | None:
        """The example, cut or repeated. None if that is too large."""
        leaves, structure = pytree.tree_flatten(self._arguments)
        for (index, axis), dimension in self._axes.items():
            tensor, size = leaves[index], int(dimension.subs({**self._example, **sizes}))
            held = tensor.shape[axis]
            if size < 0 or (size > held and not 0 < tensor.numel() * size <= _MOST_ELEMENTS * held):
                return None
            leaves[index] = tensor.index_select(axis, torch.arange(size, device=tensor.device) % max(held, 1))
        return pytree.tree_unflatten(leaves, structure)

    def _differs(self, module: torch.nn.Module, sizes: _Sizes) -> bool:
        if (arguments := self._resized(sizes)) is None:
            return False
        given, weights = iter(pytree.tree_leaves(arguments)), {**self._program.state_dict, **self._program.constants}
        specs = self._program.graph_signature.input_specs
        flat = [next(given) if spec.kind == InputKind.USER_INPUT else weights[spec.target] for spec in specs]
        try:
            with torch.random.fork_rng([]), warnings.catch_warnings(action="ignore"):
                traced = self._program.graph_module(*flat)
                eager = module(*arguments[0], **arguments[1])
        except Exception:  # The user's code refuses this size, or the model will. Neither is a wrong answer.
            return False
        found, expected = ([t for t in pytree.tree_leaves(r) if isinstance(t, torch.Tensor)] for r in (traced, eager))
        return len(found) != len(expected) or not all(map(_same_numbers, found, expected))


def _same_numbers(found: torch.Tensor, expected: torch.Tensor) -> bool:
    """Shapes may differ, since `squeeze()` also drops a batch of 1."""
    if found.numel() != expected.numel():
        return False
    found, expected = found.flatten(), expected.flatten()
    if not expected.is_floating_point():
        return bool((found == expected).all())
    finite = found.isfinite() & expected.isfinite()  # A mask that was cut may hide a whole row.
    tolerance = max(_TOLERANCE, 16 * torch.finfo(expected.dtype).eps)
    return not finite.any() or bool((found - expected)[finite].abs().max() <= tolerance * expected[finite].abs().max())
