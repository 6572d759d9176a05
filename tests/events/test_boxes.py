"""Box records."""

import numpy as np

from sfod_lava.events.boxes import BOX_RECORD, create_box_records


def test_box_record_padding_is_zeroed():
    rows = [(1, 2, 3, 4, 5, 0, 0, 1)] * 3
    np.full(len(rows) * BOX_RECORD.itemsize, 255, np.uint8)  # freed, for NumPy to use again
    records = create_box_records(rows)
    assert records.tolist() == rows
    assert not records.view(np.uint8).reshape(3, -1)[:, 36:].any()
