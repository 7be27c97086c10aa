"""Inputs and outputs in files, as people have them, and inputs that are made up."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from webnn_native.signature import MLOperandDescriptor
from webnn_native.tools.inputs import made_up_inputs

from ..helpers import noise
from ..tools.models import parsed

X = noise(3, 4)
Y = np.maximum(X @ noise(4, 40), 0)
RUN = "run --backend reference"


def save(name, text):
    onnx.save(onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {text}'), name)


@pytest.fixture
def two(command):
    """`two.onnx` has two inputs and two outputs."""
    save("two.onnx", "g (float[2] a, int64[2] n) => (float[2] q, int64[2] m) { q = Log(a) m = Neg(n) }")
    Path("a.json").write_text("[1, 0]")


@pytest.mark.parametrize(
    "option",
    ["--feed x.npy", "--feed x=x.npy", "--feed lr=3.npy", "--inputs x.npy", "--inputs bare.npz", "--feed x=in.npz"],
)
def test_an_array_for_the_only_input(command, option):
    np.save("x.npy", np.asfortranarray(X.astype(">f8")))
    np.save("lr=3.npy", X)
    np.savez("bare.npz", X)
    status, text = command(f"{RUN} m.onnx {option} --output y.npy")
    assert status == 0 and "made up" not in text
    np.testing.assert_allclose(np.load("y.npy"), Y, atol=1e-5)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_json_however_it_was_saved(command, encoding):
    for content in (X.tolist(), {"x": X.tolist()}):
        Path("x.json").write_text(json.dumps(content, indent="\t") + "\n\n", encoding, newline="\r\n")
        assert command(f"{RUN} m.onnx --feed x.json --output y.JSON")[0] == 0
        np.testing.assert_allclose(json.loads(Path("y.JSON").read_text())["y"], Y, atol=1e-5)


@pytest.mark.parametrize(("text", "expected"), [("[1.0, 2e3]", [-1, -2000]), (f"[{2**62 + 1}, 0]", [-(2**62) - 1, 0])])
def test_json_keeps_integers_and_infinities(command, two, text, expected):
    Path("n.json").write_text(text)
    assert command(f"{RUN} two.onnx --feed a=a.json --feed n=n.json --output out.json")[0] == 0
    assert json.loads(Path("out.json").read_text()) == {"q": [0.0, "-inf"], "m": expected}


def test_an_output_file_can_be_fed_again(command):
    save("same.onnx", "g (float[2] x) => (float[2] y) { y = Neg(x) }")
    Path("x.json").write_text('["inf", NaN]')
    assert command(f"{RUN} same.onnx --feed x.json --output y.json")[0] == 0
    assert command(f"{RUN} same.onnx --feed x=y.json --output z.results")[0] == 0
    np.testing.assert_array_equal(np.load("z.results")["y"], [np.inf, np.nan])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[1, 2, 3]", "must have the shape [2]; got [3]"),
        ("[1.5, 2]", "must be int64"),
        ("[[1, 2], [3]]", "different lengths"),
        ("[1, null]", "got null at index [1]"),
        ('[1, "2"]', 'got "2" at index [1]'),
        ("[1, 2,\n]", "line"),
        ("", "not valid JSON"),
        ('{"n": [1, 2], "n": [3, 4]}', "more than once"),
        ('{"b": [1, 2], "c": [3, 4]}', "none is named 'n'"),
        pytest.param("[" * 100 + "]" * 100, "n.json", id="deep"),
        pytest.param("[" * 100_000, "n.json", id="deeper"),
        (f"[1, {2**70}]", "does not fit"),
    ],
)
def test_bad_json(command, two, content, message):
    Path("n.json").write_text(content)
    status, text = command(f"{RUN} two.onnx --feed a=a.json --feed n=n.json")
    assert status == 2 and message in text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--feed a.json", "--feed NAME=a.json"),
        ("--feed b=a.json", "inputs are ['a', 'n']"),
        ("--feed a=a.json", "missing ['n']"),
        ("--feed a=a.json --feed a=a.json", "given twice"),
        ("--feed a=a.json --feed n=a.json --output a.json", "read as an input"),
        ("--output out.npy", "--cut"),
        ("--cut q,nowhere", "nowhere"),
    ],
)
def test_bad_options(command, two, options, message):
    status, text = command(f"{RUN} two.onnx {options}")
    assert status == 2 and message in text and Path("a.json").read_text() == "[1, 0]"


@pytest.mark.filterwarnings("ignore::webnn_native.FallbackWarning")
def test_an_output_that_is_a_sequence(command, two):
    save("s.onnx", "g (float[2] a) => (seq(float[2]) s) { s = SequenceConstruct(a, a) }")
    line = f"{RUN} s.onnx --feed a.json --output"
    assert command(f"{line} s.json")[0] == 0 and "only .json" in command(f"{line} s.npz")[1]
    assert json.loads(Path("s.json").read_text()) == {"s": [[1, 0], [1, 0]]}


def test_cut(command, two):
    assert command(f"{RUN} m.onnx --inputs in.npz --cut h --output h.npy")[0] == 0
    np.testing.assert_allclose(np.load("h.npy"), X @ noise(4, 40), atol=1e-5)
    assert command(f"{RUN} two.onnx --cut m --feed a.json --output m.npy")[0] == 0
    assert np.load("m.npy").tolist() == [-1, 0]


def test_a_failure_on_made_up_inputs_says_which_dim_to_give(command):
    save("w.onnx", "g (float[n, ?] x) => (float[n, 2] y) <float[3, 2] w = {1, 2, 3, 4, 5, 6}> { y = MatMul(x, w) }")
    status, text = command(f"{RUN} w.onnx")
    assert status == 2 and "--dim n=1 --dim 'x[1]=32'" in text
    assert command(f"{RUN} w.onnx --dim x[1]=3")[0] == 0


def made_up(**inputs):
    return made_up_inputs({name: MLOperandDescriptor(*described) for name, described in inputs.items()})


def test_made_up_inputs_suit_their_names():
    speech = made_up(ids=(("b", "n"), "int64"), input_lengths=(("b",), "int64"), scales=((3,), "float32"))
    assert speech["input_lengths"].tolist() == [speech["ids"].shape[1]] and (speech["scales"] == 1).all()
    stream = made_up(input=((None, None), "float32"), state=((2, None, 128), "float32"), sr=((), "int64"))
    assert (stream["input"].shape, stream["state"].shape, stream["sr"]) == ((1, 512), (2, 1, 128), 16000)
    assert made_up(x=((None, 3, None, None), "float32"))["x"].shape == (1, 3, 224, 224)
    assert made_up(x=((4, "batch_size"), "float32"))["x"].shape == (4, 1)
    with pytest.raises(TypeError, match="'words', which is string"):
        made_up(words=((1,), "string"))


@pytest.mark.filterwarnings("ignore::webnn_native.FallbackWarning")
def test_the_json_that_is_written_is_read_again(command):
    pytest.importorskip("onnxruntime")
    text = """(string[n] words, float[n] x, float[m, 3] none)
        => (string[n] same, seq(float[?]) parts, float[m, 3] empty)
        { same = Identity(words) twice = Concat<axis=0>(x, x) parts = SequenceConstruct(x, twice) empty = Neg(none) }"""
    onnx.save(parsed(text), "kinds.onnx")
    Path("in.json").write_text(json.dumps({"words": ["nan", "模型"], "x": [1, "inf"], "none": []}))
    assert command("run kinds.onnx --device cpu --inputs in.json --output out.json")[0] == 0
    written = json.loads(Path("out.json").read_text())
    assert written["same"] == ["nan", "模型"]
    check = "parity kinds.onnx --backend onnxruntime --device cpu --inputs in.json --expected out.json"
    assert command(check)[0] == 0
    Path("out.json").write_text(json.dumps(written | {"same": ["nan", "other"]}))
    status, shown = command(check)
    assert status == 1 and "'other'" in shown
