"""Random settings of each family, beside transformers' own model. They run where that and PyTorch are installed."""

import json

import numpy as np
import pytest
from hypothesis import HealthCheck, given, reject, settings
from hypothesis import strategies as st

import webnn_native as webnn
from webnn_native.importers.checkpoint.layers import ACTIVATIONS

from .files import last_logits

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

LENGTHS = (1, 9, 24, 25, 40)
FAMILIES = ("llama", "mistral", "ministral", "qwen2", "qwen3", "gemma3_text", "gemma3", "phi3", "smollm3", "gpt2")
# Published configs leave such settings out, and then each family has its own default.
OPTIONAL = (
    "activation_function", "architectures", "hidden_act", "hidden_activation", "layer_norm_epsilon", "layer_types",
    "max_window_layers", "no_rope_layer_interval", "no_rope_layers", "query_pre_attn_scalar", "rms_norm_eps",
    "rope_local_base_freq", "rope_theta", "scale_attn_weights", "sliding_window", "use_sliding_window",
)  # fmt: skip
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 16}


@st.composite
def scalings(draw, pairs):
    factor, trained = draw(st.sampled_from([2.0, 8.0])), {"original_max_position_embeddings": 24}
    lists = st.lists(st.sampled_from([1.0, 1.5, 4.0]), min_size=pairs, max_size=pairs)
    yarn = {
        "beta_fast": st.just(4),
        "beta_slow": st.just(0.5),
        "attention_factor": st.just(1.3),
        "truncate": st.booleans(),
        "mscale": st.just(0.7),
        "mscale_all_dim": st.just(1.0),
    }
    longrope = st.fixed_dictionaries({}, optional={"factor": st.just(factor), "attention_factor": st.just(1.2)})
    kinds = {
        "default": {},
        "linear": {"factor": factor},
        "dynamic": {"factor": factor},
        "yarn": {"factor": factor, **trained, **draw(st.fixed_dictionaries({}, optional=yarn))},
        "llama3": {"factor": factor, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **trained},
        "longrope": {"short_factor": draw(lists), "long_factor": draw(lists), **trained, **draw(longrope)},
    }
    return {
        kind: {"rope_type": kind, "rope_theta": draw(st.sampled_from([100.0, 1e4])), **own}
        for kind, own in kinds.items()
    }


@st.composite
def configs(draw, family):
    def some(*values):
        return draw(st.sampled_from(values))

    if family == "gemma3":
        text = draw(configs("gemma3_text")) | {"final_logit_softcapping": None}
        images = {"vision_config": VISION, "mm_tokens_per_image": 1, "image_token_index": 0}
        return {"text_config": text, "tie_word_embeddings": text["tie_word_embeddings"], **images}
    layers, window, flag = some(1, 2, 4), some(3, 8), st.booleans()
    layer_types = [some("sliding_attention", "full_attention") for _ in range(layers)]
    config = {"vocab_size": 70, "hidden_size": 32, "num_hidden_layers": layers, "num_attention_heads": 4,
              "max_position_embeddings": 64, "tie_word_embeddings": draw(flag), "pad_token_id": 0, "bos_token_id": 1,
              "eos_token_id": 2}  # fmt: skip
    if family == "gpt2":
        flags = {name: draw(flag) for name in ("scale_attn_weights", "scale_attn_by_inverse_layer_idx")}
        return config | flags | {"n_inner": some(None, 24), "activation_function": some("gelu_new", "gelu", "relu")}
    width, share = 8 if family == "phi3" else some(8, 16), some(1, 0.75, 0.5) if family == "phi3" else 1
    ropes = draw(scalings(int(width * share) // 2))
    rope = ropes[some("default", "longrope") if family == "phi3" else some(*ropes)]
    config |= {
        "intermediate_size": 48,
        "num_key_value_heads": some(1, 2, 4),
        "head_dim": width,
        "rope_parameters": rope,
        "rms_norm_eps": some(1e-6, 1e-2),
    }
    if family == "gemma3_text":
        rope.pop("truncate", None)  # It is refused.
    if rope["rope_type"] == "dynamic":
        config["max_position_embeddings"] = 24
    later = {"use_sliding_window": draw(flag), "sliding_window": window, "max_window_layers": some(0, 1)}
    return (
        config
        | {
            "llama": {
                "attention_bias": draw(flag),
                "mlp_bias": draw(flag),
                "hidden_act": some(*ACTIVATIONS),
            },
            "mistral": {"sliding_window": some(None, window)},
            "ministral": {"sliding_window": window, "layer_types": layer_types},
            "qwen2": later,
            "qwen3": later | {"attention_bias": draw(flag)},
            "gemma3_text": {
                "sliding_window": window,
                "layer_types": layer_types,
                "attention_bias": draw(flag),
                "hidden_activation": some("gelu_pytorch_tanh", "silu"),
                "query_pre_attn_scalar": some(8, 24),
                "final_logit_softcapping": some(None, 2.0),
                "rope_parameters": {"full_attention": rope, "sliding_attention": ropes["default"]},
            },
            "phi3": {
                "sliding_window": some(None, window),
                "original_max_position_embeddings": 24,
                "rope_parameters": rope | {"partial_rotary_factor": share},
            },
            "smollm3": {
                "no_rope_layer_interval": some(2, 4),
                "use_sliding_window": draw(flag),
                "sliding_window": window,
            },
        }[family]
    )


def respell_as_before_version_5(config):
    rope = config.pop("rope_parameters", {})
    if "full_attention" in rope:
        config["rope_local_base_freq"], rope = rope["sliding_attention"]["rope_theta"], rope["full_attention"]
    config |= {name: rope.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in rope}
    kind = rope.pop("rope_type", "default")
    key = "rope_type" if "rope_local_base_freq" in config else "type"  # Version 5 overlooks a "type" in Gemma 3.
    config["rope_scaling"] = None if kind == "default" else {key: kind, **rope}


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=max(settings().max_examples // 25, 4), suppress_health_check=list(HealthCheck), deadline=None)
@given(data=st.data())
def test_logits(tmp_path_factory, family, data):
    folder = tmp_path_factory.mktemp(family)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **data.draw(configs(family)))
    made = transformers.AutoModelForCausalLM.from_config(config)
    stored_as = data.draw(st.sampled_from([torch.float32, torch.bfloat16, torch.float16]))
    for weight in made.parameters():
        weight.data = (torch.randn_like(weight) * 0.2 + (weight.data if weight.ndim == 1 else 0)).to(stored_as)
    made.save_pretrained(folder, max_shard_size=data.draw(st.sampled_from(["1GB", "10KB"])))
    saved = json.loads((folder / "config.json").read_text())
    of_text = saved.get("text_config", saved)
    if data.draw(st.booleans()):
        respell_as_before_version_5(of_text)
    for name in data.draw(st.sets(st.sampled_from(OPTIONAL))):
        of_text.pop(name, None)
    if "layer_types" not in of_text and family.startswith("gemma3"):
        of_text["sliding_window_pattern"] = of_text["_sliding_window_pattern"] = 2
    (folder / "config.json").write_text(json.dumps(saved))
    try:
        theirs = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager"
        )
        theirs(torch.ones((1, 1), dtype=torch.int64))
    except (TypeError, ValueError):  # As for sliding layers that have no window.
        reject()
    ids = torch.randint(3, 70, (1, LENGTHS[-1]))
    model = webnn.load(folder, webnn.create_context(device="cpu", threads=1))
    decoder = webnn.Decoder(model, max_length=LENGTHS[-1])
    for length in LENGTHS:
        with torch.no_grad():
            expected = theirs(ids[:, :length]).logits[0, -1].numpy()
        np.testing.assert_allclose(last_logits(model, ids[0, :length].tolist()), expected, atol=5e-4)
        np.testing.assert_allclose(decoder.feed(ids[0, decoder.length : length].tolist()), expected, atol=5e-4)
