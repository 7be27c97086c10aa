"""Small decoders in the forms that exporters give, and a plain loop over ONNX Runtime to compare with."""

import numpy as np
import onnx
import pytest

from ..importers.onnx.models import floats, parse

VOCABULARY, POSITIONS, LAYERS = 50, 320, 2
SLOTS = [f"{layer}.{kind}" for layer in range(LAYERS) for kind in ("key", "value")]
ANGLES = np.arange(POSITIONS)[:, None] * 0.5 ** np.arange(8)
CONSTANTS = {
    "embedding": floats(VOCABULARY, 64),
    "head": floats(64, VOCABULARY),
    **{
        f"w{name}{n}": floats(64, width, seed=n + ord(name)) / 6
        for n in range(LAYERS)
        for name, width in zip("qkvo", (64, 32, 32, 64))
    },
    "cosines": np.cos(ANGLES).astype(np.float32),
    "sines": np.sin(ANGLES).astype(np.float32),
    "learned": floats(POSITIONS, 64, seed=1),
    "zero": np.int64(0),
    "one": np.int64(1),
    "two": np.int64(2),
    "five": np.int64(5),
    "first": np.array([1]),
    "second": np.array([2]),
    "by_head": np.array([0, 0, -1, 16]),
    "together": np.array([0, 0, 64]),
    "twice": np.array([1, 1, 2, 1, 1]),
    "four_heads": np.array([0, 4, -1, 16]),
    "quarter": np.float32(0.25),
    "mild": np.float32(-1e9),
    "visible": np.float32(0),
    "hidden": np.finfo(np.float32).min,
}


def _tables(name, angles):
    cos, sin = (f"float[{len(angles)}, 8] {{{', '.join(map(str, f(angles).flat))}}}" for f in (np.cos, np.sin))
    return f"""{name} () => (float[{len(angles)}, 8] {name}_cos, float[{len(angles)}, 8] {name}_sin)
        {{ {name}_cos = Constant<value = {cos}>() {name}_sin = Constant<value = {sin}>() }}"""


_CHOICE_OF_TABLES = f"""is_long = Greater(width, five) chosen_cos, chosen_sin = If<
    then_branch = {_tables("long", ANGLES[:64] / 3)}, else_branch = {_tables("short", ANGLES[:5])}>(is_long)\n"""


def _cache(prefix, length, width="16", slots=SLOTS):
    return ", ".join(f'float[batch, 2, {length}, {width}] "{prefix}.{slot}"' for slot in slots)


def _save(folder, text, opset=21):
    constants = {name: value for name, value in CONSTANTS.items() if name in text}
    onnx.save(parse(text, opset, **constants), folder / "model.onnx")
    return folder / "model.onnx"


def _heads(name, x, weight):
    return f"""{name}_flat = MatMul({x}, {weight}) {name}_rows = Reshape({name}_flat, by_head)
        {name} = Transpose<perm=[0, 2, 1, 3]>({name}_rows)\n"""


def _attention(y, x, key, value, n, on_scores):
    """Four heads share two key heads, which are repeated as PyTorch does it."""
    text = _heads(f"{y}_q", x, f"wq{n}")
    for name, few in ((f"{y}_k", key), (f"{y}_v", value)):
        text += f"""{name}_five = Unsqueeze({few}, second) {name}_many = Expand({name}_five, twice)
            {name} = Reshape({name}_many, four_heads)\n"""
    return f"""{text} {y}_turned = Transpose<perm=[0, 1, 3, 2]>({y}_k) {y}_raw = MatMul({y}_q, {y}_turned)
        {y}_scaled = Mul({y}_raw, quarter) {y}_scores = {on_scores.format(y + "_scaled")}
        {y}_weights = Softmax<axis=-1>({y}_scores) {y}_mixed = MatMul({y}_weights, {y}_v)
        {y}_rows = Transpose<perm=[0, 2, 1, 3]>({y}_mixed) {y}_flat = Reshape({y}_rows, together)
        {y}_out = MatMul({y}_flat, wo{n}) {y} = Add({x}, {y}_out)\n"""


def _layers(past, present, on_scores, hides="Greater(key_at, query_at)", between=lambda n: f"x{n + 1} = Tanh(y{n})"):
    """The positions and the mask follow from the length of the past."""
    first_past = f'shape = Shape("{past}.0.key") held = Gather(shape, two)' if past else "held = Identity(zero)"
    text = f"""{first_past} size = Shape(input_ids) count = Gather(size, one) total = Add(held, count)
        positions = Range(held, total, one) key_at = Range(zero, total, one) query_at = Unsqueeze(positions, first)
        age = Sub(query_at, key_at) later = Less(age, zero) old = Greater(age, five) hides = {hides}
        mask = Where(hides, hidden, visible)
        tokens = Gather(embedding, input_ids) places = Gather(learned, positions) x0 = Add(tokens, places)\n"""
    for n in range(LAYERS):
        names = [f'"{present}.{n}.{kind}"' for kind in ("key", "value")]
        for kind, name in zip(("key", "value"), names):
            text += _heads(f"{kind}{n}", f"x{n}", f"w{kind[0]}{n}")
            text += (
                f'{name} = Concat<axis=2>("{past}.{n}.{kind}", {kind}{n})' if past else f"{name} = Identity({kind}{n})"
            )
        text += _attention(f"y{n}", f"x{n}", *names, n, on_scores) + between(n) + "\n"
    return text


def written_out(folder, window=False, scores="Add({}, mask)", past="past_key_values", present="present"):
    layers = _layers(past, present, scores, "Or(later, old)" if window else "Identity(later)")
    return _save(
        folder,
        f"""decoder (int64[batch, new] input_ids, {_cache(past, "past")})
            => (float[batch, new, {VOCABULARY}] logits, {_cache(present, "total")})
            {{ {layers} logits = MatMul(x{LAYERS}, head) }}""",
    )


def with_encoder(folder):
    """It computes the keys and values of cross-attention from the encoder's output at every run."""

    def cross(n):
        keys = "".join(_heads(f"cross_{kind}{n}", "encoder_hidden_states", f"w{kind}{n}") for kind in "kv")
        return keys + _attention(f"x{n + 1}", f"y{n}", f"cross_k{n}", f"cross_v{n}", n, "Identity({})")

    return _save(
        folder,
        f"""decoder (int64[batch, new] input_ids, float[batch, frames, 64] encoder_hidden_states,
            {_cache("past_key_values", "past")})
            => (float[batch, new, {VOCABULARY}] logits, {_cache("present", "total")})
            {{ {_layers("past_key_values", "present", "Add({}, mask)", between=cross)}
            logits = MatMul(x{LAYERS}, head) }}""",
    )


def merged(folder):
    """Optimum's form of `with_encoder`. The branch with a past has no causal mask, and reads a cache of the encoder."""
    slots = [*SLOTS, *(slot.replace(".", ".encoder.") for slot in SLOTS)]

    def branch(name, past):
        def cross(n):
            text, parts = "", [f"{n}.encoder.{kind}" for kind in ("key", "value")]
            for kind, part in zip("kv", parts):
                text += "" if past else _heads(f"cross_{kind}{n}", "encoder_hidden_states", f"w{kind}{n}")
                source = f'"{past}.{part}"' if past else f"cross_{kind}{n}"
                text += f'"{name}.{part}" = Identity({source})\n'
            return text + _attention(f"x{n + 1}", f"y{n}", *(f'"{name}.{part}"' for part in parts), n, "Identity({})")

        layers = _layers(past, name, "Identity({})" if past else "Add({}, mask)", between=cross)
        outputs = ", ".join(f'"{name}.{slot}"' for slot in slots)
        return f"{name} () => ({name}_logits, {outputs}) {{ {layers} {name}_logits = MatMul(x{LAYERS}, head) }}"

    def cache(prefix, length):
        return f"{_cache(prefix, length)}, {_cache(prefix, 'frames', slots=slots[len(SLOTS) :])}"

    outputs = ", ".join(f'"present.{slot}"' for slot in slots)
    return _save(
        folder,
        f"""decoder (int64[batch, new] input_ids, float[batch, frames, 64] encoder_hidden_states,
            {cache("past_key_values", "past")}, bool[1] use_cache_branch)
            => (float[batch, new, {VOCABULARY}] logits, {cache("present", "total")})
            {{ logits, {outputs} = If<then_branch = {branch("next", "past_key_values")},
                else_branch = {branch("start", None)}>(use_cache_branch) }}""",
    )


def from_genai(folder, window=-1, tables="cosines, sines"):
    """As onnxruntime-genai writes it: GroupQueryAttention, and a head size that is only a name."""
    text = """sums = ReduceSum<keepdims=0>(attention_mask, first) ends = Sub(sums, one) lengths = Cast<to=6>(ends)
        size = Shape(attention_mask) width = Gather(size, one) total = Cast<to=6>(width)
        x0 = Gather(embedding, input_ids)\n"""
    text += _CHOICE_OF_TABLES * ("chosen" in tables)
    for n in range(LAYERS):
        text += f"""q{n} = MatMul(x{n}, wq{n}) k{n} = MatMul(x{n}, wk{n}) v{n} = MatMul(x{n}, wv{n})
            a{n}, "present.{n}.key", "present.{n}.value" = com.microsoft.GroupQueryAttention<num_heads=4,
                kv_num_heads=2, do_rotary=1, local_window_size={window}>(q{n}, k{n}, v{n}, "past_key_values.{n}.key",
                "past_key_values.{n}.value", lengths, total, {tables})
            o{n} = MatMul(a{n}, wo{n}) x{n + 1} = Add(x{n}, o{n})\n"""
    return _save(
        folder,
        f"""decoder (int64[batch, new] input_ids, int64[batch, length] attention_mask,
            {_cache("past_key_values", "past", "kv_cache_dim")})
            => (float[batch, new, {VOCABULARY}] logits, {_cache("present", "length", "kv_cache_dim")})
            {{ {text} logits = MatMul(x{LAYERS}, head) }}""",
    )


def with_long_rope(folder):
    """Past five tokens, all positions turn by other angles."""
    return from_genai(folder, tables="chosen_cos, chosen_sin")


def written_with(folder, hides="Identity(later)", between=lambda n: f"x{n + 1} = Tanh(y{n})", inputs="", outputs=""):
    layers = _layers("past_key_values", "present", "Add({}, mask)", hides, between)
    return _save(
        folder,
        f"""decoder (int64[batch, new] input_ids, {_cache("past_key_values", "past")}{inputs})
            => (float[batch, new, {VOCABULARY}] logits, {_cache("present", "total")}{outputs})
            {{ {layers} logits = MatMul(x{LAYERS}, head) }}""",
    )


def with_prefix(folder):
    """Its first six tokens all see one another."""
    return written_with(folder, "And(later, past_prefix) past_prefix = Greater(key_at, five)")


def with_running_sum(folder):
    """A recurrent state beside the cache."""

    def between(n):
        carried = """sums = CumSum(y0, one) whole = Add(sums, "past.0.sum") x1 = Tanh(whole)
            own = ReduceSum(y0, first) "present.0.sum" = Add(own, "past.0.sum")"""
        return f"x{n + 1} = Tanh(y{n})" if n else carried

    return written_with(
        folder,
        between=between,
        inputs=', float[batch, 1, 64] "past.0.sum"',
        outputs=', float[batch, 1, 64] "present.0.sum"',
    )


def mixing_tokens(folder):
    """What a token gives depends on the others in its run."""
    return written_with(folder, between=lambda n: f"mean{n} = ReduceMean(y{n}, first) x{n + 1} = Sub(y{n}, mean{n})")


def in_float16(path):
    model = onnx.load(path)
    for weight in model.graph.initializer:
        if weight.data_type == onnx.TensorProto.FLOAT:
            halves = onnx.numpy_helper.to_array(weight).clip(-65504).astype(np.float16)
            weight.CopyFrom(onnx.numpy_helper.from_array(halves, weight.name))
    for info in (*model.graph.input, *model.graph.output):
        if info.type.tensor_type.elem_type == onnx.TensorProto.FLOAT:
            info.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    onnx.save(model, path.with_name("halves.onnx"))
    return path.with_name("halves.onnx")


def with_standard_attention(folder):
    """One layer of ONNX's own Attention, which takes the past itself."""
    past, present = (_cache(*names, slots=SLOTS[:2]) for names in (("past_key_values", "past"), ("present", "total")))
    text = f"""decoder (int64[batch, new] input_ids, {past}) => (float[batch, new, {VOCABULARY}] logits, {present}) {{
        x = Gather(embedding, input_ids) q = MatMul(x, wq0) k = MatMul(x, wk0) v = MatMul(x, wv0)
        y, "present.0.key", "present.0.value" = Attention<is_causal=1, q_num_heads=4, kv_num_heads=2>(
            q, k, v, "", "past_key_values.0.key", "past_key_values.0.value")
        logits = MatMul(y, head) }}"""
    return _save(folder, text, opset=23)


def baseline_logits(path, ids, inputs=None):
    """After each of `ids`, from one run with no past."""
    runtime = pytest.importorskip("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    known = {"input_ids": [ids], "attention_mask": [[1] * len(ids)], "use_cache_branch": [False], **(inputs or {})}
    known["past.0.sum"], empty = np.zeros((1, 1, 64), np.float32), np.zeros((1, 2, 0, 16), np.float32)
    return session.run(["logits"], {i.name: np.asarray(known.get(i.name, empty)) for i in session.get_inputs()})[0][0]


def prompt(count, seed=0):
    return np.random.default_rng(seed).integers(0, VOCABULARY, count).tolist()


def assert_greedy(path, ids, tokens, inputs=None):
    """Each of `tokens` is the likeliest after all that came before it."""
    assert tokens
    assert tokens == baseline_logits(path, ids + tokens[:-1], inputs)[len(ids) - 1 :].argmax(axis=1).tolist()


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=2e-4 * np.abs(expected).max())


def copies_its_cache(decoder):
    return any("the cache is copied" in record.reason for record in decoder.placement)


def engine_of(decoder):
    return decoder._sequences._engines[0]
