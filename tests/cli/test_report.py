"""The page, as text and in a real browser."""

import json
import re
import shutil
from pathlib import Path

import pytest

from .results import fell_back, model, parity_row, result, row, save, suite_row

RELEASED = Path(__file__).parents[1] / "released" / "results-0.2"
ODD = '</td><script>document.title="ran"</script><img src=x> | [a](b) **c** @d $e$ {{ 7*7 }}\n# f'
FORMS = [model(), model("fast.onnx", original="m.onnx")]


def forms(fast_median=0.004, **changed):
    rows = row("openvino", 0.012), row(), row(median=fast_median, model="fast.onnx", accuracy=0.03)
    rough = row(median=0.001, model="fast.onnx", precision="int4", accuracy=0.3)
    return result(*rows, rough, row("broken", 0.002, within_tolerance=False), models=FORMS, **changed)


def markdown(command, options="", **documents):
    save(**documents)
    assert command(f"report {' '.join(f'{name}.json' for name in documents)} --output page.md {options}")[0] == 0
    return Path("page.md").read_text("utf-8")


def test_it_advises_the_fastest_that_is_accurate_on_the_best_machine(command):
    page = markdown(command, server=forms(), laptop=forms(0.003, processor="M4"))
    assert page.startswith("## What to ship\n\n**Ship fast.onnx on tflite**, on M4, 2 cores")
    assert "(int4), at 1.000 ms, but its error is above 0.05" in page and "| server.json | Z1," in page
    assert "**Ship m.onnx on tflite**" in markdown(command, "--max-error 0.01", server=forms())
    assert "No form of m.onnx is fit to ship" in markdown(command, "--max-error 0", server=forms())


def test_it_does_not_advise_what_parity_faults(command):
    faulty = result(parity_row(status="mismatch", op="mul", label="square"), kind="parity", models=FORMS[1:])
    page = markdown(command, bench=forms(), parity=faulty)
    assert "**Ship m.onnx on tflite**" in page and "the first operator to diverge is mul \\[square\\]" in page


def test_the_conformance_matrix(command):
    rows = suite_row(abs="ok", tan="wrong"), suite_row("openvino", abs="ok")
    page = markdown(command, suite=result(*rows, kind="parity-suite"))
    assert "| operator | tflite, cpu | openvino, cpu |" in page and "| tan | wrong float32 | - |" in page


def with_odd_names():
    odd = {"models": [model(ODD)], "processor": ODD}
    return {
        "bench": result(row(ODD, off_device=fell_back(ODD, ODD)), row("b", failure=ODD), **odd),
        "parity": result(parity_row(ODD, "mismatch", ODD, ODD), kind="parity", **odd),
        "suite": result(suite_row(ODD, **{ODD: "wrong"}), kind="parity-suite"),
    }


def test_names_stay_text_in_markdown(command):
    parser = pytest.importorskip("markdown_it").MarkdownIt().enable("table")
    tokens = parser.parse(markdown(command, **with_odd_names()))
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} == {"text", "strong_open", "strong_close"}
    texts = [child.content.replace("\N{ZERO WIDTH SPACE}", "") for child in inline]
    assert ODD.replace("\n", "\\n") in texts and "html_block" not in {token.type for token in tokens}


def test_it_replaces_no_result_and_needs_a_known_suffix(command):
    Path("page.md").write_text(content := json.dumps(forms()))
    assert command("report page.md --output page.md")[0] == 2 and Path("page.md").read_text() == content
    assert "must end in .html or .md" in command("report page.md --output page.pdf")[1]


@pytest.fixture
def browser():
    api = pytest.importorskip("playwright.sync_api")
    if not (program := next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)):
        pytest.skip("there is no Chromium")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


def lightness(colour):
    return sum(map(int, re.findall(r"\d+", colour)[:3])) / 765


def test_the_page_in_a_browser(command, browser):
    pytest.importorskip("matplotlib")
    save(forms=forms(), **with_odd_names())
    files = f"forms.json bench.json parity.json suite.json {shutil.copy(RELEASED / 'profile.json', 'profile.json')}"
    assert command(f"report {files} --output page.html")[0] == 0
    page, requests, complaints = browser.new_page(offline=True), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.goto(Path("page.html").absolute().as_uri())
    assert len(requests) == 1 and not complaints and page.locator("script, img, a").count() == 0
    assert ODD.replace("\n", "\\n") in page.inner_text("#advice") and page.locator("td.bar").count() == 2
    for width, scheme in ((1280, "light"), (1280, "dark"), (360, "light"), (360, "dark")):
        page.set_viewport_size({"width": width, "height": 640})
        page.emulate_media(color_scheme=scheme)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        answer, chart = page.locator(".answer").first, page.locator(".chart svg").first
        assert answer.inner_text() == "Ship fast.onnx on tflite" and answer.bounding_box()["y"] < 300
        assert 250 < chart.bounding_box()["width"] <= width
        paper = lightness(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        label = chart.locator("text", has_text="error").evaluate("text => getComputedStyle(text).fill")
        assert (paper < 0.5) == (scheme == "dark") and abs(lightness(label) - paper) > 0.5
