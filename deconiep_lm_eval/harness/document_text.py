"""Where a prompt shows the text of its item's document."""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from itertools import pairwise
from typing import Any

from deconiep_lm_eval.runtime.keys import digest

Span = tuple[int, int]
Gram = tuple[str, ...]

# Scripts with no spaces are matched character by character.
_WORD = re.compile(r"[^\W_\u0e00-\U0001ffff]+|\S")
# A task may trim, recase, cut or reorder a field, so texts are matched by runs of words and not whole.
_RUN = 3
# So many words in a row are no accident.
_LONG_RUN = 8
_NEVER_SHOWN = re.compile(r"(.*_)?(id|idx|index|uid|uuid)|role|split|labels?|answerkey", re.I)
# While short, these are labels. A gold one would mark the right choice's letter alone.
_LABEL = re.compile(r"answer|target|gold|subject|category", re.I)


def _words(text: str) -> Gram:
    return tuple(word.casefold() for word in _WORD.findall(text))


def _texts(value: Any, key: str = "") -> Iterator[str]:
    if isinstance(value, Mapping):
        yield from (text for name, inner in value.items() for text in _texts(inner, str(name)))
    elif isinstance(value, list | tuple):
        yield from (text for inner in value for text in _texts(inner, key))
    elif isinstance(value, str | int | float):
        is_label = _LABEL.fullmatch(key) and len(_words(str(value))) <= _RUN
        if not (is_label or _NEVER_SHOWN.fullmatch(key)):
            yield str(value)


def _fields(doc: Mapping[str, Any]) -> Iterator[Gram]:
    for words in filter(None, map(_words, _texts(doc))):
        yield words
        if words.count("_") == 1:  # A blank, which the task fills.
            sides = words[: words.index("_")], words[words.index("_") + 1 :]
            yield from (side for side in sides if any(map(str.isalnum, side)))  # A full stop stands anywhere.


def long_lines(doc: Mapping[str, Any]) -> dict[str, Gram]:
    """The words of the document's long lines, by hash, so that a gate can name a line and hold none of its text."""
    lines = (_words(line) for text in _texts(doc) for line in text.splitlines())
    return {digest(words): words for words in lines if len(words) >= _LONG_RUN}


def _occurrences(passage: Gram, words: Gram) -> Iterator[range]:
    """Each range of `words` that equals `passage`."""
    starts = (start for start, word in enumerate(words) if word == passage[0])
    return (range(start, start + len(passage)) for start in starts if words[start : start + len(passage)] == passage)


def _grams(fields: Iterable[Gram]) -> Counter[Gram]:
    """Each run of words, with its highest count in any one field. Documents often hold one text in two fields."""
    grams: Counter[Gram] = Counter()
    for words in fields:
        for gram, count in Counter(words[i : i + _RUN] for i in range(max(1, len(words) - _RUN + 1))).items():
            grams[gram] = max(grams[gram], count)
    return grams


class DocumentText:
    """Finds a document's text in a prompt. `choices` are the item's continuations."""

    def __init__(self, doc: Mapping[str, Any], choices: Iterable[str]) -> None:
        self._doc = doc
        self._fields = set(_fields(doc))
        self._choices = set(map(_words, choices))
        self._grams = _grams(self._fields)

    @property
    def holds_choices(self) -> bool:
        return any(gram in self._grams for gram in _grams(self._choices))

    def whole_fields(self, text: str) -> list[Span]:
        """Where `text` shows a field of several words in full."""
        matches, words = list(_WORD.finditer(text)), _words(text)
        fields = (field for field in self._fields - self._choices if len(field) > _RUN)
        runs = (run for field in fields for run in _occurrences(field, words))
        return [(matches[run[0]].start(), matches[run[-1]].end()) for run in runs]

    def spans(
        self, text: str, fixed: Sequence[Span], paragraphs: Sequence[int], shots_end: int, shared: Set[str]
    ) -> list[Span]:
        """The spans of `text` that show the document, less the `fixed` ones. `paragraphs` are offsets of their starts.

        Lines whose hashes are `shared` are left out, unless they are all that there is.
        """
        masked = {offset for span in fixed for offset in range(*span)}
        matches, words = list(_WORD.finditer(text)), _words(text)
        starts = [match.start() for match in matches]
        # From here on, positions count words.
        free = {position for position, start in enumerate(starts) if start not in masked}
        cuts = sorted({bisect_left(starts, offset) for offset in (shots_end, *paragraphs) if offset >= shots_end})
        runs = [
            range(start, start + size)
            for size in range(1, _RUN + 1)
            for start in range(len(words) - size + 1)
            if words[start : start + size] in self._grams
        ]
        # A short field is not shown by being part of a longer one.
        begins = set(cuts)
        in_long = {position for run in runs if len(run) == _RUN and begins.isdisjoint(run[1:]) for position in run}
        runs = [run for run in runs if len(run) == _RUN or not in_long.issuperset(run)]
        first = self._first_word(words, free, cuts, runs)
        in_item = {position for run in runs if run.start >= first for position in run}
        in_item = (in_item | self._before_shots(words, first)) & free
        lines = [line for key, line in long_lines(self._doc).items() if key in shared] if shared else []
        in_shared = {position for line in lines for run in _occurrences(line, words) for position in run}
        spans: list[Span] = []
        for position in sorted(in_item - in_shared or in_item):
            start, end = matches[position].span()
            between = text[spans[-1][1] : start] if spans else "\n."
            # A word or two between its words is what the task put in a blank, or in place of markup.
            if between.strip() and ("\n" in between or len(_words(between)) >= _RUN):
                spans.append((start - (text[start - 1 : start] == " "), end))
            else:
                spans[-1] = spans[-1][0], end
        return spans

    def _first_word(self, words: Gram, free: set[int], cuts: Sequence[int], runs: Sequence[range]) -> int:
        """Where the item begins: the earliest paragraph that shows a part of the document which no later one shows.

        What a shot has in common with the item, such as a stem or the same choices, is not new by then.
        """
        joined = _joined(words[cuts[0] :])
        # Unless the prompt lists all the choices, one that it holds is a shot's answer.
        listed = all(_joined(choice) in joined for choice in self._choices)
        present = {words[run.start : run.stop] for run in runs}
        # A field that is not shown, such as a solution, may still share a phrase with a shot.
        fields = {
            field
            for field in (self._fields if listed else self._fields - self._choices)
            if len(present.intersection(grams := _grams([field]))) >= min(_LONG_RUN, len(grams) / 2)
        }
        if len(self._choices) == 1:  # The end of a sentence that is the continuation stands in no prompt but a shot's.
            (ending,) = self._choices
            fields = {field[: -len(ending)] if field[-len(ending) :] == ending else field for field in fields} - {()}
        unshown, new = _grams(fields), set[int]()
        for run in sorted(runs, key=lambda run: -run.start):
            if unshown[gram := words[run.start : run.stop]] > 0:
                unshown[gram] -= 1
                new.update(free.intersection(run))
        # Of a question that is shown twice, only the first copy is a surprise.
        longest = max((field for field in sorted(fields) if _joined(field) in joined), key=len, default=())
        stretches = ([i for i in range(*ends) if i in free] for ends in pairwise([*cuts, len(words)]))
        paragraphs = list(filter(None, stretches))
        for number, paragraph in enumerate(paragraphs):
            repeated = len(longest) >= _LONG_RUN and _joined(longest) in _joined(tuple(words[i] for i in paragraph))
            if repeated or len(new.intersection(paragraph)) >= min(_LONG_RUN, len(paragraph) / 2):
                # A title may share its paragraph with chat markup, or with a label.
                has_title = number and paragraphs[number - 1][-1] in new
                return paragraphs[number - 1][0] if has_title else paragraph[0]
        return next((paragraph[0] for paragraph in reversed(paragraphs) if new.intersection(paragraph)), len(words))

    def _before_shots(self, words: Gram, first: int) -> set[int]:
        """The positions of long fields that stand only before word `first`, as in a task's description."""
        fields = (field for field in self._fields - self._choices if len(field) >= _LONG_RUN)
        occurrences = (list(_occurrences(field, words)) for field in fields)
        return {position for runs in occurrences if runs and runs[-1].start < first for position in runs[0]}


def _joined(words: Gram) -> str:
    return f" {' '.join(words)} "
