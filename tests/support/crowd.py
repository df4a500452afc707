"""Random requests, and ways to run them alone and in a crowd."""

from support.families import ROWS
from support.images import photo, user_turn
from support.media import pan
from support.training import WORDS

SAMPLING = [
    {"temperature": 0},
    {"temperature": 0.6},
    {"temperature": 1},
    {"temperature": 0.8, "top_p": 0.9, "top_k": 40, "min_p": 0.02},
    {"temperature": 0, "repetition_penalty": 1.2, "presence_penalty": 0.5, "min_tokens": 1},
    {"temperature": 0.6, "frequency_penalty": 0.4, "logit_bias": {70: 2}, "stop": ["a ", "is"]},
]


def random_requests(harness, rng, count, with_images=True, with_videos=False):
    """Many share an opening or a picture, so that the caches have something to get wrong."""
    openings = [" ".join(rng.choices(WORDS, k=rng.randint(1, 30))) for _ in range(3)]
    sizes = [(rng.randint(30, 160), rng.randint(30, 160)) for _ in range(3)]
    pictures = [photo(name, size) for name in ("cat", "rocket") for size in sizes]
    if with_videos:  # The same frames at two rates differ only in their times.
        frames = pan(5, (60, 40))
        pictures += [{"type": "video", "video": frames, "fps": fps} for fps in (0.5, 4)] * 2
    requests = []
    for _ in range(count):
        parts = [rng.choice(openings), *rng.sample(pictures, rng.randint(0, 2) * with_images)]
        parts.append(" ".join(rng.choices(WORDS, k=rng.randint(1, 12))))
        params = {"seed": rng.randrange(99), "n": rng.choice([1, 1, 3]), **rng.choice(SAMPLING)}
        processor = ROWS[harness.model.config.family].small_images
        requests.append(
            harness.request(user_turn(*parts), processor, max_tokens=rng.randint(1, 60), **params)
        )
    return requests


def each_alone(harness, requests):
    answers = []
    for request in requests:
        harness.engine.flush_cache()
        answers.append(harness.add(request))
        harness.finish()
    return answers


def in_a_crowd(harness, requests, rng):
    """The requests arrive at random, among copies that hang up and flushes of the caches."""
    answers, doomed = {}, []
    for index in rng.sample(range(len(requests)), len(requests)):
        answers[index] = harness.add(requests[index])
        if rng.random() < 0.4:
            doomed.append(harness.add(rng.choice(requests)))
        for _ in range(rng.randint(0, 3)):
            if not harness.engine.is_idle:
                harness.step()
        if doomed and rng.random() < 0.4:
            harness.abort(doomed.pop(rng.randrange(len(doomed))))
        if rng.random() < 0.05:
            harness.engine.flush_cache()
    harness.finish()
    return [answers[index] for index in range(len(requests))]


def crowded_settings(rng, requests):
    tight = max(len(r.prompt.token_ids) + r.max_tokens for r in requests) + 16
    yield {"max_total_tokens": tight, "max_num_batched_tokens": rng.randint(20, 70)}
    yield {"max_num_batched_tokens": rng.randint(1, 19), "max_num_seqs": rng.randint(2, 6)}
    yield {"max_total_tokens": tight + 64, "enable_prefix_caching": False, "loop": "overlap"}
    yield {"loop": "overlap"}


def steps(answers):
    return [[choice.usage.steps for choice in choices] for choices in answers]
