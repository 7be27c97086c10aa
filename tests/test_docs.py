"""The manual. A `python` block runs here. A `py` block needs hardware or is a fragment, and is only parsed."""

import ast
import re
import shlex
import tomllib
from pathlib import Path

import numpy as np
import pytest

from webnn_native import cli
from webnn_native.importers import hub

from . import operator_page
from .generate import models as language_models
from .helpers import noise, save_sentence_encoder, save_small_model

ROOT = Path(__file__).parent.parent
PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    ROOT / "examples" / "README.md",
    *sorted((ROOT / "docs").glob("*.md")),
]

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


@pytest.fixture
def files_of_the_reader(tmp_path, monkeypatch):
    """Small stand-ins for the models and examples that the pages name."""
    monkeypatch.chdir(tmp_path)
    save_small_model(tmp_path / "model.onnx")
    Path("examples").mkdir()
    np.savez("examples/0.npz", x=noise(8, 4))

    def download(name):
        if "Instruct" in name.repository:
            return language_models.save_checkpoint(tmp_path / "chat", length=1024)
        return save_sentence_encoder(tmp_path / "from-the-hub.onnx")

    monkeypatch.setattr(hub, "download_model", download)


@each_page
@pytest.mark.filterwarnings("ignore::webnn_native.FallbackWarning")
@pytest.mark.usefixtures("files_of_the_reader")
def test_its_code_runs(page):
    code = "\n".join(blocks(page, "python"))
    for package in ("torch", "onnxscript") if "import torch" in code else ():
        pytest.importorskip(package)
    exec(compile(code, page.name, "exec"), {})
    ast.parse("\n".join(blocks(page, "py")))


def test_the_commands_and_extras_that_they_name_exist():
    text = "\n".join(
        block for page in PAGES for language in ("sh", "console", "yaml") for block in blocks(page, language)
    )
    commands, extras = re.findall(r"webnn-native ([a-z].*)", text), re.findall(r"pip install .*\[([\w,]+)\]", text)
    parser, project = cli._parser(), tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    assert {parser.parse_args(shlex.split(line, comments=True)).command for line in commands} >= {cli.demo, cli.compare}
    assert (
        {"all"} < {extra for listed in extras for extra in listed.split(",")} <= set(project["optional-dependencies"])
    )


@each_page
def test_its_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_the_operator_page_is_current():
    assert operator_page.PAGE.read_text() == operator_page.page(), "run: python -m tests.operator_page"
