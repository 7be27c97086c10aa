"""`report`: saved results as one page, in HTML that needs nothing else, or in Markdown."""

import re
from collections.abc import Sequence
from typing import Any

import jinja2

from ...text import printable
from ..saved import SavedFile
from .advice import advise
from .chart import draw
from .sections import sections, sources

_MOST_CHARTS = 12
_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;"}
# An underscore inside a word means nothing. The last three would become mentions, references and links on GitHub.
_MARKUP = re.compile(r"[&<>\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])")
_LINKING = re.compile(r"(@|#(?=\d)|\bwww|\bhttps?:|\bftp:|:(?=\w+:))", re.I)


def page(files: Sequence[SavedFile], is_html: bool, max_error: float) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."),
        autoescape=is_html,
        finalize=_as_html if is_html else _as_markdown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    found = sources(files)
    advice = advise(found, max_error)
    rankings = [(each, ranking) for each in advice for ranking in each.rankings if ranking.entries][:_MOST_CHARTS]
    return environment.get_template("page.html.jinja" if is_html else "page.md.jinja").render(
        files=[file.name for file in files],
        advice=advice,
        charts=[(each, ranking, draw(ranking, max_error) if is_html else None) for each, ranking in rankings],
        sections=list(sections(files, found)),
        max_error=max_error,
    )


def _as_html(value: Any) -> Any:
    """What has `__html__` is our own markup."""
    return value if hasattr(value, "__html__") else "-" if value is None else printable(str(value))


def _as_markdown(value: Any) -> str:
    escaped = _MARKUP.sub(lambda found: _ENTITIES.get(found[0], f"\\{found[0]}"), _as_html(value))
    return _LINKING.sub(r"\1&#8203;", escaped)
