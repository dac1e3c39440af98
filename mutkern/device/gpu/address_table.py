"""The table from which a kernel that runs in place learns the legal addresses. ptx/addresses.py reads it."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from mutkern.device.base import DeviceError
from mutkern.ptx.addresses import TABLE_PAGE_BITS, TABLE_ROWS

ROW_BYTES = 16
TABLE_BYTES = TABLE_ROWS * ROW_BYTES


def address_table(legal: Iterable[range]) -> NDArray[np.int64]:
    """A GPU maps whole pages, so what lies between two allocations in one page is legal too."""
    table = np.zeros((TABLE_ROWS, 2), np.int64)
    for span in filter(None, legal):
        pages = np.arange(span.start >> TABLE_PAGE_BITS, (span.stop - 1 >> TABLE_PAGE_BITS) + 1)
        low = np.maximum(pages << TABLE_PAGE_BITS, span.start)
        high = np.minimum(pages + 1 << TABLE_PAGE_BITS, span.stop)
        old_low, old_high = table[rows := pages % TABLE_ROWS].T
        if len(pages) > TABLE_ROWS or ((old_high > 0) & (old_low >> TABLE_PAGE_BITS != pages)).any():
            raise DeviceError("two allocations share a row of the table of legal addresses")
        table[rows, 0] = np.where(old_high > 0, np.minimum(old_low, low), low)
        table[rows, 1] = np.maximum(old_high, high)
    return table
