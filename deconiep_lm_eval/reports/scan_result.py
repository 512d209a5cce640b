"""`ScanResult`, which scan.json stores, and `Match`, which is a line of matches.jsonl."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Literal, Self, get_args

from pydantic import BaseModel, Field

SCAN_VERSION = 1
MatchKind = Literal["verbatim", "edited", "reworded"]
KINDS = get_args(MatchKind)


class Match(BaseModel, frozen=True):
    """An item in a row of the training data. It holds the text of neither."""

    task: str
    doc_id: int = Field(description="The item's place in its task, as the harness numbers it.")
    file: str
    row: int = Field(description="From 0. The header of a CSV file is −1.")
    kind: MatchKind
    has_answer: bool = Field(description="Whether the right answer stands with the question.")
    last_row: int = Field(description="Beyond `row` only in a text file, whose rows are its lines.")
    benchmark: str = Field(description="Its name in --tasks or in the suite.")
    id: str = Field(description="The item's, as in report.json.")


class Counts(BaseModel, frozen=True):
    """Distinct items that were found, each under its closest kind."""

    verbatim: int
    edited: int
    reworded: int
    with_answer: int

    @classmethod
    def of(cls, matches: Iterable[Match]) -> Self:
        by_item = defaultdict(list)
        for match in matches:
            by_item[match.benchmark, match.id].append(match)
        closest = Counter(min((each.kind for each in of_one), key=KINDS.index) for of_one in by_item.values())
        with_answer = sum(any(each.has_answer for each in of_one) for of_one in by_item.values())
        return cls(**{kind: closest[kind] for kind in KINDS}, with_answer=with_answer)

    @property
    def matched(self) -> int:
        return self.verbatim + self.edited + self.reworded


class ScannedTask(BaseModel, frozen=True):
    benchmark: str
    found: Counts
    searched: list[str] = Field(description="The id of each distinct item that was looked for.")
    too_short: list[str] = Field(description="The ids of those with too few letters to search for.")


class ScannedFile(BaseModel, frozen=True):
    file: str
    bytes: int
    hash: str = Field(description="Its SHA-256 or, for a small file on the Hub, its id in git.")
    rows: int
    matched_rows: int
    found: Counts
    damaged_rows: int


class Problem(BaseModel, frozen=True):
    """What could not be read. With any, the scan clears nothing."""

    file: str
    row: int | None = Field(description="Null for the file as a whole.")
    cause: str

    def __str__(self) -> str:
        return f"{self.file}{'' if self.row is None else f', row {self.row}'}: {self.cause}"


class ScanResult(BaseModel, frozen=True):
    """The result of `deconiep scan`. Its fields are the keys of scan.json."""

    format_version: int
    kind: Literal["deconiep-scan"]
    embedding_model: str | None = Field(description="Null if rewordings were not looked for.")
    tasks: list[ScannedTask]
    files: list[ScannedFile]
    problems: list[Problem] = Field(description="The first twenty of each file.")
    matches: int = Field(description="The lines of matches.jsonl.")
    matches_hash: str = Field(description="The SHA-256 of that file, so that an audit takes no edited one.")
