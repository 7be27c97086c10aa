"""A user's JSON schema as the text that llguidance is given."""

import json
from collections.abc import Mapping
from typing import Any

from ..errors import ValidationError

MAX_CHARACTERS = 1 << 18
MAX_DEPTH = 100
MAX_PARTS = 5000  # Objects and booleans, which is what a schema inside another can be.

_TOO_LARGE = f"json_schema may have {MAX_CHARACTERS} characters, {MAX_PARTS} parts and {MAX_DEPTH} levels at most"
# With these, narrowing one part can widen the whole, or leave nothing that fits it.
_COMBINING = ('"allOf":', '"oneOf":', '"not":', '"if":')
_OPENING = {"additionalProperties", "patternProperties", "unevaluatedProperties", "minProperties", "const", "enum"}
_LARGEST_EXACT = 2**53  # llguidance holds each number as a float64.
_LITERAL, _UPPER, _LOWER = ("const", "enum"), ("maximum", "exclusiveMaximum"), ("minimum", "exclusiveMinimum")


def schema_text(schema: object) -> str:
    if isinstance(schema, str):
        schema = _parsed(schema)
    if isinstance(schema, bool):
        schema = {} if schema else {"enum": []}
    if not isinstance(schema, Mapping):
        raise ValidationError(f"json_schema must be a dict, or its JSON text; got {type(schema).__name__}")
    # llguidance would take options from the schema, one of which lets it skip the keywords that it cannot enforce.
    text = _within_limits({key: value for key, value in schema.items() if key != "x-guidance"})
    content = _with_exact_integers(json.loads(text))
    text = json.dumps(content, separators=(",", ":"))
    return json.dumps(content) if not any(word in text for word in _COMBINING) and _close_objects(content) else text


def _parsed(text: str) -> object:
    if len(text) > MAX_CHARACTERS:
        raise ValueError(_TOO_LARGE)
    try:
        return json.loads(text.removeprefix("\N{BYTE ORDER MARK}"))
    except RecursionError:
        raise ValueError(_TOO_LARGE) from None
    except ValueError as error:
        raise ValueError(f"json_schema is not JSON: {error}") from error


def _within_limits(schema: dict[str, Any]) -> str:
    """It is written piece by piece, since a small object that has the same one in many places makes a huge text."""
    pieces, length, depth, parts = [], 0, 0, 0
    try:
        for piece in json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).iterencode(schema):
            pieces.append(piece)
            length, depth = length + len(piece), depth + (piece[0] in "[{") - (piece[-1] in "]}")
            parts += piece[0] == "{" or piece.endswith(("true", "false"))
            if length > MAX_CHARACTERS or depth > MAX_DEPTH or parts > MAX_PARTS:
                break
        else:
            return "".join(pieces).encode().decode()
    except (TypeError, ValueError) as error:
        raise ValueError(f"json_schema is not JSON: {error}") from error
    raise ValueError(_TOO_LARGE)


def _with_exact_integers(part: Any, key: str = "") -> Any:
    """A loose bound, such as that of int64, is drawn in. No other number may change."""
    if isinstance(part, dict):
        return {name: _with_exact_integers(item, key if key in _LITERAL else name) for name, item in part.items()}
    if isinstance(part, list):
        return [_with_exact_integers(item, key) for item in part]
    if not isinstance(part, int) or abs(part) <= _LARGEST_EXACT or key not in (*_LITERAL, *_UPPER, *_LOWER):
        return part
    if key not in (_UPPER if part > 0 else _LOWER):
        raise ValueError(f"json_schema cannot be used: its {key} has {part}, and integers are exact only up to 2**53")
    return _LARGEST_EXACT if part > 0 else -_LARGEST_EXACT


def _close_objects(schema: Any) -> bool:
    """Give an object that lists its properties no others, which a model would go on inventing. What fits then fitted
    before. It is False where two parts describe one object, so that neither lists all.
    """
    if isinstance(schema, list):
        return all(map(_close_objects, schema))
    if not isinstance(schema, dict):
        return True
    if schema.keys() & {"$ref", "anyOf"} and schema.keys() & {"properties", "required", "items", *_OPENING}:
        return False
    listed, required = schema.get("properties"), schema.get("required", [])
    if listed and isinstance(listed, dict) and isinstance(required, list) and not schema.keys() & _OPENING:
        schema["additionalProperties"] = not all(str(name) in listed for name in required)
    named = (schema.get(key) for key in ("properties", "$defs", "definitions"))
    inner = [list(parts.values()) for parts in named if isinstance(parts, dict)]
    return _close_objects([*inner, *map(schema.get, ("items", "prefixItems", "anyOf", "additionalProperties"))])
