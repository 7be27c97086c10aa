"""Einsum, as transpositions and matmuls taken from left to right."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ....ir import dims
from ....ops import Builder, MLOperand
from ..node import Invalid, OnnxNode, lowers
from .indexing import positions_along
from .matrix import product

_BROADCAST_LABELS = "76543210"  # For the axes that an ellipsis stands for, which line up from the right.


class _Term(NamedTuple):
    operand: MLOperand
    labels: str

    def sizes(self, labels: Iterable[str]) -> list[dims.Dim]:
        return [self.operand.shape[self.labels.index(label)] for label in labels]


@lowers("Einsum")
def _einsum(n: OnnxNode) -> MLOperand:
    b, operands = n.b, n.operands()
    written, result = _parse(n.attribute("equation"), [len(operand.shape) for operand in operands])
    terms = [_without_repeats(b, _Term(operand, labels)) for operand, labels in zip(operands, written)]
    total = terms[0]
    for index, term in enumerate(terms[1:], start=2):
        total = _contract(b, total, term, needed=result + "".join(later.labels for later in terms[index:]))
    return _ordered(b, _summed(b, total, result), result)


def _parse(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms, widest = [], ""
    for term, rank in zip(left.split(","), ranks):
        covered = _BROADCAST_LABELS[8 - (rank - len(term) + 3) :] if "..." in term else ""
        terms.append(term.replace("...", covered))
        widest = max(widest, covered, key=len)
    counts = Counter("".join(terms))
    once = sorted(label for label, count in counts.items() if count == 1 and label not in widest)
    result = right.replace("...", widest) if arrow else widest + "".join(once)
    fits = left.count(",") + 1 == len(ranks) and list(map(len, terms)) == list(ranks)
    if not fits or not set(result) <= set(counts) or len(set(result)) < len(result):
        raise Invalid(f"the equation {equation!r} does not fit inputs of the ranks {list(ranks)}")
    return terms, result


def _without_repeats(b: Builder, term: _Term) -> _Term:
    """Take the diagonal wherever a label appears twice."""
    x, labels = term
    while repeated := next((label for label in labels if labels.count(label) > 1), None):
        first, last = labels.index(repeated), labels.rindex(repeated)
        on_diagonal = b.equal(positions_along(b, x.shape, first), positions_along(b, x.shape, last))
        x = b.reduce_sum(b.where(on_diagonal, x, b.constant(0, x.data_type)), axes=[last])
        labels = labels[:last] + labels[last + 1 :]
    return _Term(x, labels)


def _summed(b: Builder, term: _Term, needed: str) -> _Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in needed]
    kept = "".join(label for label in term.labels if label in needed)
    return _Term(b.reduce_sum(term.operand, axes=axes), kept) if axes else term


def _ordered(b: Builder, term: _Term, labels: Sequence[str]) -> MLOperand:
    return b.transpose(term.operand, permutation=[term.labels.index(label) for label in labels])


def _contract(b: Builder, left: _Term, right: _Term, needed: str) -> _Term:
    # A label of size 1 on one side is broadcast, which comes to the same as that side not having it.
    def unbroadcast(term: _Term, other: _Term) -> str:
        return "".join(k for k in other.labels if k not in term.labels or term.sizes(k) != [1] or other.sizes(k) == [1])

    def trimmed(term: _Term, other: _Term) -> _Term:
        dropped = set(other.labels) - set(unbroadcast(term, other))
        return _summed(b, term, "".join(set(needed + other.labels) - dropped))

    left, right = trimmed(left, right), trimmed(right, left)
    left, right = _summed(b, left, needed + right.labels), _summed(b, right, needed + left.labels)
    batch = [label for label in left.labels if label in right.labels and label in needed]
    inner = [label for label in left.labels if label in right.labels and label not in needed]
    rows = [label for label in left.labels if label not in right.labels]
    columns = [label for label in right.labels if label not in left.labels]

    def as_matrices(term: _Term, first: list[str], second: list[str]) -> MLOperand:
        shape = [*term.sizes(batch), dims.product(term.sizes(first)), dims.product(term.sizes(second))]
        return b.reshape(_ordered(b, term, batch + first + second), shape)

    result = product(b, as_matrices(left, rows, inner), as_matrices(right, inner, columns))
    return _Term(b.reshape(result, left.sizes(batch + rows) + right.sizes(columns)), "".join(batch + rows + columns))
