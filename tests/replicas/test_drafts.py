"""A replica that is restarted gets the current draft."""

import numpy as np
import pytest

from tests.support.drafts import make_head
from tests.support.engine import draft_tensors, on_replica
from tests.support.helpers import small_engine
from tests.support.replicas import PAIR, kill, wait_for_all

pytestmark = pytest.mark.slow


def test_it_keeps_the_draft_of_its_files_or_copies_an_updated_one(tmp_path):
    config = make_head("eagle3").save(tmp_path)
    with small_engine(tmp_path, speculative_config=config, **PAIR) as llm:
        first = on_replica(llm, 0, draft_tensors)
        new = first | {"draft.fc.weight": first["draft.fc.weight"] + 1}
        for count, expected in enumerate((first, new), start=1):
            if expected is new:
                llm.update_weights({"draft.fc.weight": new["draft.fc.weight"]})
            llm.update_weights(tmp_path)  # only the language model
            kill(llm, 1)
            wait_for_all(llm, count)
            np.testing.assert_equal(on_replica(llm, 1, draft_tensors), expected)
