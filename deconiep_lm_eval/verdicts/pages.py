"""Reports and tables as Markdown and HTML, in which a benchmark's or a user's text stays text."""

import re
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape

from deconiep_lm_eval.storage import replacing

# What a reader must know before acting on a verdict.
CAVEAT = (
    "This is statistical evidence about a checkpoint. It does not say how items got into training data, or whether "
    "anyone knew. A leak that the reference shares cannot be seen, and a faint one can be missed."
)


def _as_code(value: Any, longest: int = 10_000) -> str:
    """A code span: the one place where GitHub makes no link, mention, emoji or formula."""
    text = " ".join(str(value).split())
    text = text if len(text) <= longest else text[: longest - 1] + "…"
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text or not text else f"`{text}`"


def as_cell(value: Any, longest: int = 10_000) -> str:
    # A table is cut into cells before code spans are read, so a backslash could undo the escape of a bar.
    return re.sub(r"\\*\|", r"\\|", _as_code(value, longest))


def interval_text(estimate: dict[str, float] | None, sign: str = "") -> str:
    if estimate is None:
        return "none"
    return "{:{sign}z.3f} [{:{sign}z.3f}, {:{sign}z.3f}]".format(
        *map(estimate.get, ("value", "low", "high")), sign=sign
    )


_TEMPLATES = Environment(
    loader=PackageLoader(__package__),
    autoescape=select_autoescape(["html"]),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters |= {"code": _as_code, "cell": as_cell, "interval": interval_text}


def write_page(path: Path, **values: Any) -> None:
    """From the template that has the file's name."""
    page = _TEMPLATES.get_template(path.name).render(caveat=CAVEAT, **values)
    with replacing(path) as scratch:
        scratch.write_text(page, encoding="utf-8", errors="replace")
