"""Integer operators that wrap in WebNN, where Core AI's saturate or stop the process."""

from ...ir.data_types import FLOATS, INTEGER_RANGE, STORAGE
from ...ir.graph import Value
from ...passes.analysis import ranges
from .barriers import after_cast
from .emitter import Emitter, Lowering
from .library import Tensor, ai


def _cast(e: Emitter, input: Value, data_type: str) -> Tensor:
    source, target = STORAGE[input.data_type].name, STORAGE[data_type].name
    if source in FLOATS or target in FLOATS or e.range_of(input).within(ranges.of_type(target)):
        x = e[input] if (source in FLOATS and target in FLOATS) else after_cast(e[input])
        return e[input] if source == target else ai.cast(x, getattr(ai, target))
    return _wrapped(e, e[input], source, target)


def _wrapped(e: Emitter, x: Tensor, source: str, target: str) -> Tensor:
    """All but the target's top bit fit either type. That one is then added as the number that it stands for."""
    lowest, highest = INTEGER_RANGE[target]
    if STORAGE[source].itemsize < STORAGE[target].itemsize:
        source = target.removeprefix("u")
        x = ai.cast(x, getattr(ai, source))
    top = 1 << 8 * STORAGE[target].itemsize - 1
    low_bits = ai.broadcasting_bitwise_and(x, e.constant(top - 1, source))
    top_bit = ai.broadcasting_bitwise_and(x, e.constant(top if top <= INTEGER_RANGE[source][1] else -top, source))
    worth = ai.broadcasting_where(
        ai.broadcasting_not_equal(top_bit, e.constant(0, source)),
        e.constant(lowest or highest // 2 + 1, target),
        e.constant(0, target),
    )
    return ai.broadcasting_add(ai.cast(low_bits, getattr(ai, target)), worth)


def _cumulative_sum(e: Emitter, input: Value, axis: int, exclusive: bool, reversed: bool) -> Tensor:
    def scan(x: Tensor) -> Tensor:
        return ai.scan(x, e.constant(axis, "uint32"), reversed)

    x, data_type, size = e[input], input.data_type, input.shape[axis]
    if exclusive:  # Subtracting each term from its total would lose digits, so the terms move along by one.
        padding = [0] * 2 * input.rank
        padding[2 * axis + reversed] = 1
        padded = ai.pad(x, e.constant(padding, "uint32"), e.constant(0, data_type))
        longer = [*input.shape[:axis], size + 1, *input.shape[axis + 1 :]]
        x = e.part(padded, longer, axis, int(reversed), size + reversed)
    if data_type in FLOATS:
        return scan(x)
    if data_type == "int32":
        return _wrapped(e, scan(ai.cast(x, ai.int64)), "int64", "int32")
    # A total that overflows stops the process. Those of the two halves cannot.
    unit = e.constant(2**32, "int64")
    low = ai.broadcasting_bitwise_and(x, e.constant(2**32 - 1, "int64"))
    high = ai.broadcasting_divide(ai.broadcasting_sub(x, low), unit)
    return ai.broadcasting_add(ai.broadcasting_mul(scan(high), unit), scan(low))


LOWERINGS: dict[str, Lowering] = {"cast": _cast, "cumulative_sum": _cumulative_sum}
