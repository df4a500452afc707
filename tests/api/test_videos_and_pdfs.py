"""Videos and PDFs as people send them, through the server."""

import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from PIL import Image

from support.images import user_turn
from support.media import endless_pdf, lossless_video, pan, pdf_bytes, pdf_part, video_part
from support.server import error_of, wait_for

FRAMES = pan(12)
VIDEO = lossless_video(FRAMES, fps=4)
PDF = pdf_bytes()
SMALL = {"mm_processor_kwargs": {"max_pixels": 112 * 112}}


def test_a_video_stored_sideways_gives_the_bits_of_the_upright_one(server):
    sideways = [frame.transpose(Image.Transpose.ROTATE_90) for frame in FRAMES]
    from_a_phone = lossless_video(sideways, 4, container="mov", rotation=(-90, False))
    expected = server.answer(video_part(VIDEO), "what moves", max_tokens=8)
    assert server.answer(video_part(from_a_phone), "what moves", max_tokens=8) == expected
    unturned = video_part(lossless_video(sideways, 4))
    assert server.answer(unturned, "what moves", max_tokens=8) != expected


def test_every_way_to_name_a_file_gives_the_same_answer(server, image_host, media_folder):
    def named(data, name):
        (media_folder / name).write_bytes(data)
        image_host.image = data
        return (media_folder / name).as_uri(), image_host.url + "/cat"

    expected = server.answer(video_part(VIDEO))
    for url in named(VIDEO, "a.mp4"):
        assert server.answer({"type": "video_url", "video_url": {"url": url}}) == expected
    expected = server.answer(pdf_part(PDF), **SMALL)
    for url in named(PDF, "a.pdf"):
        assert server.answer({"type": "file", "file": {"file_data": url}}, **SMALL) == expected
    urls = []
    for number, frame in enumerate(FRAMES[::2]):
        frame.save(media_folder / f"{number}.png")
        urls.append((media_folder / f"{number}.png").as_uri())
    frames = {"type": "video_url", "video_url": {"url": urls}}
    assert server.answer(frames) == server.answer(video_part(VIDEO))


def test_the_sdk_sends_both_and_tokenize_counts_them(server):
    messages = [user_turn(video_part(VIDEO), pdf_part(PDF), "what are these")]
    counts = []
    for extra in SMALL, SMALL | {"media_io_kwargs": {"video": {"num_frames": 2}}}:
        answer = server.openai.chat.completions.create(
            model=server.model, messages=messages, max_tokens=1, seed=0, extra_body=extra
        )
        counts.append(answer.usage.prompt_tokens)
        counted = server.http.post("/tokenize", json={"messages": messages} | extra)
        assert counted.json()["count"] == counts[-1]
    assert counts[0] - counts[1] == 2 * 6  # two pairs of 84 x 56 pixels


@pytest.mark.parametrize("part", [video_part(VIDEO[:-200]), pdf_part(PDF[:-200])])
def test_a_cut_file_is_named_before_the_stream(server, part):
    error = error_of(server.ask("see", part, stream=True), 400)
    assert "damaged or cut short" in error["message"]
    assert error["param"] == "messages[0].content[1]"


def test_a_decoder_that_hangs_and_then_crashes_fails_only_its_request(server):
    def busy_fork():
        for process in psutil.Process(server.process.pid).children():
            if "mmserve.vision.decode_process" in process.cmdline():
                for fork in process.children():
                    if sum(fork.cpu_times()[:2]) > 0.2:
                        return fork
        return None

    def find():
        try:
            return busy_fork()
        except psutil.NoSuchProcess:  # the fork that counted the pages
            return None

    expected = server.answer(video_part(VIDEO))
    with ThreadPoolExecutor() as pool:
        doomed = pool.submit(server.ask, pdf_part(endless_pdf()), **SMALL)
        fork = wait_for(find, "the decoder to be busy")
        assert server.answer(video_part(VIDEO), cache_salt="decode it again") == expected
        fork.send_signal(signal.SIGSEGV)
        assert "the decoder crashed" in error_of(doomed.result(), 400)["message"]
    assert server.answer(pdf_part(PDF), cache_salt="draw it again", **SMALL)
