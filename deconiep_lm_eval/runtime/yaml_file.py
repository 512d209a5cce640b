"""A YAML file that a user wrote, within limits, and the line of each of its values."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from ruamel.yaml import YAML, CommentedMap, CommentedSeq, MappingNode, ScalarNode, SequenceNode
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.resolver import VersionedResolver

from deconiep_lm_eval.runtime.errors import DeconIEPError, excerpt
from deconiep_lm_eval.runtime.validation import key_name

MAX_BYTES, MAX_DEPTH, MAX_VALUES = 2**20, 20, 20_000


class _HarnessResolver(VersionedResolver):
    """Types bare values as PyYAML does in the harness's task files: `off` is false, but `n` and `1e-3` are text."""

    processing_version = (1, 1)
    versioned_resolver = yaml.SafeLoader.yaml_implicit_resolvers


def read_yaml(path: Path) -> tuple[Any, Any]:
    """The file as plain dicts, lists and scalars, and as a document for `line_of`."""
    if path.stat().st_size > MAX_BYTES:
        raise DeconIEPError(f"{path} is over the limit of {MAX_BYTES:,} bytes for a config. Check the path.")
    plain, with_lines = YAML(typ="safe", pure=True), YAML(typ="rt")
    plain.Resolver = with_lines.Resolver = _HarnessResolver
    plain.max_depth = MAX_DEPTH + 1  # It counts the root.
    try:
        # Before any value is built, since a few aliases can stand for billions.
        for count, depth in enumerate(_checked_depths(plain.compose(path)), 1):
            if depth > MAX_DEPTH or count > MAX_VALUES:
                raise DeconIEPError(f"{path} is over the limit of {MAX_VALUES:,} values, {MAX_DEPTH} deep. Split it.")
        return plain.load(path), with_lines.load(path)
    except MaxDepthExceededError:
        raise DeconIEPError(f"{path} is nested more than {MAX_DEPTH} deep. Flatten it.") from None
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise DeconIEPError(f"{path}{line}: not valid YAML ({error.problem}). Mend it.") from None
    except YAMLError:
        raise DeconIEPError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def line_of(document: Any, *steps: str | int) -> int:
    """The line of the value at these keys and positions, or else of the nearest value that holds it."""
    line = document.lc.line
    for step in steps:
        positions = document.lc.data if isinstance(document, CommentedMap | CommentedSeq) else None
        if keys := [key for key in positions or () if key_name(key) == key_name(step)]:
            line, document = document.lc.data[keys[0]][0], document[keys[0]]
    return int(line) + 1


def _checked_depths(node: Any, depth: int = 0) -> Iterator[int]:
    """The depth of each node, with aliases written out. Raises at a key that is repeated or is not a scalar."""
    yield depth
    if isinstance(node, SequenceNode):
        for entry in node.value:
            yield from _checked_depths(entry, depth + 1)
    elif isinstance(node, MappingNode):
        # ruamel's check would quote values, which may be tokens, and would take `top-k` and `top_k` for two keys.
        names = set()
        for key, value in node.value:
            if not isinstance(key, ScalarNode):
                raise MarkedYAMLError(problem="found unhashable key", problem_mark=key.start_mark)
            if key_name(key.value) in names:
                raise MarkedYAMLError(problem=f"{excerpt(key.value)} stands twice", problem_mark=key.start_mark)
            names.add(key_name(key.value))
            yield depth + 1
            yield from _checked_depths(value, depth + 1)
