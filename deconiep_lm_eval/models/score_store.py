"""Scores that are costly to compute again, kept in SQLite as JSON."""

import json
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from deconiep_lm_eval.errors import DeconIEPError

FORMAT_VERSION = 2


class ScoreStore:
    """One model's scores, in a file of `folder` that is named after `key`. Processes may share it."""

    def __init__(self, folder: Path, key: str) -> None:
        self.path = folder / f"scores-v{FORMAT_VERSION}-{key}.sqlite"

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self.path, timeout=120)) as database, database:
                database.execute("CREATE TABLE IF NOT EXISTS scores (key TEXT PRIMARY KEY, value TEXT)")
                yield database
        except (OSError, sqlite3.Error) as error:
            raise DeconIEPError(
                f"The score cache {self.path} cannot be used ({error}). Delete that file, or set DECONIEP_CACHE "
                "to a folder that you can write."
            ) from None

    def find(self, keys: Sequence[str]) -> dict[str, Any]:
        if not self.path.exists():
            return {}
        with self._open() as database:
            query = "SELECT key, value FROM scores WHERE key IN (SELECT value FROM json_each(?))"
            return {key: json.loads(value) for key, value in database.execute(query, [json.dumps(list(keys))])}

    def keep(self, values: Mapping[str, Any]) -> None:
        with self._open() as database:
            rows = [(key, json.dumps(value)) for key, value in values.items()]
            database.executemany("INSERT OR REPLACE INTO scores VALUES (?, ?)", rows)


class CachedItems:
    """Whole items in the table of `--use_cache`."""

    def __init__(self, database: Any) -> None:
        self._database = database

    def find(self, keys: Sequence[str]) -> dict[str, Any]:
        return {key: json.loads(text) for key in keys if (text := self._database.get(key))}

    def keep(self, values: Mapping[str, Any]) -> None:
        self._database.update({key: json.dumps(value) for key, value in values.items()})
        self._database.commit()
