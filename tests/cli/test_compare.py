import copy
import json
import random
from pathlib import Path

import pytest

from webnn_native.tools import saved

from .results import cost, fell_back, model, parity_row, result, row, save, suite_row

RELEASED = Path(__file__).parents[1] / "released" / "results-0.2"
SLOWER = {"costs": {"run": cost(0.026)}}


@pytest.fixture
def compare(command):
    def run(old, new, options=""):
        save(old=old, new=new)
        return command(f"compare old.json new.json {options}")

    return run


@pytest.mark.parametrize(
    ("new", "named"),
    [
        (row(**SLOWER), "tflite: slower: a run takes 30% longer"),
        (row(costs={"run": cost(0.026, machine=0.6)}, median=0.008), "slower: a run takes 30% longer"),
        (row(median=0.02), "slower: a run on all its threads"),
        (row(peak_memory=130 << 20), "more memory: 100 MB, and now 130 MB"),
        (row(accuracy=0.01), "lost accuracy"),
        (row(accuracy="nan"), "lost accuracy"),
        (row(accuracy=0.03, precision="int8"), "lost accuracy"),
        (row(within_tolerance=False, fault="off by 3"), "off by 3"),
        (row(off_device=fell_back()), "an operator left its device: 1 erf [gelu/erf]"),
        (row(failure="it is not installed", device=None), "the backend vanished: it is not installed"),
        (row("openvino"), "tflite: the backend vanished"),
    ],
    ids=range(11),
)
def test_a_regression_is_named(compare, new, named):
    status, text = compare(result(row()), result(new))
    assert status == 1 and named in text and "1 regression." in text


@pytest.mark.parametrize(
    "new",
    [
        row(costs={"run": cost(0.022)}, peak_memory=110 << 20, accuracy=1e-5),
        row(costs={"run": cost(machine=2)}, median=0.02),
        row(median=0.05, was_busy=True),
        row(costs={"run": cost(0.024, memory=3)}),
        row(costs={"run": cost(0.026, noise=1.4)}),
    ],
    ids=["small changes", "a slower day", "a busy neighbour", "slower memory", "noise"],
)
def test_no_alarm_for(compare, new):
    status, text = compare(result(row(), row("reference")), result(new))
    assert status == 0 and "No regression." in text


def test_a_short_run_is_judged_warm_and_a_long_one_cold(compare):
    def timed(cold, warm):
        return result(row(costs={"run": cost(cold) | {"warm": cost(warm)["warm"]}}))

    assert compare(timed(2e-4, 1e-5), timed(3e-4, 1e-5))[0] == compare(timed(3e-3, 1e-3), timed(3e-3, 2e-3))[0] == 0
    assert compare(timed(2e-4, 1e-5), timed(2e-4, 2e-5))[0] == compare(timed(3e-3, 1e-3), timed(4e-3, 1e-3))[0] == 1


def test_the_limit_is_the_users(compare):
    assert compare(result(row()), result(row(**SLOWER)), "--max-slowdown 0.4")[0] == 0
    assert compare(result(row()), result(row()), "--max-slowdown nan")[0] == 2


def test_a_language_models_tokens_are_gated(compare):
    old, new = (result(row(costs={"run": cost(), "token": cost(seconds)})) for seconds in (0.01, 0.013))
    assert "slower: a token takes 30% longer" in compare(old, new)[1]
    assert "generation vanished" in compare(result(row(tokens_per_second=9)), result(row()))[1]


def test_one_operator_that_falls_back_does_not_hide_another(compare):
    old, new = (result(row(off_device=fell_back(op), fallback_share=0.1)) for op in ("erf", "tan"))
    assert "left its device: 1 tan" in compare(old, new)[1] and compare(old, old)[0] == 0


def test_models_are_paired_by_name_and_else_whatever_their_names(compare):
    def of(**rows):
        return result(*(own | {"model": name} for name, own in rows.items()), models=list(map(model, rows)))

    assert compare(of(a=row(), b=row(**SLOWER)), of(b=row(**SLOWER), a=row()))[0] == 0
    assert "slower" in compare(of(a=row()), of(c=row(**SLOWER)))[1]
    assert "b: vanished" in compare(of(a=row(), b=row()), of(a=row()))[1]


@pytest.mark.parametrize(
    ("changed", "said"),
    [({"processor": "M4"}, "different machines"), ({"models": [model(shape=(8, 4))]}, "different inputs")],
)
def test_unlike_results_are_said_to_be_so(compare, changed, said):
    status, text = compare(result(row()), result(row(**SLOWER, peak_memory=1 << 30), **changed))
    assert status == 0 and said in text
    assert compare(result(row()), result(row(off_device=fell_back()), **changed))[0] == 1


def test_other_values_leave_only_accuracy_out(compare):
    status, text = compare(result(row()), result(row(**SLOWER, accuracy=0.1), models=[model(inputs_hash="1")]))
    assert status == 1 and "different inputs" in text and "slower" in text and "lost accuracy" not in text


@pytest.mark.parametrize(
    ("new", "named"),
    [
        (parity_row(status="mismatch", op="mul", label="square"), "the first operator to go wrong is mul [square]"),
        (parity_row(status="skipped", note="no driver"), "the backend vanished: no driver"),
        (parity_row(accuracy=0.02), "lost accuracy"),
        (parity_row(off_device=fell_back()), "left its device"),
    ],
    ids=range(4),
)
def test_parity(compare, new, named):
    old, new = result(parity_row(off_device=[]), kind="parity"), result(new, kind="parity")
    status, text = compare(old, new)
    assert status == 1 and named in text and compare(new, new)[0] == compare(new, old)[0] == 0


def test_the_suite_of_operators(compare):
    old, new = (result(suite_row(abs="ok", tan=status), kind="parity-suite") for status in ("ok", "wrong"))
    assert "tan in float32: wrong" in compare(old, new)[1] and compare(new, new)[0] == 0
    assert compare(old, result(suite_row(abs="ok"), kind="parity-suite"))[0] == 0
    unclaimed = result(suite_row(abs="ok"), kind="parity-suite", operators=["abs", "tan"])
    assert "no longer supported" in compare(old, unclaimed)[1]
    assert compare(old, result(row()))[0] == 2


def test_a_released_result_is_a_gate_too(compare):
    old = json.loads((RELEASED / "bench.json").read_text())
    (new := copy.deepcopy(old))["results"][1]["median"] *= 1.3
    assert "tflite: slower: a run takes 30% longer" in compare(old, new)[1]
    status, text = compare(old, result(row("onnxruntime", 1e-6), machine=old["machine"]))
    assert status == 1 and "tflite: the backend vanished" in text and "1 regression." in text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_a_windows_shell_has_written(command, encoding):
    Path("a.json").write_text(json.dumps(result(row()), indent=1), encoding, newline="\r\n")
    assert command("compare a.json a.json")[0] == 0


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "not valid JSON"),
        ("[" * 100_000, "nested too deeply"),
        (" " * (saved.MAX_BYTES + 1), "larger than 16 MB"),
        ('{"x": [1]}', "not a result"),
        (json.dumps(result(row(), format_version=3)), "format version is 3"),
        (json.dumps(result(row(), format_version=0)), "format version is 0"),
        (json.dumps(result(row(median=-1))), "results[0].median"),
        (json.dumps(result(*[row()] * 1001)), "<= 1000"),
        (json.dumps(result(workers=[result(*[row()] * 1000)] * 6)), "more than 5000 rows"),
    ],
    ids=range(9),
)
def test_a_bad_file_is_refused(command, content, message):
    Path("bad.json").write_text(content)
    for line in ("compare bad.json bad.json", "report bad.json --output page.md"):
        status, text = command(line)
        assert status == 2 and message in text and "bad.json" in text and not Path("page.md").exists()


def damaged(document, draw):
    places, pending = [], [document := json.loads(json.dumps(document))]
    while pending:
        holder = pending.pop()
        keys = list(holder) if isinstance(holder, dict) else range(len(holder))
        places += [(holder, key) for key in keys]
        pending += [holder[key] for key in keys if isinstance(holder[key], dict | list)]
    holder, key = draw.choice(places)
    holder[key] = draw.choice([None, 0, -1, 1e-300, 1e308, 10**400, "inf", "nan", "", "\ud800", [], {}, [[]], True])
    if draw.random() < 0.2:
        del holder[key]
    return document


def test_damage_gives_an_answer_or_a_clear_error(command):
    rows = row(off_device=fell_back(), figures={"y": {"top1": 0.1, "kl": 0.1}}), row("other", tokens_per_second=9)
    documents = [json.loads(path.read_text()) for path in sorted(RELEASED.iterdir())]
    documents += [result(*rows), result(workers=[result(*rows, worker="0")], lost=[{"worker": "1", "reason": ""}])] * 3
    documents += [result(parity_row(status="mismatch", op="mul", off_device=fell_back()), kind="parity")]
    draw, statuses = random.Random(0), set()
    for _ in range(100):
        save(good=(document := draw.choice(documents)), bad=damaged(document, draw))
        for line in ("compare good.json bad.json", "compare bad.json good.json", "report bad.json --output page.md"):
            status, text = command(line)
            assert status != 2 or "bad.json" in text, text
            statuses.add(status)
    assert statuses == {0, 1, 2}
