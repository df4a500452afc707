"""No client keeps another waiting, whatever it asks for. All is counted in steps."""

from dataclasses import replace

import pytest

from mmserve.scheduler.batch import SpecBudget
from mmserve.scheduler.encoder_cache import EncoderLimits
from support.fake_engine import PLAIN, ROOMY, FakeEngine, prompt_of

SLICED = replace(ROOMY, encoder=EncoderLimits(40, 1000, work_per_slice=40))
SMALL = prompt_of([1] * 3, ("small", 4))


def run(engine, steps, spec=PLAIN):
    for _ in range(steps):
        engine.step(spec)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("spec", [PLAIN, SpecBudget(4, 3, 4)])
@pytest.mark.parametrize("scarce", [{}, {"num_pages": 12}, {"max_num_batched_tokens": 16}])
def test_a_newcomer_does_not_wait_for_a_thousand_choices(scarce, spec, overlap):
    engine = FakeEngine(replace(ROOMY, **scarce), overlap=overlap)
    for number in range(8):
        engine.add(prompt_of([0] * 5), 150, salt=str(number), n=128, client="heavy")
    run(engine, 30, spec)
    assert engine.steps_until(engine.add(SMALL), spec) <= 2 + overlap
    assert len(engine.open) <= 8 + 2 * ROOMY.max_num_seqs


def test_with_one_running_sequence_a_newcomer_waits_for_a_choice_or_two():
    engine = FakeEngine(replace(ROOMY, max_num_seqs=1))
    engine.add(prompt_of([0] * 5), 10, n=128)
    run(engine, 3)
    assert engine.steps_until(engine.add(SMALL)) <= 2 * 10


def test_two_heavy_clients_share_the_batch_and_do_not_keep_swapping():
    engine = FakeEngine()
    engine.add(prompt_of([0]), 100, n=128, client="first")
    run(engine, 5)
    engine.add(prompt_of([1]), 100, n=128, client="second")
    run(engine, 50)
    num_running = sum(sequence.client_id == "second" for sequence in engine.scheduler.running)
    assert num_running == engine.scheduler.num_preemptions == ROOMY.max_num_seqs // 3


@pytest.mark.parametrize("client", ["", "one for all"])
@pytest.mark.parametrize("wait", [0, 20, 60, 90])
def test_a_short_prompt_passes_eight_long_ones(client, wait):
    engine = FakeEngine(replace(ROOMY, num_pages=2000, max_num_batched_tokens=256))
    for number in range(8):
        engine.add(prompt_of([0] * 4000), salt=str(number), client=client)
    engine._read = engine._check_pages = lambda *_: None  # which are slow at this length
    run(engine, wait)
    assert engine.steps_until(engine.add(SMALL)) == 1


def test_equal_prompts_finish_in_order_and_one_at_a_time():
    engine = FakeEngine()
    prompts = [engine.add(prompt_of([0] * 128), salt=salt) for salt in "abcd"]
    assert [engine.steps_until(prompt) for prompt in prompts] == [4, 4, 4, 4]


def test_short_prompts_that_never_end_do_not_starve_a_long_one():
    engine = FakeEngine()
    long = engine.add(prompt_of([0] * 640))
    for step in range(100):
        engine.add(prompt_of([1] * 32), salt=str(step))  # all that the engine can do
        engine.step()
    assert long.finisher.reason


def test_a_large_prompt_is_not_kept_out_of_the_pool_by_small_ones():
    engine = FakeEngine(replace(ROOMY, num_pages=12))
    for step in range(150):
        if step % 4 == 0:
            engine.add(prompt_of([1] * 20), 10, salt=str(step))
        if step == 10:
            large = engine.add(prompt_of([0] * 180))
        engine.step()
    assert large.finisher.reason


def test_a_prompt_that_waits_for_a_prefix_lends_its_priority_to_the_producer():
    engine = FakeEngine()
    engine.add(prompt_of([0] * 1000))
    engine.step()
    engine.add(prompt_of([1] * 800))
    engine.step()
    same_prefix = engine.add(prompt_of([0] * 60))
    assert engine.steps_until(same_prefix) == 2
    assert same_prefix.num_cached_tokens == 48


def test_a_large_image_is_sliced_and_others_go_on_meanwhile():
    engine = FakeEngine(SLICED)
    decoding = engine.add(prompt_of([0]), 100)
    engine.step()
    giants = [engine.add(prompt_of((name, 800))) for name in "ab"]
    run(engine, 5)
    assert engine.steps_until(engine.add(SMALL)) == 1
    assert engine.steps_until(engine.add(prompt_of(("medium", 60)))) <= 3
    assert decoding.finisher.num_tokens == 1 + 5 + 1 + 3
    assert giants[0] in engine.scheduler.running and giants[1].req_index < 0
    engine.finish()
    assert engine.num_encodings == 4


def test_later_images_cannot_keep_one_from_beginning():
    engine = FakeEngine(replace(SLICED, max_num_batched_tokens=500))
    for step in range(60):
        if step == 1:
            medium = engine.add(prompt_of(("medium", 60)))
        while len(engine.open) < 4:
            engine.add(prompt_of((len(engine.prompts), 101)))
        engine.step()
    assert medium.finisher.reason


@pytest.mark.parametrize("steps_before", [3, 60])
def test_a_preempted_large_image_does_not_jump_the_queue(steps_before):
    engine = FakeEngine(replace(SLICED, encoder=replace(SLICED.encoder, work_of=_quadratic)))
    giant = engine.add(prompt_of(("giant", 80)), 100)
    run(engine, steps_before)
    assert giant.has_output == (steps_before == 60)
    engine.scheduler.preempt_all()
    engine.embeddings.clear(), engine.unfinished.clear()
    for step in range(20):
        assert engine.steps_until(engine.add(prompt_of((step, 4)))) == 1


def _quadratic(image):
    return image.num_patches**2 // 4


def test_a_hang_up_ends_the_encoding_unless_another_waits_for_it():
    engine = FakeEngine(replace(SLICED, encoder=EncoderLimits(80, 1000, work_per_slice=40)))
    first, second = (engine.add(prompt_of([token], ("giant", 800))) for token in (0, 1))
    run(engine, 3)
    engine.remove(first)
    assert len(engine.unfinished) == 1
    engine.remove(second)
    assert not engine.unfinished


def test_small_images_do_not_push_out_one_that_is_half_read():
    engine = FakeEngine(replace(SLICED, encoder=EncoderLimits(40, 400, work_per_slice=40)))
    giant = engine.add(prompt_of(("giant", 400)))
    for step in range(40):
        engine.add(prompt_of((step, 10)))
        engine.step()
    assert giant.finisher.reason and engine.num_encodings == 41
