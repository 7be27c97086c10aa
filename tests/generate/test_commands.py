"""`webnn-native generate` and `chat`, and the example."""

import io
import json
import re
import runpy
import sys
from pathlib import Path

import huggingface_hub
import pytest

from webnn_native.cli import generation, main

from . import models

HELLO = {"role": "user", "content": "Hello"}


@pytest.fixture
def command(capsys, folder, monkeypatch):
    def run(name, *arguments, given=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(given), "utf-8"))
        status = main([name, *map(str, [folder, *arguments]), "--no-cache", "--threads", "1"])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def shown(capsys):
    def show(text):
        generation._show(text + "\n")
        return capsys.readouterr().out

    return show


def test_generate(command, chat, shown):
    for arguments, prompt in (([], [HELLO]), (["--raw"], "Hello")):
        status, text, report = command("generate", "Hello", "--max-new-tokens", 9, *arguments)
        assert (status, text) == (0, shown(chat.generate(prompt, max_new_tokens=9)))
        assert re.fullmatch(r"9 new tokens, at [\d.]+ tokens a second\. It stopped at --max-new-tokens\.\n", report)
    assert shown("\x1b[2J\tx") == "\\x1b[2J\tx\n"


def test_a_schema_in_a_file(command, tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps({"enum": ["yes"]}), "utf-8-sig")
    assert command("generate", "Hello", "--json-schema", tmp_path / "schema.json")[:2] == (0, '"yes"\n')


def test_chat(command, chat, shown):
    messages = [{"role": "system", "content": "Be brief"}, HELLO]
    first = chat.generate(messages, max_new_tokens=5)
    messages += [{"role": "assistant", "content": first}, {"role": "user", "content": "More"}]
    wanted = shown(first) + shown(chat.generate(messages, max_new_tokens=5))
    given = b"\xef\xbb\xbfHello\r\n\nMore"
    assert command("chat", "--system", "Be brief", "--max-new-tokens", 5, given=given)[:2] == (0, wanted)


def test_a_long_chat_leaves_out_its_oldest_turns(command):
    status, _, report = command("chat", "--max-new-tokens", 5, given=b"Hello \xff\n" * 9 + b"x" * 300)
    assert (status, report.count("new tokens")) == (2, 9)
    assert "oldest turns" in report
    assert "too long" in report


@pytest.mark.parametrize("name", ["owner/repo", "hf://owner/repo", "hf://owner/repo/tokenizer.json"])
def test_a_tokenizer_from_the_hub(command, folder, tmp_path, monkeypatch, name):
    (folder / "tokenizer.json").unlink()
    assert "--tokenizer" in command("generate", "a")[2]
    (tmp_path / "snapshot").mkdir()
    models.save_tokenizer(tmp_path / "snapshot")
    snapshots = {"owner/repo": tmp_path / "snapshot"}
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda repository, **_: snapshots[repository])
    assert command("generate", "a", "--tokenizer", name, "--max-new-tokens", 1)[0] == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["chat"], "no chat template"),
        (["generate", "a", "--system", "b"], "needs a chat template"),
        (["generate", "a", "--temperature", "-1"], "temperature"),
        (["generate", "a", "--max-new-tokens", "0"], "--max-new-tokens"),
        (["generate", "a", "--tokenizer", "missing.json"], "cannot read the tokenizer missing.json"),
        (["generate", "a", "--json-schema", "missing.json"], "no file missing.json"),
        (["generate", "abc", "--max-length", "3"], "too long"),
    ],
)
def test_bad_usage(command, folder, arguments, message):
    (folder / "tokenizer_config.json").unlink()
    status, _, error = command(*arguments)
    assert status == 2
    assert message in error


def test_the_example(folder, chat, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["generate_text.py", str(folder), "--prompt", "Hello", "--tokens", "5"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "generate_text.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert chat.generate([HELLO], max_new_tokens=5) in printed
    assert "'sentiment': '" in printed
