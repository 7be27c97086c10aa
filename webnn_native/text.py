"""Text for people to read."""

from collections.abc import Iterable, Sequence


def printable(text: str) -> str:
    """`text` with its control characters spelled out, so that a label cannot move the cursor or forge a row."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def table(headers: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    from tabulate import tabulate

    cells = [["-" if cell is None else printable(str(cell)) for cell in row] for row in rows]
    return tabulate(cells, headers, disable_numparse=True)
