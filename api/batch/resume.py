"""Compares the input with what an earlier run wrote, to find what remains."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass

from mmserve.config import ConfigError

from .disk_table import DiskTable
from .options import BatchOptions
from .output import OutputFile
from .rows import ID_PREFIX, RequestRow, Row

logger = logging.getLogger("mmserve")


@dataclass
class Counts:
    """Of the input's rows."""

    total: int = 0
    answered: int = 0
    failed: int = 0
    requests_to_run: int = 0  # At the start: the remaining rows that need the model.

    @property
    def finished(self) -> int:
        return self.answered + self.failed

    @property
    def remaining(self) -> int:
        return self.total - self.finished


class FinishedRows:
    """The rows that were in the output when this run began."""

    def __init__(self, batch: BatchOptions) -> None:
        self._batch = batch
        self._answered, self._failed = DiskTable(), DiskTable()  # from a row's key to its id

    def __contains__(self, row: Row) -> bool:
        if self._answered.get(row.key) is not None:
            return True
        return not self._batch.retry_failed and self._failed.get(row.key) is not None

    def load(self, output: OutputFile, rows: Iterable[Row]) -> Counts:
        """Reads both files through, and only then makes the output ready for more rows."""
        batch = self._batch
        num_named = num_failed = 0
        for stored in output.read():
            (self._failed if stored.failed else self._answered).put(stored.key, ascii(stored.id))
            num_named += stored.custom_id is not None
            num_failed += stored.failed

        counts, num_matched, num_changed = Counts(), 0, 0
        for row in rows:
            answered_id = self._answered.get(row.key)
            stored_id = answered_id or self._failed.get(row.key)
            counts.total += 1
            num_matched += stored_id is not None and row.custom_id is not None
            if stored_id is None or (batch.retry_failed and not answered_id):
                counts.requests_to_run += isinstance(row, RequestRow)
                continue
            counts.answered += bool(answered_id)
            counts.failed += not answered_id
            num_changed += ID_PREFIX in stored_id and stored_id != ascii(row.id)

        if num_named and not num_matched:
            raise ConfigError(
                f"{batch.output_file} is the output of another batch: none of its custom_ids is in "
                f"{batch.input_file}. Choose another --output-file."
            )
        if num_others := num_named - num_matched:
            logger.warning(f"Rows of the output whose custom_id is not in the input: {num_others}")
        if num_changed:
            logger.warning(
                f"Rows whose request has changed since they were written: {num_changed}. They are "
                "kept; to run them again, delete their lines or, for errors, add --retry-failed."
            )
        output.prepare_to_append(drop_failed=batch.retry_failed and num_failed > 0)
        return counts

    def close(self) -> None:
        self._answered.close()
        self._failed.close()
