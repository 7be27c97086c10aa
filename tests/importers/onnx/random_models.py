"""Seeded random ONNX models with dynamic axes, shape arithmetic, sizes from data, branches and loops.

For a long run: python -m tests.importers.onnx.random_models BACKEND FIRST_SEED COUNT
"""

import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np

import webnn_native as webnn

from .models import assert_same, baseline, floats, save

WEIGHTS = {
    **{name: np.int64([value]) for name, value in {"i0": 0, "i1": 1, "i2": 2, "back": -1, "end": 2**62}.items()},
    **{"half": np.float32(0.37), "w": floats(4, 4) / 2, "row": floats(1, 4), "pads": np.int64([1, 0, 2, 0])},
    **{"kernel": floats(4, 4, 3) / 3, "twice": np.float32([2, 1]), "two": np.int64(2)},
}

# Each makes {y} from {a} and {b}. All three are [rows, 4], and any of them may have no rows. {t} starts other names.
STEPS = [
    "{y} = Tanh({a})",
    "{y} = MatMul({a}, w)",
    "{y} = Softmax({a})",
    "{y} = Concat<axis=0>({a}, {b})",
    "{y} = Concat<axis=0>({a}, row)",
    "{y} = Slice({a}, i1, end, i0)",
    "{y} = Slice({a}, i0, i2, i0)",
    "{y} = Slice({a}, i0, back, i0, i2)",
    "{y} = Pad({a}, pads)",
    "{y} = CumSum({a}, i0)",
    "{t}s = ReduceSum({b}, i0) {y} = Add({a}, {t}s)",
    "{t}t = Transpose({b}) {t}p = MatMul({a}, {t}t) {t}q = Tanh({t}p) {y} = MatMul({t}q, {b})",
    "{t}n = Shape<end=1>({b}) {y} = Slice({a}, i0, {t}n, i0)",
    "{t}n = Shape<end=1>({a}) {t}h = Div({t}n, i2) {y} = Slice({a}, {t}h, end, i0)",
    "{t}n = Shape<end=1>({a}) {t}m = Mod({t}n, i2) {t}p = Concat<axis=0>(i0, i0, {t}m, i0) {y} = Pad({a}, {t}p)",
    "{t}s = Shape({a}) {t}e = Expand(row, {t}s) {y} = Mul({a}, {t}e)",
    "{t}s = Shape({a}) {t}f = Flatten<axis=0>({a}) {t}g = Sin({t}f) {y} = Reshape<allowzero=1>({t}g, {t}s)",
    "{t}p = Pad({a}, pads) {t}t = Transpose({t}p) {t}u = Unsqueeze({t}t, i0) {t}c = Conv<strides=[2]>({t}u, kernel) "
    "{t}s = Squeeze({t}c, i0) {y} = Transpose({t}s)",
    "{t}p = Concat<axis=0>({a}, row) {y} = Resize({t}p, , twice)",
    "{t}d = Cast<to=11>({a}) {t}m = Mul({t}d, {t}d) {t}f = Cast<to=1>({t}m) {y} = Tanh({t}f)",
    "{t}c = Gather<axis=1>({a}, two) {t}m = Greater({t}c, half) {y} = Compress<axis=0>({a}, {t}m)",
    "{t}c = Gather<axis=1>({a}, two) {t}m = Less({t}c, half) {t}i = NonZero({t}m) {t}j = Squeeze({t}i, i0) "
    "{y} = Gather({a}, {t}j)",
    "{t}m = Greater({a}, half) {t}i = NonZero({t}m) {t}j = Transpose({t}i) {t}v = GatherND({a}, {t}j) "
    "{t}u = Neg({t}v) {y} = ScatterND({a}, {t}j, {t}u)",
    "{t}m = Greater({b}, half) {t}i = Cast<to=7>({t}m) {t}s = ReduceSum({t}i) {t}n = Reshape({t}s, i1) "
    "{y} = Slice({a}, i0, {t}n, i0)",
]
CONDITIONS = [
    "{t}s = ReduceSum<keepdims=0>({a}) {t}c = Greater({t}s, half)",
    "{t}s = Shape<end=1>({a}) {t}c = Greater({t}s, i2)",
    "{t}c = Identity(flag)",
]


class _Writer:
    def __init__(self, seed):
        self.random, self.count = np.random.default_rng(seed), 0

    def pick(self, items):
        return items[self.random.integers(len(items))]

    def steps(self, values, length, depth):
        """The text of some nodes, and the name of the last one's result."""
        values, text = list(values), []
        for _ in range(length):
            self.count += 1
            names = {"a": values[-1], "b": self.pick(values), "t": f"t{self.count}", "y": f"v{self.count}"}
            nests = depth < 2 and self.random.random() < 0.2
            make = self.pick([self.branch, self.loop]) if nests else None
            text.append(make(names, values, depth + 1) if make else self.pick(STEPS).format(**names))
            values.append(names["y"])
        return "\n".join(text), values[-1]

    def branch(self, names, values, depth):
        bodies = [self.steps(values, self.pick([1, 2]), depth) for _ in range(2)]
        yes, no = (f"g () => (float[?, 4] {result}) {{ {text} }}" for text, result in bodies)
        condition = self.pick(CONDITIONS).format(**names)
        return f"{condition} {names['y']} = If({names['t']}c) <then_branch = {yes}, else_branch = {no}>"

    def loop(self, names, values, depth):
        t = names["t"]
        text, result = self.steps([*values, f"{t}v"], self.pick([1, 2]), depth)
        inputs, outputs = f"int64 {t}i, bool {t}c, float[?, 4] {t}v", f"bool {t}g, float[?, 4] {result}"
        body = f"g ({inputs}) => ({outputs}) {{ {t}g = Identity({t}c) {text} }}"
        return f"{names['y']} = Loop({self.pick(['two', 'count'])}, , {names['a']}) <body = {body}>"


def check_seed(seed, context, folder):
    """Returns how many runs were compared, which leaves out those that ONNX Runtime refuses."""
    writer = _Writer(seed)
    text, result = writer.steps(["z", "x"], int(writer.random.integers(2, 7)), 0)
    header = f"g (float[n, 4] x, float[m, 4] z, bool flag, int64 count) => (float[?, 4] {result})"
    path = save(folder, f"{header} {{ {text} }}", **WEIGHTS)
    model, compared = webnn.load_onnx(path, context), 0
    for run in range(3):
        rows, others, count = (int(writer.random.integers(limit)) for limit in (8, 4, 3))
        feeds = {"x": floats(rows, 4, seed=seed), "z": floats(others, 4, seed=seed + 1)}
        feeds |= {"flag": np.array(run == 1), "count": np.array(count)}
        try:
            expected = baseline(path, feeds)
        except Exception:
            continue
        assert_same(model.run(feeds), expected, atol=1e-4)
        compared += 1
    return compared


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    backend, first, count = sys.argv[1], *map(int, sys.argv[2:])
    context, runs, failures = webnn.create_context(backend=backend, device="cpu", threads=1), 0, 0
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(first, first + count):
            try:
                runs += check_seed(seed, context, Path(folder))
            except Exception as error:
                failures += 1
                print(f"seed {seed}: {type(error).__name__}: {' '.join(str(error).split())[:200]}", flush=True)
    print(f"{runs} runs agree; {failures} of {count} models differ")
    sys.exit(bool(failures))
