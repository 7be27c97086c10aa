"""The range that a value is given for its fixed scale."""

import numpy as np

from webnn_native.quantize.calibration import Extent


def range_of(examples):
    extent = Extent(with_histogram=True)
    for example in examples:
        extent.add(example.astype(np.float32))
    return extent.best_range()


def test_few_samples_leave_room_for_unseen_inputs():
    errors = []
    for random in map(np.random.default_rng, range(40)):
        (low, high), unseen = range_of(random.laplace(size=(6, 200))), random.laplace(size=20_000)
        errors.append(np.mean(np.square(unseen - unseen.clip(low, high))) / ((high - low) / 255) ** 2)
    assert np.median(errors) < 1 / 12  # Clipping loses less than rounding does.


def test_ends_that_agree_by_chance_leave_room_too():
    random = np.random.default_rng(0)
    examples = random.laplace(size=(2000, 200))
    alike = examples[np.argsort(np.abs(examples.max(1) - 4))[:6]]
    assert np.mean(examples.max(1) > range_of(alike)[1]) < 0.05


def test_a_bound_that_each_example_reaches_is_kept():
    assert range_of(np.random.default_rng(0).normal(0, 9, (6, 200)).clip(0, 6)) == (0, 6)
