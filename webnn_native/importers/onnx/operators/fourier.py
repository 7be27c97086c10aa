"""Fourier transforms as matmuls with a constant basis, which is what an accelerator is fast at."""

import numpy as np

from ....ir import dims
from ....ir.data_types import Array
from ....ops import MLOperand
from ....passes.legalize.decompositions.movement import part
from ..node import Invalid, OnnxNode, Unsupported, lowers
from .elementwise import converted

# A basis takes the square of the length in memory and time. Past this, the host's fast transform wins.
MAX_LENGTH = 2048
_TRACE = 1e-12  # Far below the rounding of float32.


def _basis(length: int, bins: int, samples: int, parts: int, sign: int) -> Array:
    """`[samples, parts, bins, 2]`: what each sample's real, and perhaps imaginary, part adds to those of each bin."""
    if length > MAX_LENGTH:
        raise Unsupported(f"of over {MAX_LENGTH:,} points")
    angles = 2 * np.pi * (np.outer(np.arange(samples), np.arange(bins)) % length) / length
    # Rounding makes the zeros exact, on which the phase of a real bin depends.
    cos, sin = np.cos(angles).round(14), sign * np.sin(angles).round(14)
    return np.stack([np.stack([cos, sin], -1), np.stack([-sin, cos], -1)][:parts], 1)


def _length(n: OnnxNode, index: int, default: dims.Dim) -> int:
    length = n.integers(index)[0] if n.has(index) else dims.number(default)
    if length < 1:
        raise Invalid(f"its length must be 1 or more; got {length}")
    return length


def _parts(x: MLOperand) -> int:
    if x.shape[-1] not in (1, 2):
        raise Unsupported(f"on numbers of {x.shape[-1]} parts")
    return dims.number(x.shape[-1])


@lowers("DFT")
def _dft(n: OnnxNode) -> MLOperand:
    b, x = n.b, converted(n.b, n[0], "float32")
    rank, parts, inverse = len(x.shape), _parts(x), n.attribute("inverse", 0)
    (axis,) = n.axes(n.integers(2) if n.has(2) else [n.attribute("axis", 1 if n.opset < 20 else -2)])
    if not isinstance(size := x.shape[axis], int):
        raise Unsupported("along a dynamic dimension")
    one_sided = n.attribute("onesided", 0)
    length = _length(n, 1, 2 * (size - 1) if one_sided and inverse else size)
    half = length // 2 + 1
    samples = min(half if one_sided and inverse else length, size)
    bins = half if one_sided and not inverse else length
    basis = _basis(length, bins, samples, parts, 1 if inverse else -1) / (length if inverse else 1)
    if inverse and one_sided:  # The result is real. Most bins stand for their mirror images too.
        basis = basis[..., :1] * np.where(2 * np.arange(samples) % length, 2, 1).reshape(-1, 1, 1, 1)
    order = [*(other for other in range(rank - 1) if other != axis), axis, rank - 1]
    moved = b.transpose(part(b, x, axis, 0, samples), permutation=order)
    rows = b.reshape(moved, [dims.product(moved.shape[:-2]), samples * parts])
    y = b.reshape(
        rows @ b.constant(basis.reshape(samples * parts, -1), "float32"), [*moved.shape[:-2], *basis.shape[2:]]
    )
    return converted(b, b.transpose(y, permutation=np.argsort(order).tolist()), n[0].data_type)


@lowers("STFT")
def _stft(n: OnnxNode) -> MLOperand:
    """A convolution over the signal, whose filters are the basis times the window."""
    b, x = n.b, converted(n.b, n[0], "float32")
    x = b.reshape(x, [*x.shape, 1]) if len(x.shape) == 2 else x
    if not (n.has(2) or n.has(3)):
        raise Unsupported("with neither a window nor a frame length")
    (batch, _, _), parts, (step,) = x.shape, _parts(x), n.integers(1)
    length = _length(n, 3, n.shape(2)[0] if n.has(2) else 0)
    bins = length // 2 + 1 if n.attribute("onesided", 1) else length
    basis = _basis(length, bins, length, parts, -1).transpose(2, 3, 1, 0).reshape(2 * bins, parts, 1, length)
    # The first bin of a real signal is real, and if it is negative its phase is pi. Exporters' atan2 gives that only
    # for an imaginary part above 0, which ONNX Runtime's rounding happens to leave. Vocoders depend on it.
    basis[1, 0] = -_TRACE * basis[0, 0]
    window = n.tensor(2).numbers() if n.has(2) else np.ones(length)
    if window is None or window.shape != (length,):
        filters = b.constant(basis, "float32") * converted(b, n[2], "float32")
    else:
        filters = b.constant(basis * window, "float32")
    signal = b.reshape(b.transpose(x, permutation=[0, 2, 1]), [batch, parts, 1, x.shape[1]])
    frames = b.transpose(b.conv2d(signal, filters, strides=[1, step]), permutation=[0, 3, 1, 2])
    return converted(b, b.reshape(frames, [batch, frames.shape[1], bins, 2]), n[0].data_type)
