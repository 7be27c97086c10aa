"""`optimize`. No test depends on a time: one precision is named, or `speeds` says which form is faster."""

import json
import math
import pickle
import types

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import webnn_native as webnn
from webnn_native.importers import optimization_record
from webnn_native.importers.optimization_record import recorded_backend, recorded_precisions
from webnn_native.optimizer import kernels, search, trials
from webnn_native.passes.optimize.precision.integers import largest_pairs
from webnn_native.quantize import equalization
from webnn_native.tools.inputs import made_up_inputs

from ..decoding import models as decoders
from ..helpers import needs, noise
from .models import Sketch, encoder, noise_for, picture_classifier, run_in_baseline, sentences, sound_encoder


@pytest.fixture(autouse=True)
def speeds(monkeypatch):
    """In place of timing. A model is as fast as the sum of what its operators' precisions are worth."""
    worth = {"int8": 1.0, "uint8": 0.1, "int4": 2.0}

    def score(model):
        weights = model._source.model.weights.values()
        return 1 + sum(worth.get(r.data_type, 0) for r in model.placement) + sum(w.data_type == "int8" for w in weights)

    monkeypatch.setattr(
        trials.Trials, "speed", lambda _, model, rival: trials.Speedup(*[score(model) / score(rival)] * 3)
    )
    return worth


def error_of(pairs):
    """The root mean square over the channels of the error against each one's own spread, for the worst output."""
    pairs, errors = list(pairs), []
    for name in (name for name, array in pairs[0][1].items() if array.dtype.kind == "f"):
        got, exact = (
            np.concatenate([p[side][name].reshape(-1, p[side][name].shape[-1]) for p in pairs]) for side in (0, 1)
        )
        spread = exact.astype(np.float64).var(0) if len(exact) > 3 else exact.var()
        errors.append(np.mean(np.square(got - exact, dtype=np.float64).mean(0) / spread) ** 0.5)
    return max(errors)


def error_on(examples, fast, model):
    return error_of((fast.run(example), model.run(example)) for example in examples)


def types_of(model):
    return {record.label: record.data_type for record in model.placement}


def in_int8(model, examples, backend="tflite", **options):
    return webnn.optimize(model, examples, **{"precisions": ["int8"], "backends": [backend]} | options)


@pytest.fixture
def model():
    return webnn.load(encoder(), needs("tflite"))


def test_the_error_is_as_reported_and_holds_on_other_examples(backend):
    model = webnn.load(encoder(), needs(backend))
    fast = in_int8(model, sentences(0), backend, max_error=0.02)
    assert 0 < fast.optimization.error <= 0.02 and error_on(sentences(1), fast, model) <= fast.optimization.error
    assert (fast.inputs, fast.outputs, fast.optimization.backend) == (model.inputs, model.outputs, backend)
    assert {types_of(fast)[label] for label in ("table", "first", "second", "third", "fragile")} == {"int8"}
    assert model.optimization is None
    # Without the examples, the outliers make it far worse. OpenVINO's scale for each group of channels contains them.
    rounded = webnn.load(encoder(), needs(backend, precision="int8"))
    assert error_on(sentences(1), rounded, model) > (0.04 if backend == "openvino" else 0.06)


def test_the_operator_that_hurts_most_stays_exact(model, monkeypatch):
    monkeypatch.setattr(search, "_SMOOTHING_GAINS", ())
    fast = in_int8(model, sentences(0), max_error=0.03)
    assert fast.optimization.error <= 0.03
    assert [types_of(fast)[label] for label in ("first", "second", "third", "fragile")] == ["int8"] * 3 + ["float32"]
    assert "fragile" in str(fast.optimization).partition("kept its precision")[2]


def test_it_is_exact_if_nothing_fits(model):
    fast = webnn.optimize(model, sentences(0, 1), max_error=1e-9, backends=["tflite"])
    assert (fast.optimization.error, fast.optimization.speedup) == (0, 1)
    assert error_on(sentences(1), fast, model) < 1e-6


@pytest.mark.parametrize(("worth", "is_used"), [(9, True), (0, False)])
def test_int4_is_mixed_in_where_it_is_faster_and_fits(model, speeds, worth, is_used):
    speeds["int4"] = worth
    examples = [{"ids": example["ids"][:, :12]} for example in sentences(0)]
    fast = webnn.optimize(model, examples, backends=["tflite"], max_error=0.1)
    assert set(types_of(fast).values()) & {"int4", "int8"} == ({"int4", "int8"} if is_used else {"int8"})
    assert error_on(examples, fast, model) <= 0.1


@pytest.mark.parametrize(("make", "precision"), [(encoder, search.PAIRED), (picture_classifier, search.STATIC_7)])
def test_weights_are_smaller_where_onnx_runtime_would_overflow(make, precision, monkeypatch):
    monkeypatch.setattr(kernels, "overflows_in_onnx_runtime", lambda: True)
    monkeypatch.setattr(trials.Trials, "speed", lambda *_: trials.Speedup(2, 2, 2))
    model = webnn.load(make(), needs("onnxruntime"))
    examples = sentences(0) if make is encoder else noise_for(model, 0)
    precisions = ["exact", search.family(precision)]
    fast = webnn.optimize(model, examples, backends=["onnxruntime"], precisions=precisions, max_error=0.1)
    assert precision in str(fast.optimization).splitlines()[1]
    filters = [w for w in fast._source.model.weights.values() if w.data_type == "int8" and 1 < w.shape[0] < 1024]
    largest = max(np.abs(weight.array()).max() for weight in filters)
    if precision == search.PAIRED:
        assert (
            largest > 64
            and max(largest_pairs(weight.array().T).max() for weight in filters if len(weight.shape) == 2) <= 128
        )
    else:
        assert largest == 64


@pytest.mark.parametrize("precision", ["exact", "float16", "bfloat16", "int8", "int4", "int8-static"])
@pytest.mark.parametrize(("make", "opset"), [(encoder, 11), (encoder, 20), (sound_encoder, 11)])
def test_a_saved_model_runs_in_baseline_onnx_runtime(precision, make, opset, tmp_path):
    model = webnn.load(make(opset), needs("tflite"))
    examples = sentences(0, 2) if make is encoder else noise_for(model, 0, 2)
    fast = webnn.optimize(model, examples, precisions=[precision], max_error=math.inf)
    fast.save(path := tmp_path / "fast.onnx")
    onnx.checker.check_model(path)
    assert error_of((run_in_baseline(path, x), model.run(x)) for x in examples) <= 1.5 * fast.optimization.error + 1e-5
    assert (fast.optimization.error > 0) == (precision != "exact")
    assert set(fast.optimization._precisions.values()) <= {precision, "int8" if precision == "int8-static" else ""}


def test_loading_or_unpickling_gives_the_same_model(model, tmp_path, monkeypatch):
    fast, (example,) = in_int8(model, sentences(0)), sentences(1, 1)
    fast.save(path := tmp_path / "fast.onnx")
    assert path.stat().st_size < 0.35 * encoder().ByteSize()
    loaded, unpickled = webnn.load(path, webnn.create_context(device="cpu")), pickle.loads(pickle.dumps(fast))
    for again in (loaded, unpickled):
        np.testing.assert_array_equal(again.run(example)["y"], fast.run(example)["y"])
        assert types_of(again).items() >= types_of(fast).items() and again.metadata["license"] == "MIT"
        assert str(again.optimization) == str(fast.optimization)
        assert again.optimization.speedup_interval == fast.optimization.speedup_interval
    metadata = {entry.key: entry.value for entry in onnx.load(path).metadata_props}
    assert recorded_backend(metadata) == "tflite"
    monkeypatch.setattr(optimization_record, "processor_identity", lambda: "another")
    assert recorded_backend(metadata) is None and recorded_precisions(metadata)["first"] == "int8"


def test_four_bits_are_saved_with_small_scales_and_load_onto_their_kernel(tmp_path):
    s = Sketch()
    s("MatMul", "x", s.weights(4096, 2080), name="y")  # Its scales are too many to fold.
    model = webnn.load(s.model({"x": [1, 4096]}, {"y": [1, 2080]}), needs("tflite"))
    (example,) = examples = noise_for(model, 0, 1)
    fast = webnn.optimize(model, examples, precisions=["int4"], backends=["tflite"], max_error=math.inf)
    fast.save(path := tmp_path / "fast.onnx")
    assert 8 * path.stat().st_size < 4.6 * 4096 * 2080
    np.testing.assert_array_equal(webnn.load(path, needs("tflite")).run(example)["y"], fast.run(example)["y"])


@pytest.mark.parametrize("text", ["", "[]", '{"format_version": 2, "precisions": {"a": "int8"}}', "[" * 100_000])
def test_a_record_that_cannot_be_read_is_ignored(text):
    assert recorded_precisions({optimization_record.KEY: text}) == {}


@pytest.mark.parametrize("make", [picture_classifier, sound_encoder])
def test_static_int8_exports_with_no_float_operator_inside(make, tmp_path):
    model = webnn.load(make(), needs("tflite"))
    fast = webnn.optimize(model, noise_for(model, 0), precisions=["int8-static"], max_error=math.inf)
    fast.build().export(tmp_path / "npu.tflite")
    from ai_edge_litert.interpreter import Interpreter

    baseline = Interpreter(str(tmp_path / "npu.tflite"))
    kinds = {tensor["index"]: tensor["dtype"] for tensor in baseline.get_tensor_details()}
    made = [(op["op_name"], kinds[op["outputs"][0]]) for op in baseline._get_ops_details()]
    inside = made[made.index(("QUANTIZE", np.int8)) : -1]
    assert {kind for _, kind in inside} == {np.int8}
    assert {name for name, _ in made[: -len(inside) - 1]} <= {"RESHAPE", "TRANSPOSE"}
    (example,) = noise_for(model, 1, 1)
    got, exact = baseline.get_signature_runner()(**example)["y"], model.run(example)["y"]
    assert np.linalg.norm(got - exact) < 0.05 * np.linalg.norm(exact)


@pytest.mark.parametrize("precision", ["int8", "int4", "int8-static"])
def test_a_nan_is_not_rounded_to_a_number(precision, tmp_path):
    s = Sketch()
    s("MatMul", "x", s.weights(32, 32), name="y")
    model = webnn.load(s.model({"x": [4, 32]}, {"y": [4, 32]}), needs("tflite"))
    fast = webnn.optimize(model, noise_for(model, 0), precisions=[precision], backends=["tflite"], max_error=math.inf)
    fast.save(tmp_path / "fast.onnx")
    for either in (fast, webnn.load(tmp_path / "fast.onnx", needs("tflite"))):
        with pytest.raises(TypeError, match=r"input 'x' has NaN at index \[0, 0\]"):
            either.run({"x": np.where(np.eye(4, 32), np.nan, 1)})


def test_the_result_is_applied_built_and_compared_as_any_model(model):
    fast, (example,) = in_int8(model, sentences(0)), sentences(1, 1)
    builder = webnn.MLGraphBuilder(needs("tflite"))
    applied = builder.build(fast.apply(builder, {"ids": builder.input("ids", [1, 24], "int64")}))
    for graph in (applied, fast.build({"batch": 1, "length": 24})):
        np.testing.assert_allclose(graph._context.compute(graph, example)["y"], fast.run(example)["y"], atol=1e-5)
    assert webnn.parity(fast, example, backends=["tflite"], device="cpu").ok


def test_a_tflite_model_and_a_float16_one(tmp_path):
    context = needs("tflite")
    webnn.load(sound_encoder(), context).build().export(tmp_path / "m.tflite")
    s, half = Sketch(), (TensorProto.FLOAT16, [4, 32])
    s("MatMul", s("MatMul", "x", noise(32, 32).astype(np.float16)), noise(32, 32).astype(np.float16), name="y")
    for source in (tmp_path / "m.tflite", s.model({"x": half}, {"y": half})):
        model = webnn.load(source, context)
        fast = in_int8(model, noise_for(model, 0), max_error=0.02)
        assert (fast.inputs, fast.outputs) == (model.inputs, model.outputs)
        assert 1e-3 < error_on(noise_for(model, 1), fast, model) < 0.015
        assert {r.label for r in fast.placement if r.data_type == "int8"} == fast.optimization._precisions.keys()


@pytest.mark.filterwarnings("ignore::webnn_native.FallbackWarning")
def test_a_model_with_host_steps():
    s = Sketch()
    x = s("Cast", "x", to=TensorProto.FLOAT)
    chosen = s("Compress", s.linear(x, 32, 32, "before"), "keep", axis=0)
    s("Identity", s.linear(chosen, 32, 16, "after"), name="y")
    s("Identity", "word", name="same")
    word = (TensorProto.STRING, [1])
    inputs = {"x": (TensorProto.DOUBLE, [6, 32]), "keep": (TensorProto.BOOL, [6]), "word": word}
    model = webnn.load(s.model(inputs, {"y": ["kept", 16], "same": word}), needs("onnxruntime"))
    examples = [{"x": noise(6, 32) + n, "keep": np.arange(6) > n, "word": np.array(["a"])} for n in range(3)]
    fast = in_int8(model, examples, "onnxruntime")
    assert 0 < error_on(examples, fast, model) <= 0.05 and (fast.inputs, fast.outputs) == (model.inputs, model.outputs)
    assert types_of(fast)["before"] == types_of(fast)["after"] == "int8"


@pytest.mark.parametrize("make", [decoders.written_out, decoders.merged])
def test_a_decoder_runs_on_an_optimised_model(make, tmp_path):
    model, ids = webnn.load(make(tmp_path), needs("tflite")), decoders.prompt(6)
    sizes = {"batch": 1, "new": 6, "past": 0, "total": 6}
    example = made_up_inputs(model.inputs, {k: v for k, v in sizes.items() if k in str(model.inputs)})
    example |= {name: np.array([False]) for name in example if name == "use_cache_branch"}
    decoder = webnn.Decoder(in_int8(model, [example], max_error=0.1), max_length=16)
    others = {name: array for name, array in example.items() if name == "encoder_hidden_states"}
    logits, exact = decoder.feed(ids, others), webnn.Decoder(model, max_length=16).feed(ids, others)
    assert 0 < error_of([({"": logits}, {"": exact})]) < 0.1
    assert "int8" in {record.data_type for record in decoder.placement}


def test_an_index_out_of_range_names_its_example(model):
    with pytest.raises(TypeError, match=r"example 1 does not fit.*5000"):
        in_int8(model, [*sentences(0, 1), {"ids": np.array([[5000]])}])


def test_a_metric_takes_the_place_of_the_error(model):
    def worst(got, exact):
        return np.abs(got["y"] - exact["y"]).max()

    fast = in_int8(model, iter(sentences(0)), metric=worst, max_error=0.03)
    assert 0 < fast.optimization.error <= 0.03
    assert np.mean([worst(fast.run(x), model.run(x)) for x in sentences(1)]) <= 0.03
    with pytest.raises(TypeError, match="metric must return a number"):
        in_int8(model, sentences(0), metric=lambda got, exact: "good")


@pytest.mark.parametrize("metric", ["kl", "top1", "cosine"])
def test_a_named_metric_is_limited_and_reported(model, metric):
    fast = in_int8(model, sentences(0), metric=metric, max_error=0.2)
    assert (
        fast.optimization._figures["y"][metric] <= fast.optimization.error <= 0.2 and types_of(fast)["first"] == "int8"
    )
    assert ("a cosine of 0.99" if metric == "cosine" else "the same top class") in str(fast.optimization)


def test_evaluate_limits_the_share_of_a_score_that_is_lost(model, monkeypatch):
    def score(candidate):
        return 80 * (1 - error_on(sentences(1), candidate, model))

    monkeypatch.setattr(search, "_SMOOTHING_GAINS", ())
    fast = in_int8(model, sentences(0), evaluate=score, max_error=0.03)
    assert 0 < fast.optimization.error == pytest.approx(1 - score(fast) / 80, abs=1e-5) and score(fast) >= 0.97 * 80
    assert types_of(fast)["fragile"] == "float32"


@pytest.mark.parametrize("judge", ["metric", "evaluate"])
def test_what_the_user_measures_decides_which_operator_is_spared(judge):
    s = Sketch()
    for name in "ab":
        s("MatMul", "x", s.weights(32, 32), name=name)
    model = webnn.load(s.model({"x": [8, 32]}, {"a": [8, 32], "b": [8, 32]}), needs("tflite"))
    examples = noise_for(model, 0)
    for name, other in ("ab", "ba"):

        def metric(got, exact, name=name):
            return np.abs(got[name] - exact[name]).max()

        given = metric if judge == "metric" else lambda m: 1 - metric(m.run(examples[0]), model.run(examples[0]))
        fast = in_int8(model, examples, max_error=1e-4, **{judge: given})
        assert fast.optimization._precisions == {other: "int8"}


def test_channels_of_unlike_sizes_share_a_fixed_scale():
    s, sizes = Sketch(), np.geomspace(0.03, 30, 16)[:, None, None, None]
    x = s("Relu", s("Conv", "x", s.weights(16, 8, 1, 1) * sizes))
    s("Conv", x, s.weights(8, 16, 1, 1) / np.sqrt(sizes).swapaxes(0, 1), name="y")
    model = webnn.load(s.model({"x": [1, 8, 8, 8]}, {"y": [1, 8, 8, 8]}), needs("tflite"))

    def error():
        fast = webnn.optimize(model, noise_for(model, 0), precisions=["int8-static"], backends=["tflite"], max_error=9)
        return error_on(noise_for(model, 1), fast, model)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(equalization, "_STRENGTH", 0)
        plain = error()
    assert error() < 0.7 * plain


@pytest.mark.parametrize("report", [3, {}, {"error": "none"}])
def test_a_damaged_report_is_left_out(report):
    written = sound_encoder()
    onnx.helper.set_model_props(written, optimization_record.write_record({}, None, report))
    assert webnn.load(written, needs("reference")).optimization is None


@pytest.mark.parametrize("copies", [1, 5])
def test_no_weight_is_fitted_to_a_lone_example(model, copies):
    results = [in_int8(model, sentences(seed, 1) * copies, max_error=9).run(sentences(2)[0])["y"] for seed in (0, 1)]
    np.testing.assert_array_equal(*results)


def test_a_mask_that_the_examples_never_use_still_masks():
    s = Sketch()
    scores = s("Add", s.linear("x", 32, 32, "scores"), s("Mul", s("Sub", "keep", np.float32(1)), np.float32(100)))
    s("Identity", s.linear(s("Softmax", scores), 32, 32, "mixed"), name="y")
    model = webnn.load(s.model({"x": [8, 32], "keep": [8, 32]}, {"y": [8, 32]}), needs("tflite"))
    examples = [{"x": np.roll(noise(8, 32), n) / 4, "keep": np.ones((8, 32), np.float32)} for n in range(8)]
    fast = webnn.optimize(model, examples, precisions=["int8-static"], backends=["tflite"], max_error=math.inf)
    masked = [example | {"keep": np.float32(noise(8, 32) > -1)} for example in examples]
    assert "mixed" in fast.optimization._precisions and error_on(masked, fast, model) < 0.25


def test_a_weight_that_the_examples_replace_stays_an_input():
    s = Sketch()
    s("Add", s("MatMul", "x", noise(32, 256)), noise(256), name="y")
    written = s.model({"x": [4, 32]}, {"y": [4, 256]})
    bias = written.graph.initializer[-1].name
    written.graph.input.append(onnx.helper.make_tensor_value_info(bias, TensorProto.FLOAT, [256]))
    model = webnn.load(written, needs("tflite"))
    examples = [{"x": np.roll(noise(4, 32), n), bias: np.full(256, n, np.float32)} for n in range(6)]
    fast = in_int8(model, examples)
    assert 0 < error_on([*examples, {"x": noise(4, 32)}], fast, model) < 0.05


GOOD = {"x": noise(1, 8, 33)}


@pytest.mark.parametrize(
    ("examples", "options", "message"),
    [
        ([], {}, "no examples"),
        (GOOD, {}, r"give \[example\]"),
        ([GOOD, {"z": GOOD["x"]}], {}, "example 1 does not fit"),
        ([GOOD, {"x": noise(1, 8, 5)}], {}, "example 1 does not fit.*shape"),
        ([GOOD, {"x": GOOD["x"] * math.nan}], {}, "example 1 has NaN in its input 'x'"),
        *(([GOOD], {"max_error": value}, "max_error must be a positive") for value in (0, -1, math.nan, "0.1", None)),
        ([GOOD], {"seconds": 0}, "seconds must be a positive"),
        ([GOOD], {"precisions": "int8"}, "precisions must be a list"),
        ([GOOD], {"precisions": ["int3"]}, "int3"),
        ([GOOD], {"backends": []}, "backends must be a list"),
        ([GOOD], {"metric": 3}, "metric must be a function"),
        ([GOOD], {"metric": "l2"}, "or one of kl, top1, cosine"),
        ([GOOD], {"metric": "kl", "evaluate": len}, "takes the place of metric"),
    ],
)
def test_bad_arguments_are_refused_before_the_search(examples, options, message, monkeypatch):
    monkeypatch.delattr(search.Search, "run")
    with pytest.raises(TypeError, match=message):
        webnn.optimize(webnn.load(sound_encoder(), needs("reference")), examples, **options)


@pytest.mark.parametrize("seconds", [0.5, 15, 30, 200])
def test_it_stops_at_its_time_limit_with_the_best_so_far(model, seconds, monkeypatch):
    """On a clock that only runs of a model advance, by a second each."""
    clock, run = [0], webnn.Model.run
    fake = types.SimpleNamespace(monotonic=lambda: clock[0])
    for module in ("", ".trials", ".search", ".sensitivity"):
        monkeypatch.setattr(f"webnn_native.optimizer{module}.time", fake)
    monkeypatch.setattr(webnn.Model, "run", lambda *arguments: clock.append(clock.pop() + 1) or run(*arguments))
    fast = in_int8(model, sentences(0), seconds=seconds, max_error=0.005)
    assert clock[0] <= seconds + 1 and ("ran out of time" in str(fast.optimization)) == (seconds < 200)
    assert error_on(sentences(0), fast, model) <= 0.005


def test_ctrl_c_leaves_the_model_as_it_was(model, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    before = model.run(sentences(0)[0])
    monkeypatch.setattr(trials.Trials, "speed", interrupt)
    with pytest.raises(KeyboardInterrupt):
        in_int8(model, sentences(0))
    np.testing.assert_array_equal(model.run(sentences(0)[0])["y"], before["y"])


def test_the_report_is_saved_and_drawn(model, tmp_path):
    report = in_int8(model, sentences(0, 1), max_error=math.inf).optimization
    report.save(tmp_path / "report.json")
    saved = json.loads((tmp_path / "report.json").read_text())
    assert (saved["format_version"], saved["kind"], saved["error"]) == (1, "optimize", report.error)
    assert [trial["precision"] for trial in saved["trials"]] == ["exact", "int8"]
    pytest.importorskip("matplotlib")
    report.plot(tmp_path / "report.png")
    assert (tmp_path / "report.png").read_bytes().startswith(b"\x89PNG")
