"""The MIL operators that have no `value_inference`, written from their documentation in coremltools.

They share nothing with the reference backend. Each takes the operator's inputs by name, and computes in float64.
"""

import itertools

import numpy as np


def _custom_padding(x, pad_type, pad, value=0.0):
    assert pad_type == "custom"
    return np.pad(x, [(0, 0), (0, 0), pad[:2], pad[2:]], constant_values=value)


def _taps(padded, kernel_sizes, strides, dilations=(1, 1)):
    """For each position in the kernel, the elements that it meets as the kernel slides."""
    counts = [(padded.shape[2 + i] - (kernel_sizes[i] - 1) * dilations[i] - 1) // strides[i] + 1 for i in range(2)]
    for tap in itertools.product(*map(range, kernel_sizes)):
        rows, columns = (slice(tap[i] * dilations[i], None, strides[i]) for i in range(2))
        yield tap, padded[:, :, rows, columns][:, :, : counts[0], : counts[1]]


def _per_channel(vector, x, axis=1):
    return np.reshape(vector, [-1 if other == axis and np.ndim(vector) else 1 for other in range(x.ndim)])


def conv(x, weight, strides, pad_type, pad, dilations, groups, bias=0.0):
    total = 0
    for (row, column), seen in _taps(_custom_padding(x, pad_type, pad), weight.shape[2:], strides, dilations):
        batch, channels, height, width = seen.shape
        mix = weight[:, :, row, column].reshape(groups, -1, channels // groups)
        total = total + (mix @ seen.reshape(batch, groups, channels // groups, -1)).reshape(batch, -1, height, width)
    return total + _per_channel(bias, total)


def conv_transpose(x, weight, strides, pad_type, pad, dilations, groups, bias=0.0):
    assert pad_type == "custom"
    assert min(pad) >= 0
    batch, channels, height, width = x.shape
    sizes = [(x.shape[2 + i] - 1) * strides[i] + (weight.shape[2 + i] - 1) * dilations[i] + 1 for i in range(2)]
    full = np.zeros((batch, weight.shape[1] * groups, *sizes))
    for (row, column), target in _taps(full, weight.shape[2:], strides, dilations):
        mix = weight[:, :, row, column].reshape(groups, channels // groups, -1).transpose(0, 2, 1)
        target += (mix @ x.reshape(batch, groups, channels // groups, -1)).reshape(batch, -1, height, width)
    return full[:, :, pad[0] : sizes[0] - pad[1], pad[2] : sizes[1] - pad[3]] + _per_channel(bias, full)


def avg_pool(x, kernel_sizes, strides, pad_type, pad, ceil_mode, exclude_padding_from_average):
    assert not ceil_mode

    def totals(padded):
        return sum(seen for _, seen in _taps(padded, kernel_sizes, strides))

    counted = _custom_padding(np.ones_like(x), pad_type, pad, 0.0 if exclude_padding_from_average else 1.0)
    return totals(_custom_padding(x, pad_type, pad)) / totals(counted)


def max_pool(x, kernel_sizes, strides, pad_type, pad, ceil_mode):
    assert not ceil_mode
    return np.max([seen for _, seen in _taps(_custom_padding(x, pad_type, pad, -np.inf), kernel_sizes, strides)], 0)


def batch_norm(x, mean, variance, epsilon, gamma=1.0, beta=0.0):
    assert 3 <= x.ndim <= 5
    mean, variance, gamma, beta = (_per_channel(vector, x) for vector in (mean, variance, gamma, beta))
    return gamma * (x - mean) / np.sqrt(variance + epsilon) + beta


def instance_norm(x, epsilon, gamma=1.0, beta=0.0):
    assert 3 <= x.ndim <= 4
    space = tuple(range(2, x.ndim))
    standard = (x - x.mean(space, keepdims=True)) / np.sqrt(x.var(space, keepdims=True) + epsilon)
    return _per_channel(gamma, x) * standard + _per_channel(beta, x)


def upsample_nearest_neighbor(x, scale_factor_height, scale_factor_width):
    return x.repeat(scale_factor_height, -2).repeat(scale_factor_width, -1)


def upsample_bilinear(x, scale_factor_height, scale_factor_width, align_corners, half_pixel_centers=True):
    assert half_pixel_centers
    assert not align_corners
    for axis, factor in ((-2, scale_factor_height), (-1, scale_factor_width)):
        size = x.shape[axis]
        grid = np.arange(size * factor) / factor + 0.5 / factor - 0.5
        x = np.apply_along_axis(lambda line, grid=grid: np.interp(grid, np.arange(line.size), line), axis, x)
    return x


def gather_nd(x, indices, batch_dims, validate_indices):
    assert batch_dims == 0
    return x[tuple(np.moveaxis(indices, -1, 0))]


def scatter_nd(data, indices, updates, mode, validate_indices):
    assert mode == "update"
    assert updates.shape == indices.shape[:-1] + data.shape[indices.shape[-1] :]
    result = data.copy()
    for place in np.ndindex(indices.shape[:-1]):
        result[tuple(indices[place])] = updates[place]
    return result


def dequantize(input, scale, zero_point=0, axis=None):
    return _per_channel(scale, input, axis) * (input.astype(np.float64) - _per_channel(zero_point, input, axis))


def constexpr_affine_dequantize(quantized_data, zero_point, scale, axis):
    return dequantize(quantized_data, scale, zero_point, axis)


KERNELS = {
    kernel.__name__: kernel
    for kernel in (
        *(conv, conv_transpose, avg_pool, max_pool, batch_norm, instance_norm, upsample_nearest_neighbor),
        *(upsample_bilinear, gather_nd, scatter_nd, dequantize, constexpr_affine_dequantize),
    )
}
