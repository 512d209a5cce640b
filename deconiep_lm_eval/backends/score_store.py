"""Scores that are costly to compute again, kept in SQLite as JSON."""

import json
import logging
import sqlite3
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, TypeVar

from deconiep_lm_eval.runtime.errors import DeconIEPError

log = logging.getLogger(__name__)

T = TypeVar("T")
FORMAT_VERSION = 2
# The last is what a garbled header or table definition gives.
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


class ScoreStore:
    """One model's scores, in a file of `folder` that is named after `key`. Processes may share it."""

    def __init__(self, folder: Path, key: str) -> None:
        self.path = folder / f"scores-v{FORMAT_VERSION}-{key}.sqlite"

    def _execute(self, action: Callable[[sqlite3.Connection], T], *, mend: bool = True) -> T:
        """Run `action` in a transaction. With `mend`, a damaged file is deleted and `action` is tried once more."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self.path, timeout=120)) as database, database:
                database.text_factory = bytes.decode  # Garbled text is then a ValueError, as garbled JSON is.
                database.execute("CREATE TABLE IF NOT EXISTS scores (key TEXT PRIMARY KEY, value TEXT)")
                return action(database)
        except (OSError, sqlite3.Error, ValueError) as error:
            if mend and (isinstance(error, ValueError) or getattr(error, "sqlite_errorcode", 0) & 0xFF in _DAMAGE):
                log.warning(f"The score cache {self.path} is damaged, so its scores are computed again.")
                with suppress(OSError):
                    self.path.unlink()
                return self._execute(action, mend=False)
            raise DeconIEPError(
                f"The score cache {self.path} cannot be used ({error}). Delete that file, or set DECONIEP_CACHE "
                "to a folder that you can write."
            ) from None

    def find(self, keys: Sequence[str]) -> dict[str, Any]:
        """The stored value of each key that has one."""
        return self._select("key, value", keys, lambda rows: {key: json.loads(value or "") for key, value in rows})

    def held(self, keys: Sequence[str]) -> set[str]:
        """Those of `keys` that have a stored value."""
        return self._select("key", keys, lambda rows: {key for (key,) in rows})

    def _select(self, columns: str, keys: Sequence[str], parse: Callable[[Iterable[Any]], T]) -> T:
        if not self.path.exists():
            return parse([])
        query = f"SELECT {columns} FROM scores WHERE key IN (SELECT value FROM json_each(?))"
        return self._execute(lambda database: parse(database.execute(query, [json.dumps(list(keys))])))

    def keep(self, values: Mapping[str, Any]) -> None:
        rows = [(key, json.dumps(value)) for key, value in values.items()]
        self._execute(lambda database: database.executemany("INSERT OR REPLACE INTO scores VALUES (?, ?)", rows))


class CachedItems:
    """`ScoreStore`'s `find` and `keep` on the table of `--use_cache`, with an entry for each whole item."""

    def __init__(self, database: Any) -> None:
        self._database = database

    def find(self, keys: Sequence[str]) -> dict[str, Any]:
        return {key: json.loads(text) for key in keys if (text := self._database.get(key))}

    def keep(self, values: Mapping[str, Any]) -> None:
        self._database.update({key: json.dumps(value) for key, value in values.items()})
        self._database.commit()
