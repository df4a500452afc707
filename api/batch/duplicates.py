"""Gives every row a key of its own, so that the output has each row once."""

from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import replace

from mmserve.request_errors import excerpt

from .disk_table import DiskTable
from .rows import BadRow, Row, row_id


def with_unique_keys(rows: Iterable[Row]) -> Generator[Row, None, None]:
    """A custom_id belongs to its first row. Equal rows that have none are numbered."""
    with closing(DiskTable()) as places, closing(DiskTable()) as counts:
        for row in rows:
            if first := places.get(row.key):
                row = _duplicate(row, first)
            if row.custom_id is None:
                count = str(int(counts.get(row.id) or 0) + 1)
                counts.put(row.id, count)
                row = replace(row, id=row_id(row.id, count))
            else:
                places.put(row.key, row.place)
            yield row


def _duplicate(row: Row, first: str) -> BadRow:
    problem = f"custom_id {excerpt(row.custom_id)} is already used by {first}"
    code = "duplicate_custom_id"
    return BadRow(id=row.id, custom_id=None, place=row.place, code=code, problem=problem)
