"""`optimize`: the fastest way to run a model on this machine, within an error that the user sets."""

from __future__ import annotations

import numbers
import os
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, cast

from numpy.typing import ArrayLike

from ..backends.base import PRECISIONS
from ..backends.registry import available_backends, tried_unasked
from ..errors import FallbackWarning, NotSupportedError
from ..ir.data_types import Array
from ..model import Model
from ..ops.call import Call
from ..padding import padding_of
from ..quantize.accuracy import NAMED_METRICS

if TYPE_CHECKING:
    from .trials import Trials

SEARCHED_PRECISIONS = (*PRECISIONS, "int8-static")


def optimize(
    model: Model,
    examples: Iterable[Mapping[str, ArrayLike]] | Iterable[str],
    *,
    max_error: float = 0.05,
    metric: Literal["kl", "top1", "cosine"] | Callable[[dict[str, Array], dict[str, Array]], float] | None = None,
    evaluate: Callable[[Model], float] | None = None,
    backends: Sequence[str] | None = None,
    precisions: Sequence[str] | None = None,
    seconds: float = 300,
    tokenizer: str | os.PathLike[str] | None = None,
) -> Model:
    """The fastest form of `model`, with its context's threads and device, whose error is at most `max_error`.

    The result is a new model, which is exact if nothing lower fits. Its `optimization` says what was tried.

    Args:
        model: From `load`. It is left as it is.
        examples: Real inputs, each as `Model.run` takes them. Half calibrate and half judge; 16 is a good number.
            For a model of text they may be strings.
        max_error: Of the worst output: each channel's error over its own spread, or for integers the share that
            differ. For logits, 0.05 allows a KL divergence of 0.02.
        metric: What is limited instead: the KL divergence, the share of changed top classes, one less the cosine, or
            the mean of `metric(got, exact)`, on the results of one example.
        evaluate: `evaluate(model)` gives a score, higher being better. `max_error` is then the share that may be lost.
        backends: Those to try. By default, all that have the device.
        precisions: Those to try, of the context's values and `"int8-static"`, which has fixed scales for activations.
            With only one, no other is mixed in, and it is used even if it is slower here.
        seconds: The time limit. When it is reached, the result is the best so far.
        tokenizer: For texts: a file, a folder or a repository. By default, the one that came with the model.
    """
    # These import onnx, which is slow to.
    from tqdm import tqdm

    from ..quantize.source import QuantizedSource
    from .examples import read_examples
    from .report import Optimization
    from .search import Search
    from .trials import Trials

    start, call = time.monotonic(), Call(None, "optimize", "")
    if not isinstance(model, Model):
        call.fail(f"model must be a Model, from load() or load_torch(); got {type(model).__name__}")
    for name, number in (("max_error", max_error), ("seconds", seconds)):
        if isinstance(number, bool) or not isinstance(number, numbers.Real) or not number > 0:
            call.fail(f"{name} must be a positive number; got {number!r}")
    if not (metric is None or callable(metric) or (isinstance(metric, str) and metric in NAMED_METRICS)):
        call.fail(f"metric must be a function of (got, exact), or one of {', '.join(NAMED_METRICS)}; got {metric!r}")
    if evaluate is not None and (metric is not None or not callable(evaluate)):
        call.fail("evaluate must be a function of a model, and takes the place of metric")
    allowed = _choices(call, "precisions", precisions, SEARCHED_PRECISIONS) or SEARCHED_PRECISIONS
    named = _choices(call, "backends", backends, [info.name for info in available_backends()])
    given = read_examples(model, examples, tokenizer)

    layout = "{percentage:3.0f}%|{bar:20}| {elapsed}, {desc}"  # Of the time limit.
    with (
        tqdm(total=1, bar_format=layout, leave=False, disable=None, miniters=0) as bar,
        warnings.catch_warnings(action="ignore", category=FallbackWarning),
    ):

        def show(doing: str) -> None:
            bar.set_description_str(doing, refresh=False)
            bar.update(min((time.monotonic() - start) / seconds, 1) - bar.n)

        trials = Trials(model, given, metric, evaluate, seconds - (time.monotonic() - start), show)
        names = _backends_to_try(trials, named, allowed)
        search = Search(trials, float(max_error), names, allowed)
        result = search.run()
    best = search.best
    result._optimization = report = Optimization(
        best.error or 0.0,
        best.speedup.ratio,
        result._context._candidates.first.name,
        float(max_error),
        len(given.inputs),
        {operator.label: precision for operator, precision in best.choice.precisions.items()},
        tuple(search.kept()),
        tuple(search.log),
        time.monotonic() - start,
        search.ran_out_of_time,
        model._source.files,
        best.speedup[1:],
        len(trials.held_out),
        best.figures,
        0.0 if model._skipper else _share_of_padding(model, given.inputs),
    )
    cast(QuantizedSource, result._source).report = report._as_record()
    return result


def _share_of_padding(model: Model, examples: Sequence[Mapping[str, Any]]) -> float:
    paddings = (padding_of(example, model.outputs) for example in examples)
    return sum(1 - float(padding.visible.mean()) for padding in paddings if padding) / len(examples)


def _choices(call: Call, name: str, given: Any, choices: Sequence[str]) -> list[str] | None:
    if given is None:
        return None
    if isinstance(given, str) or not isinstance(given, Iterable) or not (items := list(given)):
        call.fail(f"{name} must be a list of one or more of {', '.join(choices)}; got {given!r}")
    return list(dict.fromkeys(call.check_choice(f"each of {name}", item, choices) for item in items))


def _backends_to_try(trials: Trials, named: Sequence[str] | None, precisions: Sequence[str]) -> list[str]:
    """The model's own comes first, unless that is the reference."""
    from .kernels import has_precision

    own = trials.own_backend
    known = available_backends() if named or own.is_only_for_checking() else tried_unasked()
    present = [info.name for info in known if own.device in info.devices or info.name == own.name]
    for info in available_backends():
        if named and info.name in named and info.name not in present:
            raise NotSupportedError(
                f"optimize: the backend {info.name!r} is not available: {info.reason or f'it has no {own.device}'}"
            )
    names = list(named or [name for name in present if name != "reference"] or present)
    # Only the reference can tell the error of a precision that this machine has no kernel for.
    may_simulate = not named and len(precisions) == 1 and "reference" in present
    if may_simulate and not any(has_precision(trials.context(name)._candidates.first, *precisions) for name in names):
        names.append("reference")
    return sorted(names, key=lambda name: (name == "reference", name != own.name))
