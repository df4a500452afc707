"""The order of a step's stages, and which steps the draft policy learns from."""

import pytest

from mmserve.kernels.transfer import AsyncHostCopy
from mmserve.spec.draft_policy import FixedDraftPolicy
from mmserve.spec.tree import NO_DRAFT
from support.harness import Harness
from support.images import photo, user_turn


@pytest.mark.parametrize(
    ("loop", "expected"),
    [("plain", ["forward", "sample", "wait"]), ("overlap", ["forward", "wait", "sample"])],
)
def test_with_overlap_the_host_waits_only_after_the_next_launch(qwen, monkeypatch, loop, expected):
    harness, calls = Harness(qwen, loop=loop), []
    harness.add(harness.request([1, 2, 3], ignore_eos=True))
    harness.step()

    def spy_on(owner, name):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: calls.append(name) or method(*args))

    spy_on(harness.engine.runner, "forward")
    spy_on(harness.engine.runner, "sample")
    spy_on(AsyncHostCopy, "wait")
    for _ in range(3):
        harness.step()
    assert calls == 3 * expected


class ObservantPolicy(FixedDraftPolicy):
    def __init__(self):
        super().__init__(NO_DRAFT)
        self.batch_sizes = []

    def observe(self, tree_config, seconds, paths):
        self.batch_sizes.append(len(paths))


# With overlap, the abort comes while the last step with two sequences is in flight.
@pytest.mark.parametrize(("loop", "expected"), [("plain", [1, 2, 2, 1, 1]), ("overlap", [1, 2, 1])])
def test_only_steps_of_live_decodes_are_timed(qwen, loop, expected):
    policy = ObservantPolicy()
    harness = Harness(qwen, loop=loop, draft_policy=policy)

    def add_and_step(prompt, num_steps):
        answers = harness.add(harness.request(prompt, ignore_eos=True))
        for _ in range(num_steps):
            harness.step()
        return answers

    add_and_step([1, 2, 3], 2)  # a prefill, and a decode
    harness.abort(add_and_step([4, 5, 6], 3))  # a mixed step, and two of two decodes
    harness.step()
    harness.step()
    assert policy.batch_sizes == expected


def test_a_choices_times_follow_its_phases(qwen, monkeypatch):
    """On a made-up clock, a pass of the decoder takes 1 s and a call of the encoder 100 s."""
    harness, clock = Harness(qwen, max_num_seqs=2), [1.0]
    monkeypatch.setattr("time.perf_counter", lambda: clock[0])

    def make_slow(owner, name, seconds):
        method = getattr(owner, name)

        def slow(*arguments):
            clock[0] += seconds
            return method(*arguments)

        monkeypatch.setattr(owner, name, slow)

    make_slow(harness.model.decoder, "forward", 1)
    make_slow(harness.model.tower, "encode", 100)
    small, large = (
        harness.request(user_turn(photo("cat", (56, side))), None, str(side), max_tokens=3, seed=0)
        for side in (56, 168)
    )
    answers = harness.run(small, large, large)
    times = [
        (usage.queue_seconds, usage.encode_seconds, usage.prefill_seconds, usage.decode_seconds)
        for usage in (answer.usage for answer in answers)
    ]
    # The first two share a call of the encoder. The third waits for a place, and has a cache hit.
    assert times == [(0, 25, 101, 2), (0, 75, 101, 2), (103, 0, 1, 2)]
