"""Reports and tables as Markdown and HTML, in which a benchmark's or a user's text stays text."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape

from deconiep_lm_eval.storage import write_text
from deconiep_lm_eval.text_table import as_cell, as_code

# What a reader must know before acting on a verdict.
CAVEAT = (
    "This is statistical evidence about a checkpoint. It does not say how items got into training data, or whether "
    "anyone knew. A leak that the reference shares cannot be seen, and a faint one can be missed."
)


def interval_text(estimate: dict[str, float] | None, sign: str = "") -> str:
    if estimate is None:
        return "none"
    return "{:{sign}z.3f} [{:{sign}z.3f}, {:{sign}z.3f}]".format(
        *map(estimate.get, ("value", "low", "high")), sign=sign
    )


def item_count(task: dict[str, Any]) -> str:
    rows, distinct = task["items"], task.get("distinct_items", task["items"])
    return f"{rows}" if distinct == rows else f"{rows} ({distinct} distinct)"


_TEMPLATES = Environment(
    loader=PackageLoader(__package__),
    autoescape=select_autoescape(["html"]),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters |= {"code": as_code, "cell": as_cell, "interval": interval_text, "item_count": item_count}


def write_page(path: Path, **values: Any) -> None:
    """From the template that has the file's name."""
    write_text(path, _TEMPLATES.get_template(path.name).render(caveat=CAVEAT, **values))
