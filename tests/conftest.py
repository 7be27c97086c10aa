import signal
import warnings

import pytest
from hypothesis import settings

import webnn_native as webnn
from webnn_native.compile import tracing
from webnn_native.passes.analysis.verifier import verify

from .helpers import require_installed

tracing.observers.append(verify)

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.register_profile("long", database=None, deadline=None, max_examples=5000)
settings.load_profile("seeded")

_ON_CORE_AI = ("test_backends_agree[", "test_a_name_gives_what_its_number_gives[")


@pytest.fixture(params=["reference", "onnxruntime", "tflite", "openvino", "coreai"])
def backend(request):
    """The name of each CPU backend. Those that are not installed are skipped."""
    require_installed(request.param)
    return request.param


@pytest.fixture
def context(backend):
    """Nothing falls back, but for the wide integers that OpenVINO lacks. Any other `FallbackWarning` is an error."""
    warnings.filterwarnings("ignore", ".* has no u?int(32|64)(, and|$)", webnn.FallbackWarning)
    with webnn.create_context(backend=backend, device="cpu", threads=2, fallback=backend == "openvino") as made:
        yield made


def pytest_collection_modifyitems(config, items):
    """OpenVINO takes minutes to compile what these build, so they run on it only if `-k` names it.

    So it is with Core AI and all but two kinds of random graphs.
    """
    slow = ("test_each_claimed_type_and_rank[", "test_a_long_chain_needs_no_recursion[")
    if "openvino" not in config.option.keyword:
        items[:] = [item for item in items if not (item.name.startswith(slow) and "openvino" in item.name)]
    if "coreai" not in config.option.keyword:
        items[:] = [item for item in items if not _is_on_core_ai(item) or item.name.startswith(_ON_CORE_AI)]


def _is_on_core_ai(item):
    return hasattr(item, "callspec") and item.callspec.params.get("backend") == "coreai"


@pytest.fixture
def interruptible():
    """A shell starts a background job with SIGINT ignored, and the loop would then never end."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture(autouse=True)
def quick_bench(monkeypatch):
    """`bench` starts no process and takes few samples. A test that is about either overrides this."""
    monkeypatch.setattr("webnn_native.tools.bench.starts.in_new_process", lambda function, *given: function(*given))
    monkeypatch.setattr("webnn_native.tools.bench.costs._MOST_ROUNDS", 2)
    monkeypatch.setattr("webnn_native.tools.bench.measure.PASSES", 2)
