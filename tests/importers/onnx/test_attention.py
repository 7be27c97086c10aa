"""The transformer operators of the com.microsoft domain, each against ONNX Runtime."""

import numpy as np
import pytest

import webnn_native as webnn

from .models import floats, integers, one_node

MS = "com.microsoft."
PADDING = np.array([[1, 1, 1], [1, 1, 0]], np.int32)
MASKS = {
    "none": None,
    "lengths": np.array([3, 2], np.int32),
    "ends and starts": np.array([3, 2, 1, 0], np.int32),
    "padding": PADDING,
    "for each query": np.tril(np.ones((2, 3, 3), np.int32)),
}


def rotary_caches(length, half):
    angles = np.arange(length)[:, None] * 0.3 ** np.arange(half)
    return np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)


@pytest.mark.parametrize("mask", MASKS)
def test_attention_with_each_form_of_mask(check, mask):
    check(MS + "Attention", [floats(2, 3, 8), floats(8, 24) / 3, floats(24), MASKS[mask]], fed=(0, 3), num_heads=2)


def test_attention_with_a_bias_a_scale_and_wider_values(check):
    inputs = [floats(2, 3, 8), floats(8, 28) / 3, floats(28), PADDING, None, floats(1, 2, 3, 3)]
    check(MS + "Attention", inputs, num_heads=2, qkv_hidden_sizes=[8, 8, 12], scale=0.2, mask_filter_value=-3.0)


@pytest.mark.parametrize("past", [0, 4])
def test_causal_attention_with_a_cache(check, past):
    inputs = [
        floats(2, 3, 8),
        floats(8, 24) / 3,
        floats(24),
        np.ones((2, past + 3), np.int32),
        floats(2, 2, 2, past, 4),
    ]
    check(MS + "Attention", inputs, fed=(0, 3, 4), outputs=2, num_heads=2, unidirectional=1)


@pytest.mark.parametrize("per_column", [False, True])
def test_quantised_attention(check, per_column):
    x, weights = integers(0, 256, 2, 3, 8, dtype=np.uint8), integers(-60, 60, 8, 24, dtype=np.int8)
    scale = np.linspace(0.01, 0.02, 24, dtype=np.float32) if per_column else np.float32(0.01)
    inputs = [x, weights, floats(24), np.float32(0.01), scale, PADDING, np.uint8(120), np.zeros_like(scale, np.int8)]
    check(MS + "QAttention", inputs, fed=(0, 3, 5, 6), num_heads=2)


@pytest.mark.parametrize("mask", ["none", "lengths", "padding", "for each query"])
def test_multi_head_attention(check, mask):
    inputs = [floats(2, 3, 8), floats(2, 3, 8, seed=1), floats(2, 3, 12), floats(28), MASKS[mask], floats(2, 2, 3, 3)]
    check(MS + "MultiHeadAttention", inputs, fed=(0, 1, 2, 4), num_heads=2)


def test_cross_attention_on_keys_that_are_already_split(check):
    inputs = [floats(2, 3, 8), floats(2, 2, 5, 4), floats(2, 2, 5, 4, seed=1), floats(24)]
    check(MS + "MultiHeadAttention", inputs, fed=(0, 1, 2), num_heads=2)


@pytest.mark.parametrize(("new", "past"), [(3, 0), (1, 4), (2, 4)])
def test_multi_head_attention_with_a_cache(check, new, past):
    qkv, cache = [floats(2, new, 8, seed=s) for s in range(3)], [floats(2, 2, past, 4, seed=s) for s in range(2)]
    inputs = [*qkv, None, None, None, *cache]
    check(MS + "MultiHeadAttention", inputs, fed=range(8), outputs=3, num_heads=2, unidirectional=1)


@pytest.mark.parametrize(("new", "past"), [(3, 0), (1, 4), (2, 4)])
@pytest.mark.parametrize(
    "options",
    [{}, {"do_rotary": 1}, {"do_rotary": 1, "rotary_interleaved": 1}, {"local_window_size": 2, "softcap": 2.0}],
    ids=str,
)
def test_group_query_attention(check, new, past, options):
    qkv = [floats(1, new, 64), floats(1, new, 32), floats(1, new, 32, seed=1)]
    cache = [floats(1, 2, past, 16, seed=s) for s in range(2)]
    inputs = [*qkv, *cache, np.array([past + new - 1], np.int32), np.int32(past + new)]
    inputs += rotary_caches(8, 8) if "do_rotary" in options else ()
    check(MS + "GroupQueryAttention", inputs, fed=range(7), outputs=3, num_heads=4, kv_num_heads=2, **options)


def test_packed_group_query_attention_where_each_sequence_has_its_own_past(check):
    cache = [floats(2, 1, 4, 16, seed=s) for s in range(2)]
    for past in cache:
        past[1, :, 2:] = 0
    inputs = [floats(2, 1, 64), None, None, *cache, np.array([4, 2], np.int32), np.int32(5), *rotary_caches(8, 8)]
    check(MS + "GroupQueryAttention", inputs, fed=range(7), outputs=3, num_heads=2, kv_num_heads=1, do_rotary=1)


@pytest.mark.parametrize(("new", "keys", "past"), [(3, 5, 0), (5, 3, 0), (2, 4, 3)])
def test_causal_attention_with_more_or_fewer_keys_than_queries(check, new, keys, past):
    cache = [floats(2, 2, past, 4, seed=s) for s in range(2)] if past else []
    inputs = [floats(2, new, 8), floats(2, keys, 8, seed=1), floats(2, keys, 8, seed=2), None, None, None, *cache]
    check(MS + "MultiHeadAttention", inputs, fed=range(8), outputs=3 if past else 1, num_heads=2, unidirectional=1)


def grouped(new, past, room, batch=1):
    """The first seven inputs of a GroupQueryAttention with 2 heads and 1 key head."""
    qkv = [floats(batch, new, 32), floats(batch, new, 16), floats(batch, new, 16, seed=1)]
    cache = [floats(batch, 1, room, 16, seed=s) * (np.arange(room) < past)[:, None] for s in range(2)]
    return [*qkv, *cache, np.full(batch, past + new - 1, np.int32), np.int32(past + new)]


@pytest.mark.parametrize(("new", "past", "room"), [(3, 0, 0), (3, 0, 8), (1, 4, 4), (1, 4, 8), (2, 4, 8)])
@pytest.mark.parametrize("more", ["nothing", "positions", "bias", "half a head turns"])
def test_group_query_attention_in_a_growing_or_fixed_cache(check, new, past, room, more):
    batch = 1 if past and new > 1 else 2
    inputs = [*grouped(new, past, room, batch), *rotary_caches(20, 8)]
    if more == "half a head turns":
        inputs[:5] = [np.concatenate([x, -x], axis=-1) for x in inputs[:5]]
    inputs += {"positions": [integers(1, 12, batch, new)], "bias": [None, floats(1, 2, new, past + new)]}.get(more, [])
    options = {"num_heads": 2, "kv_num_heads": 1, "do_rotary": 1, "softcap": 3.0}
    check(MS + "GroupQueryAttention", inputs, fed=(0, 1, 2, 3, 4, 5, 9, 10), outputs=3, **options)


def test_group_query_attention_is_one_operator(check):
    model = check(MS + "GroupQueryAttention", grouped(1, 4, 4), fed=range(6), outputs=3, num_heads=2, kv_num_heads=1)
    assert [record.op for record in model.placement] == ["cached_attention"]


def test_the_norms_of_group_query_attention(reference, tmp_path):
    """Against the same norms written out, since ONNX Runtime's CPU provider may refuse them."""

    def run(inputs, **options):
        options |= {"num_heads": 2, "kv_num_heads": 1, "do_rotary": 1}
        path, feeds = one_node(tmp_path, MS + "GroupQueryAttention", inputs, **options)
        with webnn.load_onnx(path, reference) as model:
            return model.run(feeds)["out0"]

    def normalized(x, weight, epsilon):
        heads = x.reshape(1, 2, -1, 16)
        return (heads * weight / np.sqrt((heads**2).mean(-1, keepdims=True) + epsilon)).reshape(x.shape)

    (q, k, *rest), weights = [*grouped(2, 4, 4), *rotary_caches(8, 8)], [floats(16), floats(16, seed=1)]
    expected = run([normalized(q, weights[0], 0.5), normalized(k, weights[1], 0.25), *rest])
    found = run([q, k, *rest, *[None] * 5, *weights], qk_norm_epsilon=0.5, k_norm_epsilon=0.25)
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("attribute", ["smooth_softmax", "sliding_window_cache", "of_a_later_release"])
def test_what_is_not_honoured_is_refused(reference, tmp_path, attribute):
    options = {"num_heads": 2, "kv_num_heads": 1, attribute: 1}
    path, _ = one_node(tmp_path, MS + "GroupQueryAttention", grouped(1, 4, 4), outputs=3, **options)
    with pytest.raises(webnn.NotSupportedError, match=attribute):
        webnn.load_onnx(path, reference).build()


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize(
    ("x", "positions", "half", "options"),
    [
        (floats(2, 3, 16), integers(0, 8, 2, 3), 4, {}),
        (floats(2, 3, 16), np.array([2]), 4, {}),
        (floats(2, 2, 3, 8), integers(0, 8, 2, 3), 4, {}),
        (floats(2, 3, 16), integers(0, 8, 2, 3), 2, {"num_heads": 2, "rotary_embedding_dim": 4}),
    ],
    ids=["flat", "offset", "heads", "partial"],
)
def test_rotary_embedding(check, interleaved, x, positions, half, options):
    inputs = [x, positions, *rotary_caches(8, half)]
    check(MS + "RotaryEmbedding", inputs, fed=(0, 1), interleaved=interleaved, **options)


@pytest.mark.parametrize(("op", "parameters"), [("Skip", 1), ("Skip", 3), ("SkipSimplified", 1), ("SkipSimplified", 2)])
def test_skip_layer_normalization(check, op, parameters):
    inputs = [floats(2, 3, 8), floats(2, 3, 8, seed=1), *(floats(8, seed=s) for s in range(parameters))]
    check(f"{MS}{op}LayerNormalization", inputs, fed=(0, 1), outputs=["y", "", "", "sum"], epsilon=1e-3)


def test_simplified_layer_normalization(check):
    check("SimplifiedLayerNormalization", [floats(2, 3, 8), floats(8)], epsilon=1e-3)


@pytest.mark.parametrize("everything", [False, True])
def test_embed_layer_normalization(check, everything):
    ids, segments, positions = (integers(0, high, 2, 3, dtype=np.int32) for high in (9, 2, 5))
    inputs = [ids, segments, floats(9, 8), floats(5, 8), floats(2, 8), floats(8), floats(8, seed=1), PADDING, positions]
    if not everything:
        inputs = [ids, None, *inputs[2:4], None, *inputs[5:7]]
    check(MS + "EmbedLayerNormalization", inputs, fed=(0, 1, 7, 8), outputs=3)


@pytest.mark.parametrize(
    ("op", "count"), [("Gelu", 1), ("BiasGelu", 2), ("FastGelu", 1), ("FastGelu", 2), ("QuickGelu", 1)]
)
def test_gelu(check, op, count):
    check(MS + op, [floats(2, 3, 8) * 3, floats(8)][:count])


def test_fused_matmul(check):
    check(MS + "FusedMatMul", [floats(2, 4, 3), floats(2, 5, 4)], fed=(0, 1), transA=1, transB=1, alpha=0.5)


def test_fused_gemm(check):
    check(MS + "FusedGemm", [floats(2, 4), floats(4, 3), floats(3)], activation="LeakyRelu", activation_alpha=0.1)


@pytest.mark.parametrize(
    "options",
    [
        {"activation": "Relu"},
        {"activation": "Clip", "activation_params": [0.0, 0.6]},
        {"activation": "HardSigmoid", "activation_params": [0.1, 0.4]},
    ],
    ids=str,
)
def test_fused_conv(check, options):
    inputs = [floats(1, 2, 4, 4), floats(3, 2, 3, 3), floats(3), floats(1, 3, 2, 2)]
    check(MS + "FusedConv", inputs, fed=(0, 3), **options)


LOWEST = float(np.finfo(np.float32).min)
LEFT_PADDING = np.array([[0, 0, 1], [0, 0, 0]], np.int32)
LOWEST_BIAS = np.where(LEFT_PADDING, 0, LOWEST).astype(np.float32)[:, None, None].repeat(3, 2)


@pytest.mark.parametrize("causal", [0, 1])
def test_queries_whose_keys_all_have_the_lowest_float(check, causal):
    qkv, options = [floats(2, 3, 8, seed=seed) for seed in range(3)], {"num_heads": 2, "unidirectional": causal}
    projections = [qkv[0], floats(8, 24) / 3, floats(24), LEFT_PADDING]
    check(MS + "Attention", projections, fed=(0, 3), mask_filter_value=LOWEST, **options)
    check(MS + "MultiHeadAttention", [*qkv, None, None, LOWEST_BIAS], fed=(0, 5), **options)
    check("Attention", [*qkv, LOWEST_BIAS], fed=(0, 3), opset=23, q_num_heads=2, kv_num_heads=2, is_causal=causal)
