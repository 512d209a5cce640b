"""Whether a stretch of text holds a copy of an item, verbatim or edited, and whether the answer stands with it."""

import re
from bisect import bisect_right
from functools import cached_property
from itertools import accumulate
from string import ascii_lowercase
from typing import NamedTuple

from rapidfuzz import fuzz

from deconiep_lm_eval.reports.scan_result import MatchKind
from deconiep_lm_eval.scanning.item_index import RUN, Indexed, Sought, letters_of
from deconiep_lm_eval.scanning.plain_text import WORD, letters, symbols, unmarked, words

# Of a question's own runs: of all, and of the last ones, since a passage without the question about it is no match.
_COVERED, _LAST_RUNS, _LAST_COVERED = 0.7, 32, 0.5
_SYMBOLS_COVERED = 0.9
# A shorter part is looked for as whole words.
_LONG_PART = 12
# In letters: how far from its question a short answer still belongs to it, and how far apart two parts of it are.
_NEAR, _ADJOINING = 400, 30
_BESIDE = re.compile(r"[^\w\n]+")
_EXCERPT_MARGIN, _LONGEST_EXCERPT = 150, 1500


class Sighting(NamedTuple):
    """An item in a stretch, on these `lines` of it, from 0."""

    kind: MatchKind
    has_answer: bool
    lines: range
    excerpt: str


class Stretch:
    """A row, or some lines of a text file. Places in it count letters, unless they are called characters."""

    def __init__(self, raw: str) -> None:
        self.raw, self.text = raw, unmarked(raw)
        self.letters = letters(self.text)

    @cached_property
    def _words(self) -> list[re.Match[str]]:
        return list(WORD.finditer(self.text))

    @cached_property
    def _ends(self) -> list[int]:
        return list(accumulate(len(letters(word[0])) for word in self._words))

    def characters(self, start: int, end: int) -> tuple[int, int]:
        """The span of the words that hold these letters."""
        first, last = (min(bisect_right(self._ends, at), len(self._words) - 1) for at in (start, max(start, end - 1)))
        return self._words[first].start(), self._words[last].end()

    def symbols_in(self, start: int, end: int) -> str:
        """Those among these letters, and beside them up to the next word or line."""
        first, last = self.characters(start, end)
        before, after = _BESIDE.match(self.text[max(0, first - _NEAR) : first][::-1]), _BESIDE.match(self.text, last)
        return symbols(self.text[first - len(before[0]) if before else first : after.end() if after else last])

    def places_of(self, part: str, around: tuple[int, int]) -> list[tuple[int, int]]:
        """Where an option, an answer or a passage stands, apart from the question, which is `around`."""
        if not (wanted := letters_of(part)):
            return []
        spans = [each.span() for each in re.finditer(re.escape(wanted), self.letters)]
        if len(wanted) < _LONG_PART:
            bounds = {0, *self._ends}
            spans = [span for span in spans if bounds.issuperset(span)]
        return [(start, end) for start, end in spans if end <= around[0] or start >= around[1]]

    def sighting(self, kind: MatchKind, has_answer: bool, start: int, end: int) -> Sighting:
        first, last = self.characters(start, end)
        lines = range(self.text.count("\n", 0, first), self.text.count("\n", 0, last) + 1)
        excerpt = self.text[max(0, first - _EXCERPT_MARGIN) : last + _EXCERPT_MARGIN][:_LONGEST_EXCERPT]
        return Sighting(kind, has_answer, lines, excerpt)


class Surroundings:
    """What else of an item a stretch holds, near its question."""

    def __init__(self, item: Sought, stretch: Stretch, question: tuple[int, int]) -> None:
        self._item, self._stretch, self._question = item, stretch, question
        reach = _NEAR + sum(map(len, item.options + item.answers[:1] + item.passages))
        self._bounds = question[0] - reach, question[1] + reach
        self.options, self.answers, self.passages = (
            [self._near(part) for part in parts] for parts in (item.options, item.answers, item.passages)
        )

    def _near(self, part: str) -> list[tuple[int, int]]:
        spans = self._stretch.places_of(part, self._question)
        return [(start, end) for start, end in spans if self._bounds[0] <= start and end <= self._bounds[1]]

    @property
    def has_options(self) -> bool:
        """Whether most are there, of those that have any letters."""
        wanted = sum(bool(letters_of(option)) for option in self._item.options)
        return wanted > 1 and sum(map(bool, self.options)) > 0.7 * wanted

    @property
    def has_answer(self) -> bool:
        """Among its options, the right one must stand a second time, or be named by its letter."""
        if not (self.has_options and any(self.answers)):
            return any(self.answers)
        listed = sorted(self._nearest(spans) for spans in self.options if spans)
        if len(right := next(filter(None, self.answers))) > 1:
            return True
        place = min(sum(span < right[0] for span in listed), len(ascii_lowercase) - 1)
        after = words(self._stretch.text[self._stretch.characters(*listed[-1])[1] :][:_NEAR]).decode()
        letter = ascii_lowercase[place]
        return after.endswith((f" {letter} ", f" {place} ")) or bool(re.search(f" answer( is)? {letter} ", after))

    @property
    def are_in_order(self) -> bool:
        listed = [self._nearest(spans) for spans in self.options if spans]
        return not self.has_options or listed == sorted(listed)

    @property
    def span(self) -> tuple[int, int]:
        found = [self._nearest(spans) for spans in (*self.options, *self.answers, *self.passages) if spans]
        start, end = self._question
        # The lines of this span are dropped from a text file, so it takes in only the parts that adjoin it.
        for first, last in sorted(found, key=lambda span: abs(span[0] - self._question[0])):
            if first - end <= _ADJOINING and start - last <= _ADJOINING:
                start, end = min(start, first), max(end, last)
        return start, end

    def bear_out(self, has_stock_question: bool) -> bool:
        """Whether they show that a short question is this item's. Many items have "true" or "2" for an answer."""
        is_telling = not has_stock_question or len(letters_of("".join(self._item.answers[:1]))) >= _LONG_PART
        return self.has_options or any(self.passages) or (is_telling and any(self.answers))

    def _nearest(self, spans: list[tuple[int, int]]) -> tuple[int, int]:
        return next((span for span in spans if span[0] >= self._question[1]), spans[-1])


def _question_in(each: Indexed, text: bytes, near: int) -> tuple[int, int] | None:
    """The span of the question, whole or nearly so, that is nearest to the place `near`."""
    whole = [found.span() for found in re.finditer(re.escape(each.letters), text)] if each.letters in text else []
    if not each.stands_alone:  # Its anchor may be an option.
        return min(whole, key=lambda span: abs(span[0] - near), default=None)
    if span := next((span for span in whole if span[0] <= near < span[1]), None):
        return span
    start = max([0, near - 2 * len(each.letters), *(end for _, end in whole if end <= near)])
    end = min([near + 2 * len(each.letters), *(begin for begin, _ in whole if begin > near)])
    places = [text.find(each.letters[at : at + RUN], start, end) for at in each.own.tolist()]
    found, last = [at for at in places if at >= 0], places[-_LAST_RUNS:]
    if len(found) < _COVERED * len(places) or sum(at >= 0 for at in last) < _LAST_COVERED * len(last):
        return None
    return min(found), max(found) + RUN


def _has_its_symbols(each: Indexed, found: str) -> bool:
    """Whether these are nearly the item's, and no other question's more nearly. 2 + 3 is not 2 * 3."""
    own = fuzz.ratio(symbols(unmarked(each.item.question)), found)
    return own >= 100 * _SYMBOLS_COVERED and all(fuzz.ratio(form, found) <= own for form in each.forms)


def copy_in(stretch: Stretch, each: Indexed, near: int) -> Sighting | None:
    """The copy of the item that the anchor at the place `near` belongs to, if there is one."""
    if not (span := _question_in(each, stretch.letters, near) if each.letters else (near, near)):
        return None
    if len(each.forms) > 1 and not _has_its_symbols(each, stretch.symbols_in(*span)):
        return None
    around = Surroundings(each.item, stretch, span)
    if not (each.suffices or around.bear_out(each.askers > 1)):
        return None
    has_answer = each.item.is_filled_in or around.has_answer
    is_whole = stretch.letters[slice(*span)] == each.letters
    is_verbatim = is_whole and each.item.question.strip() in stretch.raw and around.are_in_order
    return stretch.sighting("verbatim" if is_verbatim else "edited", has_answer, *around.span)
