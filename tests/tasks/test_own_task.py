"""What a task that is not in the table can rely on."""

import numpy as np
import pytest

from bertie.tasks.multilabel import Multilabel
from bertie.tasks.scoring.agreement import agreement


def test_agreement_reads_any_tasks_answer():
    first, second = ([{"share": share} for share in shares] for shares in ([0.1, 0.9], [0.3, 0.5]))
    assert agreement(first, second, "share") == pytest.approx(0.7)
    assert (
        agreement([{"colour": "red"}] * 2, [{"colour": "red"}, {"colour": "blue"}], "colour") == 0.5
    )


def test_a_share_that_is_far_from_its_prediction_is_doubted():
    shares = np.linspace(0.05, 0.95, 50)[:, None]
    logits, shares[2] = np.log(shares / (1 - shares)), 0.9
    assert np.flatnonzero(Multilabel().doubts(logits, shares)[1]).tolist() == [2]
