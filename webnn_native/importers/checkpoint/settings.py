"""The settings of a checkpoint, each checked as it is read."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

from ...errors import NotSupportedError, OperationError

MAX_JSON_BYTES = 64 << 20
MAX_COUNT = 2**31 - 1
EXPORT_ADVICE = "Export the model to ONNX, as with `optimum-cli export onnx`, and load that"

_LEAST_NUMBER, _GREATEST_NUMBER = 1e-30, 1e30  # All between are float32 numbers, and so are their reciprocals.
_REQUIRED: Any = object()


def read_json(path: Path) -> dict[str, Any]:
    try:
        if not path.is_file():  # A pipe would keep the reader waiting.
            raise ValueError("there is no such file")
        if path.stat().st_size > MAX_JSON_BYTES:
            raise ValueError(f"it is larger than {MAX_JSON_BYTES >> 20} MiB")
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise OperationError(f"cannot read {path}: {error.strerror}") from error
    except json.JSONDecodeError as error:
        raise OperationError(f"cannot read {path}: it is not valid JSON ({error})") from error
    except ValueError as error:
        raise OperationError(f"cannot read {path}: {error}") from error
    except RecursionError as error:
        raise OperationError(f"cannot read {path}: it is nested too deeply") from error
    if not isinstance(content, dict):
        raise OperationError(f"cannot read {path}: it does not hold a JSON object")
    return content


class Settings:
    """A setting that is null counts as left out. Without a default it is then an error."""

    def __init__(self, path: Path, values: Mapping[str, Any], prefix: str = "") -> None:
        self.path, self._values, self._prefix = path, values, prefix
        self._read: set[str] = set()

    def with_defaults(self, defaults: Mapping[str, Any]) -> Settings:
        """A null stays null, as in transformers, where it may mean something other than the default."""
        return Settings(self.path, {**defaults, **self._values}, self._prefix)

    def with_prefix(self, prefix: str) -> Settings:
        """Those whose names start with it, by the rest of their names."""
        values = {name.removeprefix(prefix): value for name, value in self._values.items() if name.startswith(prefix)}
        return Settings(self.path, values, self._prefix + prefix)

    def is_list(self, name: str) -> bool:
        return isinstance(self._values.get(name), list)

    def __contains__(self, name: str) -> bool:
        return self._values.get(name) is not None

    def count(self, name: str, default: int = _REQUIRED, *, least: int = 1, most: int = MAX_COUNT) -> int:
        def fits(value: Any) -> bool:
            return _is_number(value) and least <= value <= most and value == int(value)

        return int(self._checked(name, default, f"a whole number from {least} to {most}", fits))

    def optional_count(self, name: str) -> int | None:
        return self.count(name) if name in self else None

    def number(self, name: str, default: float = _REQUIRED, *, may_be_zero: bool = False) -> float:
        def fits(value: Any) -> bool:
            return _is_positive(value) or (may_be_zero and _is_number(value) and value == 0)

        return float(self._checked(name, default, "a positive number", fits))

    def flag(self, name: str, default: bool = False) -> bool:
        return bool(self._checked(name, default, "true or false", lambda value: value in (True, False)))

    def text(self, name: str, default: str = _REQUIRED) -> str:
        return self._checked(name, default, "a string", lambda value: isinstance(value, str))

    def choice(self, name: str, known: Collection[str], default: str = _REQUIRED) -> str:
        if (value := self.text(name, default)) not in known:
            self.refuse(name, f"Those that are: {', '.join(known)}. {EXPORT_ADVICE}")
        return value

    def numbers(self, name: str, count: int) -> list[float]:
        def fits(value: Any) -> bool:
            return isinstance(value, list) and len(value) == count and all(map(_is_positive, value))

        return self._checked(name, _REQUIRED, f"a list of {count} positive numbers", fits)

    def items(self, name: str, at_least: int = 0) -> list[Any]:
        def fits(value: Any) -> bool:
            return isinstance(value, list) and len(value) >= at_least

        return self._checked(name, [], f"a list of {at_least} items" if at_least else "a list", fits)

    def section(self, name: str) -> Settings:
        values = self._checked(name, {}, "an object", lambda value: isinstance(value, dict))
        return Settings(self.path, values, f"{self._prefix}{name}.")

    def skip(self, *names: str) -> None:
        """These change no answer."""
        self._read.update(names)

    def unread(self) -> Iterator[tuple[str, Any]]:
        return ((name, value) for name, value in self._values.items() if name not in self._read and value is not None)

    def refuse(self, name: str, advice: str = EXPORT_ADVICE) -> NoReturn:
        raise NotSupportedError(f"{self.path}: {self._described(name)} is not implemented. {advice}")

    def fail(self, problem: str) -> NoReturn:
        raise OperationError(f"{self.path} is not valid: {problem}")

    def _described(self, name: str) -> str:
        return f"{self._prefix}{name} = {_SHORT.repr(self._values.get(name))}"

    def _checked(self, name: str, default: Any, wanted: str, fits: Callable[[Any], bool]) -> Any:
        self._read.add(name)
        if (value := self._values.get(name)) is None:
            return self.fail(f"it lacks {self._prefix}{name}") if default is _REQUIRED else default
        return value if fits(value) else self.fail(f"{self._described(name)} is not {wanted}")


_SHORT = reprlib.Repr()
_SHORT.maxstring, _SHORT.maxdict, _SHORT.maxlevel = 80, 8, 2


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _is_positive(value: Any) -> bool:
    return _is_number(value) and _LEAST_NUMBER <= value <= _GREATEST_NUMBER
