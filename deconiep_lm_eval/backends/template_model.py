"""A reference that has learned a benchmark's template, and none of its items: a word trigram model of other items.

An honest model that was tuned on such items finds their wording as easy as this does. Each item is read by the model
of the other fold.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise

from deconiep_lm_eval.config import FOLDS
from deconiep_lm_eval.harness.item_text import ItemText
from deconiep_lm_eval.stats.item_likelihoods import ItemLikelihoods
from deconiep_lm_eval.stats.likelihood import UNSCORED, Likelihood

# Scripts with no spaces, and numbers, go by the character.
_WORD = re.compile(r"[a-zß-ԯ]+|\S")
_ORDER, _START = 3, ""
# A phrase that fewer items share is no template. WinoGrande's items come in pairs that differ in one word.
_LEAST_ITEMS = 4
_MOST_ITEMS = 1000
# Nats: for each letter of a word that was never seen, and for going on with a phrase that the item has used.
_SPELLING, _QUOTING = 2.0, 0.3


class _Trigrams:
    def __init__(self, items: Iterable[Sequence[list[str]]]) -> None:
        counts, users = Counter[tuple[str, ...]](), Counter[tuple[str, ...]]()
        for texts in items:
            own = [gram for words in texts for at in range(len(words)) for gram in _ending_at(words, at)]
            counts.update(own)
            users.update(set(own))
        self._next: dict[tuple[str, ...], dict[str, int]] = defaultdict(dict)
        self._seen = Counter[tuple[str, ...]]()
        for gram, count in counts.items():
            self._seen[gram[:-1]] += count
            if len(gram) == 1 or users[gram] >= _LEAST_ITEMS:
                self._next[gram[:-1]][gram[-1]] = count
        self._kept = {context: sum(words.values()) for context, words in self._next.items()}

    def loss(self, words: list[str], at: int) -> float:
        """Witten-Bell interpolation. What was too rare to keep goes to the shorter context."""
        chance = math.exp(-_SPELLING * (min(len(words[at]), 12) + 1))
        for *before, word in _ending_at(words, at):
            if following := self._next.get(context := tuple(before)):
                total = self._seen[context] + len(following)
                chance = (following.get(word, 0) + (total - self._kept[context]) * chance) / total
        return -math.log(chance)

    def likelihood(self, words: list[str], given: Sequence[str] | None = None) -> Likelihood:
        """A model can also copy from the item itself, and can work out the numbers of an answer to what is `given`."""
        known, phrases, losses = set(given or ()), set(pairwise(given or ())), []
        for at, word in enumerate(words):
            phrase = (words[at - 1] if at else _START, word)
            copied = _QUOTING if phrase in phrases else math.log(len(known) + 1) if word in known else math.inf
            losses.append(0.0 if given is not None and word.isdigit() else min(self.loss(words, at), copied))
            known.add(word)
            phrases.add(phrase)
        return Likelihood(-sum(losses), False, len(words), -losses[0]) if words else UNSCORED


def _ending_at(words: list[str], at: int) -> list[tuple[str, ...]]:
    longest = ((_START,) * _ORDER + tuple(words[max(0, at + 1 - _ORDER) : at + 1]))[-_ORDER:]
    return [longest[-length:] for length in range(1, _ORDER + 1)]


def _words(*parts: str) -> list[str]:
    return _WORD.findall(" ".join(parts).casefold())


def template_readings(texts: Sequence[ItemText], learn_from: Sequence[ItemText]) -> list[ItemLikelihoods]:
    models = []
    for fold in range(FOLDS):
        others = sorted({text.identity: text for text in learn_from if text.fold != fold}.items())[:_MOST_ITEMS]
        questions = _Trigrams([_words(text.question)] for _, text in others)
        models.append((questions, _Trigrams([*map(_words, text.answers)] for _, text in others)))
    readings = []
    for text in texts:
        (questions, answers), given = models[text.fold], _words(text.question)
        readings.append(
            ItemLikelihoods(
                [questions.likelihood(_words(*own.parts)) for own in text.questions],
                [answers.likelihood(_words(answer), given) for answer in text.answers],
                [questions.likelihood(_words(*own.closing.parts)) for own in text.questions],
            )
        )
    return readings
