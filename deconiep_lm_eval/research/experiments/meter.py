"""Charging a method for the cached scores that it uses, so that its time does not depend on which ran first."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from deconiep_lm_eval.backends.score_store import ScoreStore

_SECONDS = "seconds/"


class MeteredStore(ScoreStore):
    """A score store that keeps the time each value took. `seconds_saved` has that of each value it served."""

    def __init__(self, store: ScoreStore) -> None:
        self.path = store.path
        self.seconds_saved: dict[str, float] = {}
        self._since = time.perf_counter()

    def find(self, keys: Sequence[str]) -> dict[str, Any]:
        self.seconds_saved = super().find([_SECONDS + key for key in keys]) | self.seconds_saved
        cached, self._since = super().find(keys), time.perf_counter()
        return cached

    def keep(self, values: Mapping[str, Any]) -> None:
        seconds = (time.perf_counter() - self._since) / max(1, len(values))
        super().keep({**values, **{_SECONDS + key: seconds for key in values}})
        self.seconds_saved |= {_SECONDS + key: 0.0 for key in values}
        self._since = time.perf_counter()
