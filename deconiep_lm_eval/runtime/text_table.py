"""A table for a terminal or for Markdown, in which a user's text stays text."""

import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import rich.console
import rich.table
import rich.text


class Name(str):
    """A cell that holds a user's text."""


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""

    def text(self, least_width: int = 0) -> str:
        grid = rich.table.Table(box=None, pad_edge=False, show_header=any(self.header))
        for title in self.header:
            grid.add_column(rich.text.Text(title), min_width=least_width)
        for row in self.rows:
            grid.add_row(*map(rich.text.Text, row))
        page = io.StringIO()
        # Never wrapped, so that a line of a log holds a whole row.
        rich.console.Console(file=page, width=10**6, color_system=None, force_jupyter=False).print(grid)
        return self._framed(self.title, map(str.rstrip, page.getvalue().splitlines()))

    def markdown(self) -> str:
        lines = [self.header, ["---"] * len(self.header), *self.rows]
        body = ("| " + " | ".join(as_cell(c) if isinstance(c, Name) else c for c in line) + " |" for line in lines)
        return self._framed(self.title and f"### {self.title}", body)

    def _framed(self, title: str, body: Iterable[str]) -> str:
        return "\n\n".join(filter(None, [title, "\n".join(body), self.note]))


def as_code(value: Any, longest: int = 10_000) -> str:
    """The value as a Markdown code span: the one place where GitHub makes no link, mention, emoji or formula."""
    text = " ".join(str(value).split())
    text = text if len(text) <= longest else text[: longest - 1] + "…"
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text or not text else f"`{text}`"


def as_cell(value: Any, longest: int = 10_000) -> str:
    # A table is cut into cells before code spans are read, so a backslash could undo the escape of a bar.
    return re.sub(r"\\*\|", r"\\|", as_code(value, longest))
