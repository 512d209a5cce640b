"""Dataclasses from what a user wrote, in YAML, JSON or --model_args. Every key and type is checked."""

import contextlib
import dataclasses
import math
import types
import typing
from collections.abc import Mapping
from typing import Any, Literal, TypeVar

from deconiep_lm_eval.credentials import without_secrets
from deconiep_lm_eval.errors import DeconIEPError, did_you_mean, excerpt

T = TypeVar("T")
_WORDS = {int: "a whole number", float: "a finite number", str: "text", bool: "true or false"}


def key_name(key: object) -> str:
    return str(key).strip().lower().replace("-", "_")


def built(cls: type[T], given: object, where: str) -> T:
    """A class with a `shorthand` also takes a bare value, as that field. An empty value is an absent one."""
    if not isinstance(given, Mapping) and hasattr(cls, "shorthand"):
        given = {cls.shorthand: given}  # type: ignore[attr-defined]
    if not isinstance(given, Mapping):
        raise _wrong(where, "keys with values", given)
    fields = {field.name: field for field in dataclasses.fields(cls)}  # type: ignore[arg-type]
    hints, values = typing.get_type_hints(cls), {}
    for key, value in given.items():
        if "=" in str(key):  # What follows may be a token.
            raise DeconIEPError(f"{where} has a value that YAML split at a comma. Put quotes around that value.")
        if (name := key_name(key)) not in fields:
            known = f" It takes {', '.join(fields)}." if fields else " It takes none."
            raise DeconIEPError(f"{where} has an unknown key {excerpt(str(key))}.{did_you_mean(name, fields)}{known}")
        if name in values:
            raise DeconIEPError(f"{where} has the key '{name}' twice. Keep one.")
        if value is not None:
            values[name] = _checked(value, hints[name], f"{where}: {name}")
    for name, field in fields.items():
        if name not in values and field.default is field.default_factory is dataclasses.MISSING:
            raise DeconIEPError(f"{where} has no '{name}'. Add it.")
    try:
        return cls(**values)
    except DeconIEPError as error:
        raise DeconIEPError(f"{where}: {error}") from None


def _checked(value: Any, hint: Any, where: str) -> Any:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if hint is Any:
        return value
    if origin in (types.UnionType, typing.Union):  # Only ever with None.
        return _checked(value, arguments[0], where)
    if origin is Literal:
        word = "off" if value is False else value  # YAML reads a bare `off` as false.
        if not isinstance(word, str) or word.lower() not in arguments:
            raise _wrong(where, f"one of {', '.join(arguments)}", value)
        return word.lower()
    if origin is tuple:
        entries = value if isinstance(value, list | tuple) else [value]
        return tuple(_checked(entry, arguments[0], f"{where}, entry {n}") for n, entry in enumerate(entries, 1))
    if origin is dict:
        if not isinstance(value, Mapping):
            raise _wrong(where, "keys with values", value)
        return {str(key): _checked(inner, arguments[1], f"{where}: {key}") for key, inner in value.items()}
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return built(hint, {} if value is None else value, where)
    if hint in (int, float) and type(value) in (int, str):  # YAML reads 1e-3 as text.
        with contextlib.suppress(ValueError, OverflowError):
            value = hint(value)
    if type(value) is not hint or (hint is float and not math.isfinite(value)):
        raise _wrong(where, _WORDS[hint], value)
    return value


def _wrong(where: str, wanted: str, value: Any) -> DeconIEPError:
    # A nested value is not shown: YAML's aliases can make a huge one from a few lines.
    text = "" if isinstance(value, list | Mapping) else without_secrets(str(value))
    shown = "a list" if isinstance(value, list) else "a mapping" if isinstance(value, Mapping) else excerpt(text)
    return DeconIEPError(f"{where} must be {wanted}, but is {shown}.")
