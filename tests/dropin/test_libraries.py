"""Real clients under the patch, on small random models, against their own answers with ONNX Runtime."""

import pickle

import numpy as np
import onnx
import pytest

import webnn_native as webnn

from ..helpers import noise
from .test_session import parse

pytestmark = [pytest.mark.usefixtures("ort"), pytest.mark.filterwarnings("ignore:.*found in sys.modules")]

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "cat", "sat", "on", "a", "mat"]
TEXTS = ["the cat sat on a mat", "a cat", "mat"]


def assert_ran_here(session):
    assert isinstance(session, webnn.InferenceSession) and len(session.model.placement)


@pytest.fixture
def transformers():
    pytest.importorskip("torch").manual_seed(0)
    return pytest.importorskip("transformers")


@pytest.fixture
def bert(transformers, tmp_path):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(WORDS), **sizes)).save_pretrained(tmp_path)
    (tmp_path / "vocab.txt").write_text("\n".join(WORDS))
    transformers.BertTokenizerFast.from_pretrained(tmp_path, model_max_length=16).save_pretrained(tmp_path)
    return str(tmp_path)


def test_sentence_transformers_exports_optimises_and_encodes(bert):
    pytest.importorskip("optimum.onnxruntime")
    library = pytest.importorskip("sentence_transformers")

    def load(file):
        return library.SentenceTransformer(bert, backend="onnx", model_kwargs={"file_name": f"onnx/{file}.onnx"})

    with webnn.patch_onnxruntime():
        library.SentenceTransformer(bert, backend="onnx").save_pretrained(bert)
        library.export_optimized_onnx_model(load("model"), "O3", bert, file_suffix="fused")
        library.export_dynamic_quantized_onnx_model(load("model"), "avx2", bert, file_suffix="int8")
    for file in ("model", "model_fused", "model_int8"):
        with webnn.patch_onnxruntime():
            ours = load(file)
        np.testing.assert_allclose(ours.encode(TEXTS), load(file).encode(TEXTS), atol=1e-4)
        assert_ran_here(ours[0].auto_model.session)


@pytest.mark.parametrize("use_io_binding", [False, True])
def test_optimum_generates(transformers, tmp_path, use_io_binding):
    kind = pytest.importorskip("optimum.onnxruntime").ORTModelForCausalLM
    config = transformers.GPT2Config(vocab_size=50, n_embd=32, n_layer=1, n_head=2, initializer_range=0.5)
    (eager := transformers.GPT2LMHeadModel(config).eval()).save_pretrained(tmp_path)
    with webnn.patch_onnxruntime():
        ours = kind.from_pretrained(tmp_path, export=True, use_io_binding=use_io_binding)
    prompts = pytest.importorskip("torch").tensor([[0, 0, 7], [4, 5, 6]])
    arguments = {"attention_mask": (prompts > 0).long(), "max_new_tokens": 5, "pad_token_id": 0}
    assert ours.generate(prompts, **arguments).tolist() == eager.generate(prompts, **arguments).tolist()
    assert_ran_here(ours.session)


def test_fastembed_embeds(bert, tmp_path):
    library = pytest.importorskip("fastembed")
    model = parse("(int64[B, S] input_ids, int64[B, S] attention_mask) => (y) { y = Gather(table, input_ids) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(noise(len(WORDS), 384), "table"))
    onnx.save(model, tmp_path / "model.onnx")

    def load():
        return library.TextEmbedding("sentence-transformers/all-MiniLM-L6-v2", bert, specific_model_path=bert)

    with webnn.patch_onnxruntime():
        ours = load()
    np.testing.assert_allclose(list(ours.embed(TEXTS)), list(load().embed(TEXTS)), atol=1e-6)
    assert_ran_here(ours.model.model)


def save_face_models(folder):
    """A detector and a recogniser with the inputs and outputs by which insightface knows them."""
    heads = [(width, stride) for width in (1, 4, 10) for stride in (8, 16, 32)]
    body = "".join(
        f"p{i} = AveragePool<kernel_shape=[{stride}, {stride}], strides=[{stride}, {stride}]>(x) "
        f"c{i} = Conv(p{i}, w{i}) t{i} = Transpose<perm=[0, 2, 3, 1]>(c{i}) r{i} = Reshape(t{i}, s{i}) "
        f"y{i} = Sigmoid(r{i}) "
        for i, (_, stride) in enumerate(heads)
    )
    outputs = ", ".join(f"float[?, {width}] y{i}" for i, (width, _) in enumerate(heads))
    detector = parse(f'(float[1, 3, "?", "?"] x) => ({outputs}) {{ {body} }}')
    for i, (width, _) in enumerate(heads):
        for name, array in {f"w{i}": 9 * noise(2 * width, 3, 1, 1), f"s{i}": np.array([-1, width])}.items():
            detector.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    onnx.save(detector, folder / "detector.onnx")
    text = "(float[N, 3, 112, 112] x) => (float[N, 3] y) { p = GlobalAveragePool(x) y = Flatten(p) }"
    onnx.save(parse(text), folder / "recogniser.onnx")


def test_insightface_finds_faces_and_pickles_its_sessions(tmp_path):
    library = pytest.importorskip("insightface")
    save_face_models(tmp_path)
    image = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)

    def analyse():
        app = library.app.FaceAnalysis(str(tmp_path), providers=["CPUExecutionProvider"])
        app.prepare(ctx_id=-1, det_size=(64, 64))
        boxes, _ = app.det_model.detect(image)
        recogniser = pickle.loads(pickle.dumps(app.models["recognition"]))
        return boxes, recogniser.get_feat(image), recogniser.session

    with webnn.patch_onnxruntime():
        *ours, session = analyse()
    for a, b in zip(ours, analyse()):
        np.testing.assert_allclose(a, b, atol=1e-4)
    assert len(ours[0])
    assert_ran_here(session)
