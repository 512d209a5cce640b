"""A reference that has learned a benchmark's template, and none of its items: a word trigram model of other items.

An honest model that was tuned on such items finds their wording as easy as this does. Each item is scored by the model
of the other fold.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise

from deconiep_lm_eval.config import FOLDS
from deconiep_lm_eval.harness.item_text import ItemText
from deconiep_lm_eval.stats.likelihoods import UNSCORED, ItemLikelihoods, Likelihood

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
        counts, items_using = Counter[tuple[str, ...]](), Counter[tuple[str, ...]]()
        for texts in items:
            grams = [gram for words in texts for i in range(len(words)) for gram in _ending_at(words, i)]
            counts.update(grams)
            items_using.update(set(grams))
        self._next: dict[tuple[str, ...], dict[str, int]] = defaultdict(dict)
        self._seen = Counter[tuple[str, ...]]()
        for gram, count in counts.items():
            self._seen[gram[:-1]] += count
            if len(gram) == 1 or items_using[gram] >= _LEAST_ITEMS:
                self._next[gram[:-1]][gram[-1]] = count
        self._kept = {context: sum(words.values()) for context, words in self._next.items()}

    def loss(self, words: list[str], index: int) -> float:
        """−log P(word at `index`), by Witten-Bell interpolation. Rare phrases leave their mass to shorter ones."""
        probability = math.exp(-_SPELLING * (min(len(words[index]), 12) + 1))
        for *before, word in _ending_at(words, index):
            if following := self._next.get(context := tuple(before)):
                total = self._seen[context] + len(following)
                probability = (following.get(word, 0) + (total - self._kept[context]) * probability) / total
        return -math.log(probability)

    def likelihood(self, words: list[str], question: Sequence[str] | None = None) -> Likelihood:
        """The likelihood of `words`, which may copy from the item. Numbers cost nothing in answer to a `question`."""
        known, phrases, losses = set(question or ()), set(pairwise(question or ())), []
        for i, word in enumerate(words):
            phrase = (words[i - 1] if i else _START, word)
            copied = _QUOTING if phrase in phrases else math.log(len(known) + 1) if word in known else math.inf
            losses.append(0.0 if question is not None and word.isdigit() else min(self.loss(words, i), copied))
            known.add(word)
            phrases.add(phrase)
        return Likelihood(-sum(losses), False, len(words), -losses[0]) if words else UNSCORED


def _ending_at(words: list[str], index: int) -> list[tuple[str, ...]]:
    longest = ((_START,) * _ORDER + tuple(words[max(0, index + 1 - _ORDER) : index + 1]))[-_ORDER:]
    return [longest[-length:] for length in range(1, _ORDER + 1)]


def _words(*parts: str) -> list[str]:
    return _WORD.findall(" ".join(parts).casefold())


def template_likelihoods(texts: Sequence[ItemText], learn_from: Sequence[ItemText]) -> list[ItemLikelihoods]:
    """Each item's log-likelihoods under a trigram model of the items in `learn_from` outside its fold."""
    models = []
    for fold in range(FOLDS):
        others = sorted({text.identity: text for text in learn_from if text.fold != fold}.items())[:_MOST_ITEMS]
        questions = _Trigrams([_words(text.question)] for _, text in others)
        models.append((questions, _Trigrams([*map(_words, text.answers)] for _, text in others)))

    def score(text: ItemText) -> ItemLikelihoods:
        (questions, answers), question_words = models[text.fold], _words(text.question)
        return ItemLikelihoods(
            [questions.likelihood(_words(*question.parts)) for question in text.questions],
            [answers.likelihood(_words(answer), question_words) for answer in text.answers],
            [questions.likelihood(_words(*question.closing.parts)) for question in text.questions],
        )

    return list(map(score, texts))
