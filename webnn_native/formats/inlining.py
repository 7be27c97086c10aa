"""The one rule for where a constant goes: inside the runtime's model, or bound from outside."""

from ..ir.weights import Weight

INLINE_BELOW_BYTES = 128


def goes_inline(weight: Weight, *, shapes_depend_on_it: bool) -> bool:
    """Runtimes infer shapes before they bind outside data, so what that inference reads is inline at any size."""
    return shapes_depend_on_it or weight.nbytes < INLINE_BELOW_BYTES
