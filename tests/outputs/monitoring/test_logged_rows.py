import datetime
import decimal
import math

import pytest

from hybridrl.core.batch import Batch
from hybridrl.core.episode import Episode
from hybridrl.core.errors import InputError
from hybridrl.outputs.monitoring.rollout_log import file_of, lines_of, read_rollouts


def test_logged_cells_keep_their_types_and_a_long_one_is_written_once_a_group(tmp_path):
    columns = {
        "day": datetime.date(2020, 1, 2),
        "nested": {"price": decimal.Decimal("1.10"), "bounds": [-math.inf, 2], "raw": b"\xff"},
        "tests": "assert f()\n" * 1000,
    }
    lists = [1, 2], [0, 1], [0, -1], [0, 0]
    rows = [Episode.of(*lists, group=n // 2, reward=1, answer=7, columns=columns) for n in range(4)]
    written = list(lines_of(Batch.of(rows)))
    assert ["assert f()" in line for line in written] == [True, False, True, False]
    file_of(tmp_path, 1).write_text("".join(written))
    assert [(x.answer, x.columns) for x in read_rollouts(tmp_path, 1)] == [(7, columns)] * 4
    file_of(tmp_path, 1).write_text(written[1])
    with pytest.raises(InputError, match="first line of its group"):
        read_rollouts(tmp_path, 1)
