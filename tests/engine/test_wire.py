import json

import numpy as np
import pytest

from mmserve.config import EngineOptions
from mmserve.engine import wire
from support.harness import TREE, Harness
from support.images import photo, user_turn


def test_steps_and_options_arrive_as_they_were_sent(qwen):
    sent = []
    harness = Harness(qwen, "ngram", **TREE, broadcast=sent.append)
    message = user_turn(photo("cat", (84, 56)), "hi")
    harness.answer(harness.request(message, logit_bias={3: 0.1}, seed=2**63, max_tokens=2))
    harness.engine.flush_cache()
    assert sent[0].images and sent[1].decodes.req_indexes and sent[2].digests_to_drop
    sent.append(EngineOptions("a\nb", mm_processor_kwargs={"size": {"tuple": 1}}))
    assert wire.decode(wire.encode(harness.model.config)) == harness.model.config
    with np.printoptions(threshold=10**6):
        assert [repr(wire.decode(wire.encode(item))) for item in sent] == list(map(repr, sent))


@pytest.mark.parametrize("header", [{"Popen": ["true"]}, {"array": ["|O", [1], 0]}])
def test_nothing_else_can_be_made(header):
    with pytest.raises((KeyError, ValueError)):
        wire.decode(bytearray(json.dumps(header).encode() + b"\n" + bytes(8)))
