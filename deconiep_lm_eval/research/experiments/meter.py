"""Charging a method for the stored readings that it uses, so that its time does not depend on which ran first."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from deconiep_lm_eval.backends.score_store import ScoreStore

_SECONDS = "seconds/"


class MeteredStore(ScoreStore):
    """Keeps beside each value the time that it took. `saved` has that of each value that was found ready."""

    def __init__(self, store: ScoreStore) -> None:
        self.path = store.path
        self.saved: dict[str, float] = {}
        self._since = time.perf_counter()

    def find(self, keys: Sequence[str]) -> dict[str, Any]:
        self.saved = super().find([_SECONDS + key for key in keys]) | self.saved
        found, self._since = super().find(keys), time.perf_counter()
        return found

    def keep(self, values: Mapping[str, Any]) -> None:
        each = (time.perf_counter() - self._since) / max(1, len(values))
        super().keep({**values, **{_SECONDS + key: each for key in values}})
        self.saved |= {_SECONDS + key: 0.0 for key in values}
        self._since = time.perf_counter()
