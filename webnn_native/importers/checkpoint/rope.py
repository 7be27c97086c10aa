"""The frequencies of rotary position embeddings, with each kind of scaling, as transformers computes them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...ir.data_types import Array
from .settings import Settings


@dataclass(frozen=True, eq=False)
class Rope:
    """A position turns each pair of a head's elements by the position times that pair's frequency."""

    frequencies: Array
    amplitude: float = 1.0  # A factor on the cosines and the sines.
    # Once a run has a position of `limit` or more, all its positions turn by `long_frequencies` or, if there is a
    # `stretch`, by frequencies whose base grows with the length.
    limit: int = 0
    long_frequencies: Array | None = None
    stretch: float = 0.0


class _Unscaled(NamedTuple):
    frequencies: Array
    base: float
    max_length: int
    trained_length: int


def rope_settings(config: Settings) -> Settings:
    """Before version 5, transformers wrote `rope_scaling`, and the base beside it."""
    older, newer = config.section("rope_scaling"), config.section("rope_parameters")
    return older if any(older.unread()) else newer


def read_rope(
    config: Settings,
    rope: Settings,
    head_width: int,
    default_base: float,
    *,
    may_be_partial: bool = False,
    aliases: Mapping[str, str] | None = None,
) -> Rope:
    """`aliases` has a family's own names for kinds of scaling."""
    holder = rope if "partial_rotary_factor" in rope else config
    share = holder.number("partial_rotary_factor", 1.0)
    if share != 1 and not may_be_partial:
        holder.refuse(
            "partial_rotary_factor", "transformers lacks it for this family too. Remove it to turn whole heads"
        )
    width, base = int(head_width * share), rope.number("rope_theta", default_base)
    if width % 2 or not 0 < width <= head_width:
        config.fail(f"the rotary embedding cannot turn {width} elements of a head of {head_width} in pairs")
    if base <= 1:
        config.fail(f"rope_theta = {base} is not above 1")
    aliases = {"su": "longrope", **(aliases or {})}
    kind = rope.choice("rope_type" if "rope_type" in rope else "type", [*_SCALINGS | aliases], "default")
    max_length, trained = config.count("max_position_embeddings"), "original_max_position_embeddings"
    trained_length = config.count(trained, rope.count(trained, max_length, least=2), least=2)
    powers = (base ** (np.arange(0, width, 2, dtype=np.float32) / width).astype(np.float64)).astype(np.float32)
    with np.errstate(all="ignore"):
        scaled = _SCALINGS[aliases.get(kind, kind)](rope, _Unscaled(1 / powers, base, max_length, trained_length))
    if not np.isfinite(scaled.frequencies).all():
        config.fail("its rotary scaling gives frequencies that are not finite")
    rope.skip("type", "finetuned")
    for name, value in rope.unread():
        if (name, value) != ("factor", 1):
            rope.refuse(
                name, f"It is no setting of the rotary scaling {kind!r}. Remove it, or export the model to ONNX"
            )
    return scaled


def _default(rope: Settings, plain: _Unscaled) -> Rope:
    return Rope(plain.frequencies)


def _linear(rope: Settings, plain: _Unscaled) -> Rope:
    return Rope(plain.frequencies / rope.number("factor"))


def _dynamic(rope: Settings, plain: _Unscaled) -> Rope:
    return Rope(plain.frequencies, limit=plain.max_length, stretch=rope.number("factor"))


def _llama3(rope: Settings, plain: _Unscaled) -> Rope:
    """Pairs that turned often over the trained length keep their frequency, and those that turned seldom are slowed."""
    seldom, often = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if often < seldom:
        rope.fail("high_freq_factor is below low_freq_factor")
    turns = plain.trained_length * plain.frequencies / (2 * math.pi)
    return Rope(
        _blended(plain.frequencies, rope.number("factor"), 1 - np.clip((turns - seldom) / (often - seldom), 0, 1))
    )


def _yarn(rope: Settings, plain: _Unscaled) -> Rope:
    factor, pairs = rope.number("factor", plain.max_length / plain.trained_length), len(plain.frequencies)

    def pair_that_turns(name: str, default: int) -> float:
        turns = rope.number(name, 0, may_be_zero=True) or default
        return pairs * math.log(plain.trained_length / (2 * math.pi * turns), plain.base)

    def gain(slope: float) -> float:
        return 1 + 0.1 * slope * math.log(max(factor, 1))

    first, last = pair_that_turns("beta_fast", 32), pair_that_turns("beta_slow", 1)
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs, dtype=np.float32) - first) / (last - first or 0.001), 0, 1)
    own, shared = (rope.number(name, 0, may_be_zero=True) for name in ("mscale", "mscale_all_dim"))
    amplitude = rope.number("attention_factor", gain(own) / gain(shared) if own and shared else gain(1))
    return Rope(_blended(plain.frequencies, factor, slowed), amplitude)


def _longrope(rope: Settings, plain: _Unscaled) -> Rope:
    factor = rope.number("factor", plain.max_length / plain.trained_length)
    amplitude = math.sqrt(1 + math.log(max(factor, 1), max(plain.trained_length, 2)))
    short, long = (
        plain.frequencies / np.array(rope.numbers(name, len(plain.frequencies)), np.float32)
        for name in ("short_factor", "long_factor")
    )
    amplitude = rope.number("attention_factor", amplitude)
    return Rope(short, amplitude) if np.array_equal(short, long) else Rope(short, amplitude, plain.trained_length, long)


def _blended(frequencies: Array, factor: float, slowed: Array) -> Array:
    return frequencies / factor * slowed + frequencies * (1 - slowed)


_SCALINGS: dict[str, Callable[[Settings, _Unscaled], Rope]] = {
    "default": _default,
    "linear": _linear,
    "dynamic": _dynamic,
    "yarn": _yarn,
    "llama3": _llama3,
    "longrope": _longrope,
}
