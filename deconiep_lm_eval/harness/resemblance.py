"""Whether controls look as unseen items would: typed as the items are, and no copies of them."""

import re
import unicodedata
from collections.abc import Sequence
from random import Random
from typing import Any

import numpy as np

from deconiep_lm_eval.harness.items import Item
from deconiep_lm_eval.stats import thresholds
from deconiep_lm_eval.stats.rank_tests import precedence_p_value

# Runs of letters and digits: long enough to span two words, and short enough to outlast a changed one.
_RUN = 8
_MOST_COMPARED = 1000
_SHAPES = {"Lu": "A", "Ll": "a", "Lo": "a", "Nd": "0"}


def _text(item: Item) -> str:
    return "\n".join([item.texts()[0], *sorted(item.choices())]).strip() or item.answer()


def _letters(text: str) -> str:
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", text).casefold()))


def _shape(text: str) -> str:
    """The text's case, punctuation and spacing, without its words: "Who is he?" is "Aa a a?"."""
    return re.sub(r"(\w)\1+", r"\1", "".join(_SHAPES.get(unicodedata.category(each), each) for each in f"^{text}$"))


class Resemblance:
    """A task's items, as controls are compared with them. It needs no model."""

    def __init__(self, items: Sequence[Item]) -> None:
        from sklearn.feature_extraction.text import CountVectorizer, HashingVectorizer, TfidfTransformer
        from sklearn.pipeline import make_pipeline

        texts = list({_letters(text): text for text in map(_text, items)}.values())
        options: dict[str, Any] = {"analyzer": "char", "binary": True}
        runs = HashingVectorizer(preprocessor=_letters, ngram_range=(_RUN, _RUN), norm=None, **options)
        self._runs = make_pipeline(runs, TfidfTransformer())
        self._items = self._runs.fit_transform(texts)
        # The analyzer would otherwise take a run of spaces for one.
        self._marks = CountVectorizer(analyzer=lambda text: re.findall(r"(?s)(?=(...))", _shape(text)), binary=True)
        self._uses = np.asarray(self._marks.fit_transform(texts).sum(axis=0))[0]
        sample = Random(0).sample(texts, min(len(texts), _MOST_COMPARED))
        self._items_closeness = self._closeness(sample, are_items=True)
        self._items_oddness = self._oddness(sample, are_items=True)

    def are_copies(self, controls: Sequence[Item]) -> np.ndarray:
        return self._closeness([*map(_text, controls)]) >= thresholds.COPY_SIMILARITY

    def look_alike(self, controls: Sequence[Item]) -> bool:
        """Whether the controls are typed no more oddly than the items, and are no closer to them than they are."""
        texts = [*map(_text, controls)]
        closeness = self._closeness(texts), self._items_closeness
        oddness = self._oddness(texts), self._items_oddness
        p_values = [precedence_p_value(*sides, thresholds.STRICT_ODDS) for sides in (closeness, oddness)]
        return min(p_values) >= thresholds.STRICT_ALPHA

    def _closeness(self, texts: Sequence[str], are_items: bool = False) -> np.ndarray:
        """Each text's highest TF-IDF cosine with an item other than itself. The template weighs least in it."""
        from sklearn.neighbors import NearestNeighbors

        if not texts or self._items.shape[0] <= are_items:
            return np.zeros(len(texts))
        nearest = NearestNeighbors(n_neighbors=1 + are_items, metric="cosine").fit(self._items)
        return 1 - nearest.kneighbors(self._runs.transform(texts))[0][:, -1].round(6)

    def _oddness(self, texts: Sequence[str], are_items: bool = False) -> np.ndarray:
        """For each text, the share of the other items that disagree with it on the mark where most do."""
        marks, analyse = self._marks.transform(texts), self._marks.build_analyzer()
        others, found = max(1, self._items.shape[0] - are_items), []
        for text, row in zip(texts, marks, strict=True):
            has = row.toarray()[0]
            shares = (self._uses - has * are_items) / others
            found.append(1.0 if len(set(analyse(text))) > row.nnz else float(np.abs(has - shares).max(initial=0)))
        return np.array(found)
