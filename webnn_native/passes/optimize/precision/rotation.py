"""Spreads an activation's outliers over their neighbours, so that one scale for a whole row rounds less away.

A Hadamard matrix is its own inverse. So turning each block of channels by one, in both factors, keeps the product.
"""

import functools

import numpy as np

from ....ir.data_types import Array


@functools.cache
def hadamard(size: int) -> Array:
    """`size` is a power of two."""
    indices = np.arange(size, dtype=np.uint8)
    shared_bits = np.unpackbits((indices[:, None] & indices)[..., None], axis=-1).sum(-1)
    return (np.where(shared_bits % 2, -1, 1) / np.sqrt(size)).astype(np.float32)


def rotated(rows: Array, block: int) -> Array:
    """Along the last axis. A block of 1 changes nothing."""
    if block == 1:
        return rows
    # In stacks that are too small for BLAS to start threads, which would spin beside a runtime's.
    return (rows.reshape(-1, rows.shape[-1] // block, block) @ hadamard(block)).reshape(rows.shape)
