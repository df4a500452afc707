import base64
import io
import json
import random
import subprocess
import sys

import av
import numpy as np
import pytest

from mmserve.api.bench.data import DESCRIBE_VIDEO
from mmserve.api.bench.videos import Video
from support.media import encoded_video, media_url, pan, pdf_bytes, pdf_part, video_part


def frames_of(url):
    with av.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))) as container:
        return list(container.decode(video=0))


def shrunk(frames):
    return np.array([np.asarray(frame.to_image().resize((28, 28)), int) for frame in frames])


def write_request(folder, *parts):
    file = folder / "requests.jsonl"
    file.write_text(json.dumps({"messages": [{"role": "user", "content": parts}]}))
    return file


def test_no_frame_of_the_synthetic_videos_repeats_unless_asked(bench, mock):
    flags = ("--video-seconds=2.5", "--video-size=64x48", "--video-fps=2", "--num-prompts=7")
    (run,) = bench(mock.url, *flags, dataset=None)
    assert run.dataset == "synthetic videos of 2.5 s, 64x48, 2 fps"
    seen = set()
    for body in mock.bodies:
        video, text = body["messages"][0]["content"]
        url = video["video_url"]["url"]
        assert video == {"type": "video_url", "video_url": {"url": url}}
        assert url.startswith("data:video/mp4;base64,")
        assert text == {"type": "text", "text": DESCRIBE_VIDEO}
        frames = frames_of(url)
        assert [(f.time, f.width, f.height) for f in frames] == [(n / 2, 64, 48) for n in range(5)]
        assert [frame.time for frame in frames if frame.key_frame] == [0, 2]
        seen |= {pixels.tobytes() for pixels in shrunk(frames)}
    assert len(seen) == (1 + 7) * 5

    mock.bodies.clear()
    bench(mock.url, *flags, "--reuse-media", dataset=None)
    assert len(set(map(json.dumps, mock.bodies))) == 5  # one for each photograph


@pytest.mark.parametrize(
    "options",
    [
        {"times": [0, 0.1, 0.5, 0.6, 1.5, 1.6, 1.7], "rotation": (90, False)},
        {"container": "webm", "codec": "libvpx-vp9", "frames": pan(6, (95, 63))},
        {"container": "matroska", "pix_fmt": "yuv444p10le", "sound_seconds": 0.5},
        {"container": "mov", "codec": "mjpeg", "pix_fmt": "yuvj420p"},
    ],
    ids=["turned with uneven times", "odd sides", "10 bits with sound", "full range"],
)
def test_a_tinted_video_is_distinct_and_keeps_its_look_times_and_keyframes(options):
    data = encoded_video(**{"frames": pan(6), "options": {"g": "4"}} | options)
    original, rng = frames_of(media_url(data)), random.Random(0)
    copies = [frames_of(Video(data, "here").url(rng)) for _ in range(3)]

    def facts(frames):
        return [(round(frame.time, 3), frame.key_frame, frame.rotation) for frame in frames]

    assert len({pixels.tobytes() for copy in copies for pixels in shrunk(copy)}) == 3 * 6
    for copy in copies:
        assert facts(copy) == facts(original)
        assert np.abs(shrunk(copy) - shrunk(original)).mean() < 4


def test_a_data_files_videos_are_tinted_and_its_pdfs_are_not(bench, mock, pictures, caplog):
    video, pdf = encoded_video(pan(3)), pdf_bytes()
    (pictures / "a.mp4").write_bytes(video)
    (pictures / "a.pdf").write_bytes(pdf)
    data = write_request(
        pictures,
        {"type": "video", "video": "a.mp4", "fps": 1},
        video_part(video),
        {"type": "file", "file": {"filename": "document.pdf", "file_data": "a.pdf", "pages": "2"}},
        {"type": "video", "video": ["white.png", "white.png"]},
    )
    bench(mock.url, "--num-prompts=1", "--reuse-images", dataset=data)
    *sent, _ = mock.bodies[-1]["messages"][0]["content"]
    assert sent == [video_part(video, fps=1), video_part(video), pdf_part(pdf, pages="2")]
    assert "PDF" not in caplog.text

    bench(mock.url, "--num-prompts=1", dataset=data)
    first, second, file, listed = mock.bodies[-1]["messages"][0]["content"]
    urls = [media_url(video), first["video_url"]["url"], second["video_url"]["url"]]
    assert len({shrunk(frames_of(url)).tobytes() for url in urls}) == 3
    assert (first["video_url"]["fps"], file) == (1, sent[2])
    header, *frames = listed["video_url"]["url"].split(",")
    assert (header, len(set(frames))) == ("data:video/jpeg;base64", 2)
    assert "1 requests have a PDF, which is not made distinct" in caplog.text
    assert "a video" not in caplog.text

    bench(mock.url, "--num-prompts=1", dataset=write_request(pictures, listed))
    (again,) = mock.bodies[-1]["messages"][0]["content"]
    assert len({*frames, *again["video_url"]["url"].split(",")[1:]}) == 4


def test_videos_need_no_torch():
    code = "import sys; sys.modules.update(torch=None, transformers=None)"
    subprocess.run(
        [sys.executable, "-P", "-c", f"{code}; import mmserve.api.bench.videos"], check=True
    )


def test_a_video_that_cannot_be_tinted_is_named(bench, mock, tmp_path, caplog):
    avi, remote = encoded_video(pan(2), container="avi"), f"{mock.url}/cat.mp4"
    elsewhere = (tmp_path / "only-on-the-server.mp4").as_uri()
    for url in (media_url(b"text"), media_url(avi), remote, [remote, remote], elsewhere):
        part = {"type": "video_url", "video_url": {"url": url}}
        for flags, warnings in ([], 1), (["--reuse-images"], 0):
            mock.bodies.clear()
            caplog.clear()
            bench(
                mock.url, "--num-prompts=2", *flags, dataset=(file := write_request(tmp_path, part))
            )
            assert [body["messages"][0]["content"] for body in mock.bodies] == [[part]] * 3
            warning = f"2 requests, such as {file}:1, have a video that is not made distinct"
            assert caplog.text.count(warning) == warnings

    (tmp_path / "a.avi").write_bytes(avi)
    data = write_request(tmp_path, {"type": "video", "video": "a.avi"})
    bench(mock.url, "--num-prompts=1", dataset=data)
    (sent,) = mock.bodies[-1]["messages"][0]["content"]
    assert base64.b64decode(sent["video_url"]["url"].partition(",")[2]) == avi


def test_a_video_that_is_damaged_after_its_start_is_sent_as_it_is(bench, mock, tmp_path, caplog):
    data = encoded_video(pan(30))
    with av.open(io.BytesIO(data)) as container:
        last = [packet for packet in container.demux(video=0) if packet.size][-1]
    part = video_part(data[: last.pos] + b"\xff" * last.size + data[last.pos + last.size :])
    bench(mock.url, "--num-prompts=1", dataset=write_request(tmp_path, part))
    assert mock.bodies[-1]["messages"][0]["content"] == [part]
    assert "requests.jsonl:1: a video is sent as it is" in caplog.text
