"""A table of strings that takes the same memory however many rows a batch has."""

import sqlite3


class DiskTable:
    def __init__(self) -> None:
        # With no name, SQLite caches 2 MB and spills the rest to a file that it has unlinked.
        self._db = sqlite3.connect("")
        self._db.execute("CREATE TABLE items (key TEXT PRIMARY KEY, value TEXT) WITHOUT ROWID")

    def get(self, key: str) -> str | None:
        found = self._db.execute("SELECT value FROM items WHERE key = ?", [key]).fetchone()
        return str(found[0]) if found else None

    def put(self, key: str, value: str) -> None:
        self._db.execute("REPLACE INTO items VALUES (?, ?)", [key, value])

    def close(self) -> None:
        self._db.close()
