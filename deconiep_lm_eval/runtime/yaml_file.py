"""A YAML file that a user wrote, within limits."""

from pathlib import Path
from typing import Any

import yaml

from deconiep_lm_eval.runtime.errors import DeconIEPError, excerpt
from deconiep_lm_eval.runtime.validation import key_name

MAX_BYTES, MAX_DEPTH, MAX_VALUES = 2**20, 20, 20_000


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        """YAML would let the later of two equal keys win."""
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key_name(key.value) in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"{excerpt(key.value)} stands twice", problem_mark=key.start_mark
                    )
                seen.add(key_name(key.value))
        return super().construct_mapping(node, deep)


def read_yaml(path: Path) -> tuple[Any, Any]:
    """Its values, and the nodes that know their lines."""
    if path.stat().st_size > MAX_BYTES:
        raise DeconIEPError(f"{path} is over the limit of {MAX_BYTES:,} bytes for a config. Check the path.")
    try:
        content = path.read_bytes()
        _check_size(root := yaml.compose(content, _Loader), path)
        return yaml.load(content, _Loader), root
    except RecursionError:
        raise DeconIEPError(f"{path} is nested more than {MAX_DEPTH} deep. Flatten it.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise DeconIEPError(f"{path}{line}: not valid YAML ({error.problem}). Mend it.") from None
    except yaml.YAMLError:
        raise DeconIEPError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def line_of(node: yaml.Node, *steps: str | int) -> int:
    """Of the value at these keys and positions, or else of the nearest that holds it."""
    line = node.start_mark.line
    for step in steps:
        if isinstance(node, yaml.SequenceNode) and isinstance(step, int):
            node = node.value[step]
            line = node.start_mark.line
        elif isinstance(node, yaml.MappingNode):
            found = [(key.start_mark.line, own) for key, own in node.value if key_name(key.value) == key_name(step)]
            line, node = found[0] if found else (line, node)
    return int(line) + 1


def _check_size(root: Any, path: Path) -> None:
    """With every alias written out, since a few of them can stand for billions of values."""
    waiting, count = [(root, 0)], 0
    while waiting:
        node, depth = waiting.pop()
        count += 1
        if depth > MAX_DEPTH or count > MAX_VALUES:
            raise DeconIEPError(f"{path} is over the limit of {MAX_VALUES:,} values, {MAX_DEPTH} deep. Split it.")
        if isinstance(node, yaml.CollectionNode):
            parts = [part for entry in node.value for part in (entry if isinstance(entry, tuple) else [entry])]
            waiting += [(part, depth + 1) for part in parts]
