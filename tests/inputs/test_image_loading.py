"""What a request's images cost, and what is read from a file of several pages."""

import gc
import math
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image, TiffImagePlugin

from mmserve.inputs import PromptBuilder
from mmserve.inputs.budget import Budget, SizeClass
from mmserve.inputs.context import PreprocessContext
from mmserve.models.model_config import load_model_config
from mmserve.request_errors import Cancelled, RequestError
from mmserve.vision.decode import DecodedImage, EncodedImage
from support.images import encoded, photo, png_that_claims, summary, user_turn
from support.server import url_part, wait_for

PAGES = [photo("cat", (84, 56)), photo("coffee", (56, 112)).convert("L"), photo("cat", (56, 56))]
TIFF = encoded(PAGES[0], "TIFF", save_all=True, append_images=PAGES[1:], compression="tiff_lzw")
GIANT = png_that_claims(8900, 8900)  # decoding it would fail


@pytest.fixture(scope="module")
def config(checkpoint):
    return load_model_config(str(checkpoint("qwen2_vl")))


@pytest.fixture(scope="module")
def prompts(config):
    return PromptBuilder(config)


def test_each_page_of_a_tiff_is_an_image(prompts):
    def chat(*images):
        return summary(prompts.chat([user_turn("a", *images, "b", PAGES[2]), user_turn(*images)]))

    assert chat(TIFF) == chat(url_part(TIFF)) == chat(*PAGES)


def test_a_thumbnail_is_no_page(prompts, tmp_path):
    with TiffImagePlugin.AppendingTiffWriter(tmp_path / "scan.tiff", new=True) as file:
        for page, is_reduced in zip(PAGES, (0, 1, 0), strict=True):
            page.save(file, "TIFF", tiffinfo={254: is_reduced})
            file.newFrame()
    scan = prompts.chat([user_turn((tmp_path / "scan.tiff").read_bytes())])
    assert summary(scan) == summary(prompts.chat([user_turn(*PAGES[::2])]))


def test_limits_count_pages(config):
    prompts = PromptBuilder(config, max_images=3, max_image_pixels=84 * 56)
    with pytest.raises(RequestError, match=r"at most 3 images.*not 4.*TIFF"):
        prompts.chat([user_turn(TIFF, PAGES[0])])
    with pytest.raises(RequestError, match="56x112") as caught:
        prompts.chat([user_turn(TIFF)])
    assert caught.value.param == "messages[0].content[0]"


@pytest.mark.parametrize("family", ["qwen2_vl", "idefics3"])
def test_images_that_cannot_fit_are_refused_by_their_headers(checkpoint, family):
    prompts = PromptBuilder(load_model_config(str(checkpoint(family))))
    text_tokens = len(prompts.chat([user_turn("hi")]).token_ids) + 4 * 256
    with pytest.raises(RequestError, match="maximum context length is") as caught:
        prompts.chat([user_turn(*[GIANT] * 256)], max_prompt_tokens=text_tokens)
    assert caught.value.code == "context_length_exceeded"


def test_an_image_that_needs_too_much_memory_is_refused(config):
    prompts = PromptBuilder(config, mm_processor_kwargs={"max_pixels": 12845056})
    part = {"type": "image", "image": png_that_claims(800, 80000)}
    with pytest.raises(RequestError, match=r"would take [\d,]+ MiB"):
        prompts.chat([user_turn(part | {"resized_width": 50000, "resized_height": 250})])


def test_an_image_is_not_decoded_until_the_pixel_budget_admits_it(prompts):
    budget, bodies = (
        Budget(SizeClass(math.inf, capacity=1)),
        Budget(SizeClass(math.inf, capacity=1)),
    )
    first, leaving, last = (
        PreprocessContext(pixel_budget=budget, waiting_budget=Budget(SizeClass(math.inf)))
        for _ in range(3)
    )
    prompts.chat([user_turn(PAGES[0])], ctx=first)
    leaving.memory.append(bodies.reserve(1))
    with ThreadPoolExecutor(2) as pool:
        never_decoded = pool.submit(prompts.chat, [user_turn(GIANT)], ctx=leaving)
        wait_for(lambda: leaving.slot, "the wait for the budget")
        assert bodies.reserve(1).granted.done()
        answer = pool.submit(prompts.chat, [user_turn(PAGES[1])], ctx=last)
        wait_for(lambda: last.slot, "the wait for the budget")
        leaving.cancel()
        assert isinstance(never_decoded.exception(), Cancelled) and not answer.done()
        first.release_pixels()
        assert answer.result().images
    assert not (after := budget.reserve(1)).granted.done()
    last.release_pixels()
    assert after.granted.done()


def test_a_giant_waits_for_a_giant_and_a_small_image_does_not(prompts):
    ctx = PreprocessContext()
    with (
        ThreadPoolExecutor() as pool,
        PreprocessContext().hold_slot(prompts._media._images.budget, 2**40),
    ):
        giant = pool.submit(prompts.chat, [user_turn(GIANT)], ctx=ctx)
        try:
            wait_for(lambda: ctx.slot or giant.done(), "the giant to queue")
            assert prompts.chat([user_turn(photo("rocket", (99, 99)))]).images
            assert not ctx.slot.granted.done()
        finally:
            ctx.cancel()
        assert isinstance(giant.exception(), Cancelled)


class Impatient(PreprocessContext):
    def __init__(self, patience):
        super().__init__()
        self.patience, self.checks = patience, 0

    def check_cancelled(self):
        self.checks += 1
        if self.checks > self.patience:
            raise Cancelled


def test_a_decode_stops_partway():
    ctx = Impatient(10**9)
    image = EncodedImage(encoded(Image.new("L", (4000, 4000))), 10**8, check=ctx.check_cancelled)
    ctx.patience = ctx.checks + 12  # opening the file again takes fewer reads
    with pytest.raises(Cancelled) as caught:
        image.decode()
    assert "load" in [entry.name for entry in caught.traceback]


def test_a_disconnect_while_resizing_frees_the_pixels_at_once(prompts, monkeypatch):
    ctx, images, init = Impatient(10**9), [], DecodedImage.__init__

    def hang_up_soon(self, image, check):
        images.append(weakref.ref(image))
        ctx.patience = ctx.checks + 1
        init(self, image, check)

    monkeypatch.setattr(DecodedImage, "__init__", hang_up_soon)
    gc.disable()
    try:
        with pytest.raises(Cancelled) as caught:
            prompts.chat([user_turn(encoded(Image.new("LA", (2000, 2000))))], ctx=ctx)
        assert caught.value and [image() for image in images] == [None]
    finally:
        gc.enable()
    assert ctx.checks == ctx.patience + 1


def test_counting_tokens_keeps_no_pixels(prompts):
    turn = [user_turn(encoded(PAGES[0]))]
    counted, whole = (
        prompts.chat(turn, ctx=PreprocessContext(needs_pixels=False)),
        prompts.chat(turn),
    )
    assert counted.token_ids == whole.token_ids
    assert (counted.images[0].pixels.size, whole.images[0].pixels.size) == (0, 3 * 84 * 56)
