"""Videos as people have them. The reader is called directly, without its process."""

import ctypes
import io
import random
import tempfile
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from mmserve import RequestError
from mmserve.vision import video_file
from mmserve.vision.video_timeline import VideoLimits
from support.images import encoded, photo
from support.media import encoded_video, lossless_video, pan

LIMITS = VideoLimits(max_seconds=100, max_pixels=200 * 200)
FRAMES = pan(30)
FORMATS = [
    ("mp4", "libx264"),
    ("mov", "libx265"),
    ("matroska", "libx264"),
    ("webm", "libvpx-vp9"),
    ("webm", "libvpx"),
    ("mp4", "libsvtav1"),
    ("mp4", "mpeg4"),
]
FAST_START = {"movflags": "faststart"}
FRAGMENTED = {"movflags": "frag_keyframe+empty_moov"}


def read(data, indices=None, limits=LIMITS):
    """Returns the header, and the pixels of the frames at `indices`, or of them all."""
    with tempfile.TemporaryFile() as file:
        file.write(data)
        file.flush()
        (info,) = video_file.probe(file, limits)
        indices = range(info.num_frames) if indices is None else indices
        return info, [frame.tobytes() for frame in video_file.decode(file, limits, indices)]


def played(data):
    """Every frame, by PyAV's plainest means."""
    with av.open(io.BytesIO(data)) as container:
        return [frame.to_image().tobytes() for frame in container.decode(video=0)]


def remuxed(data, container, first_packet=0, shift=0, has_pts=True):
    """As a cut without re-encoding. Times below zero make an edit list."""
    file = io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(file, "w", container) as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        for packet in [packet for packet in source.demux(video=0) if packet.size][first_packet:]:
            packet.pts = packet.pts if has_pts else packet.dts
            ticks = round(shift / packet.time_base)
            packet.pts, packet.dts, packet.stream = packet.pts + ticks, packet.dts + ticks, stream
            output.mux(packet)
    return file.getvalue()


@pytest.mark.parametrize(("container", "codec"), FORMATS)
def test_each_container_and_codec(container, codec):
    options = {"container": container, "codec": codec, "options": {"g": "6"}, "sound_seconds": 5}
    data = encoded_video(FRAMES, fps="30000/1001", **options)
    info, frames = read(data)
    assert (info.size, info.num_frames, info.fps) == ((96, 64), 30, pytest.approx(30000 / 1001))
    assert frames == played(data) and len(set(frames)) == 30
    assert read(data, [0, 13, 13, 29])[1] == [frames[index] for index in (0, 13, 13, 29)]


@pytest.mark.parametrize(
    ("codec", "options"),
    [
        ("libx264", {"x264-params": "keyint=8:open-gop=1:b-adapt=0:bframes=3:scenecut=0"}),
        ("libx264", {"x264-params": "keyint=8:intra-refresh=1:bframes=0"}),
        ("libx264", {"x264-params": "keyint=8:interlaced=1"}),
        ("libx265", {"x265-params": "log-level=none:pools=none:keyint=8:open-gop=1"}),
    ],
)
def test_skipping_to_a_keyframe_gives_the_frames_of_playing_it_all(codec, options):
    data, rng = encoded_video(pan(60), codec=codec, options=options), random.Random(0)
    frames = played(data)
    for _ in range(12):
        indices = sorted(rng.sample(range(60), rng.randint(1, 5)))
        assert read(data, indices)[1] == [frames[index] for index in indices]


def test_groups_without_a_wanted_frame_are_not_decoded(monkeypatch):
    decoded, original = [], video_file._Video._decode_skipping

    def counted(*arguments):
        for number, frame in original(*arguments):
            decoded.append(number)
            yield number, frame

    monkeypatch.setattr(video_file._Video, "_decode_skipping", counted)
    read(encoded_video(pan(60), options={"x264-params": "keyint=10:scenecut=0"}), [1, 52])
    assert 52 in decoded and not any(10 <= number < 50 for number in decoded)


@pytest.mark.parametrize("pix_fmt", ["rgb24", "yuv420p", "yuv420p10le"])
@pytest.mark.parametrize("container", ["mov", "matroska"])
def test_a_turned_video_gives_the_bits_of_the_upright_one(container, pix_fmt):
    """Each square of four pixels has one colour, so that chroma is subsampled without loss."""
    squares = [frame.resize((48, 32)).resize((96, 64), Image.NEAREST) for frame in FRAMES[:3]]
    codec = "libx264rgb" if pix_fmt == "rgb24" else "libx264"

    def stored(degrees, is_mirrored):
        def turn(plane):
            return np.rot90(np.fliplr(plane) if is_mirrored else plane, -degrees // 90)

        frames = [
            turned(av.VideoFrame.from_image(f).reformat(format=pix_fmt), turn) for f in squares
        ]
        options = {"container": container, "codec": codec, "pix_fmt": pix_fmt}
        return encoded_video(
            frames, options={"qp": "0"}, rotation=(degrees, is_mirrored), **options
        )

    upright = read(stored(0, False))
    assert upright[0].size == (96, 64)
    for degrees in 0, 90, 180, 270:
        for is_mirrored in False, True:
            assert read(stored(degrees, is_mirrored)) == upright, (degrees, is_mirrored)


def turned(frame, turn):
    """Applies a function of arrays to each of a frame's planes."""
    dtype, depth = {"rgb24": ("u1", 3), "yuv420p": ("u1", 1)}.get(frame.format.name, ("u2", 1))

    def samples(plane):
        rows = np.frombuffer(plane, dtype).reshape(plane.height, -1)
        return rows[:, : plane.width * depth].reshape(plane.height, plane.width, depth)

    planes = [turn(samples(plane)) for plane in frame.planes]
    result = av.VideoFrame(planes[0].shape[1], planes[0].shape[0], frame.format.name)
    for target, values in zip(result.planes, planes, strict=True):
        samples(target)[:] = values
    return result


def test_a_turned_video_keeps_its_colours():
    options = {"qp": "0", "x264-params": "colormatrix=bt709:fullrange=on"}
    plain = played(encoded_video(FRAMES[:1], options=options))[0]
    (half_turned,) = read(encoded_video(FRAMES[:1], options=options, rotation=(180, False)))[1]
    assert Image.frombytes("RGB", (96, 64), half_turned).rotate(180).tobytes() == plain


@pytest.mark.parametrize("container", ["mp4", "matroska"])
def test_a_variable_rate_is_sampled_by_time(container):
    """Ten frames in the first second, and then one that stands for five and one for two."""
    frames, times = FRAMES[:12], [*(number / 10 for number in range(11)), 6, 8]
    data = lossless_video(frames, times=times, container=container)
    info, pixels = read(data, [0, 15, 30, 179, 180, 239])
    assert (info.num_frames, info.fps) == (240, 30)
    assert pixels == [frames[number].tobytes() for number in (0, 5, 10, 10, 11, 11)]


def test_an_edit_list_hides_frames_that_the_header_counts():
    data = encoded_video(FRAMES)
    trimmed = remuxed(data, "mp4", shift=-1.2)
    assert av.open(io.BytesIO(trimmed)).streams.video[0].frames == 30
    info, frames = read(trimmed)
    assert (info.num_frames, info.fps, frames) == (18, 10, played(data)[12:])


@pytest.mark.parametrize("codec", ["libx264", "libvpx-vp9"])
def test_frames_before_the_first_keyframe_are_skipped_as_a_player_skips_them(codec):
    options = {"g": "10", "keyint_min": "10", "bf": "0"}
    data = encoded_video(FRAMES, container="matroska", codec=codec, options=options)
    assert read(remuxed(data, "matroska", first_packet=4))[1] == played(data)[10:]


def test_joined_videos_whose_times_overlap():
    """A muxer then gives the second one's first frames almost the same time, in stored order."""
    options = {"x264-params": "keyint=15:scenecut=0:b-adapt=0:bframes=3"}
    data, file = encoded_video(FRAMES, options=options), io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(file, "w", "mp4") as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        for number, packet in enumerate(packet for packet in source.demux(video=0) if packet.size):
            if 15 <= number < 20:
                packet.pts = packet.dts = round(1.35 / packet.time_base) + number
            packet.stream = stream
            output.mux(packet)
    info, frames = read(file.getvalue())
    order = [played(data).index(frame) for frame in frames]
    assert info.seconds == 3 and order == sorted(order) and (order[0], order[-1]) == (0, 29)


def test_b_frames_whose_times_are_in_the_order_of_storage():
    """That is what a copy from AVI gives."""
    options = {"x264-params": "keyint=10:scenecut=0:b-adapt=0:bframes=2"}
    data = encoded_video(FRAMES, options=options)
    copied = remuxed(data, "mp4", shift=0.2, has_pts=False)
    assert read(copied)[1] == played(data)
    assert read(copied, [4, 25])[1] == [played(data)[index] for index in (4, 25)]


@pytest.mark.parametrize(
    "options",
    [
        {"container_options": FRAGMENTED},
        {"container": "webm", "codec": "libvpx-vp9", "container_options": {"live": "1"}},
    ],
)
def test_a_recording_whose_header_has_no_length(options):
    info, frames = read(data := encoded_video(FRAMES, **options))
    assert (info.seconds, frames) == (3, played(data))


@pytest.mark.parametrize("container", ["mp4", "matroska"])
def test_a_single_frame(container):
    info, frames = read(lossless_video(FRAMES[:1], container=container))
    assert (info.num_frames, frames) == (1, [FRAMES[0].tobytes()])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"container": "matroska"},
        {"container": "webm", "codec": "libvpx-vp9"},
        {"container_options": FAST_START},
        {"container_options": FRAGMENTED},
    ],
)
def test_a_cut_file_is_refused_unless_it_lost_no_frame(options):
    data = encoded_video(FRAMES, sound_seconds=1, **options)
    whole, refused = read(data, [0, 29]), 0
    for size in random.Random(0).sample(range(len(data)), 60):
        try:
            assert read(data[:size], [0, 29]) == whole, size
        except (RequestError, av.FFmpegError):  # The process words FFmpeg's errors.
            refused += 1
    assert refused > 50


@pytest.mark.parametrize(("container", "codec"), FORMATS)
def test_a_block_of_zeros_in_a_frame_is_refused(container, codec):
    data = bytearray(encoded_video(FRAMES, container=container, codec=codec))
    with av.open(io.BytesIO(data)) as file:
        start = data.index(bytes(list(file.demux(video=0))[8]))
    assert len(read(bytes(data))[1]) == 30
    data[start - 8 : start + 200] = bytes(208)
    with pytest.raises((RequestError, av.FFmpegError)):
        read(bytes(data))


def sound_only():
    file = io.BytesIO()
    with (
        av.open(io.BytesIO(encoded_video(sound_seconds=1))) as source,
        av.open(file, "w", "mp4") as to,
    ):
        stream = to.add_stream_from_template(source.streams.audio[0])
        for packet in (packet for packet in source.demux(audio=0) if packet.size):
            packet.stream = stream
            to.mux(packet)
    return file.getvalue()


@pytest.mark.parametrize(
    ("cause", "make"),
    [
        ("empty", lambda: b""),
        ("no video track", sound_only),
        (
            "codec is png; send H.264",
            lambda: encoded_video(container="mov", codec="png", pix_fmt="rgb24"),
        ),
        ("not an MP4", lambda: encoded_video(container="avi", codec="mpeg4")),
        ("not an MP4", lambda: encoded_video(container="mpegts")),
        ("not an MP4", lambda: encoded(photo("cat", (64, 64)), "AVIF")),
        ("max_video_seconds", lambda: encoded_video(FRAMES[:2], times=[0, 1, 100.1])),
        ("202x200.*max_video_pixels", lambda: encoded_video(pan(1, (202, 200)))),
    ],
)
def test_refusals_name_their_cause(cause, make):
    with pytest.raises(RequestError, match=cause):
        read(make())


def test_a_video_at_the_limits_is_read():
    assert read(encoded_video(pan(2, (200, 200)), times=[0, 50, 100]), [0])[0].seconds == 100


def test_a_playlist_cannot_name_another_file(tmp_path):
    (tmp_path / "secret.mp4").write_bytes(encoded_video())
    concat = f"ffconcat version 1.0\nfile '{tmp_path}/secret.mp4'\n"
    hls = f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{tmp_path}/secret.mp4\n#EXT-X-ENDLIST\n"
    for playlist in concat, hls:
        with pytest.raises(RequestError, match="not an MP4"):
            read(playlist.encode())


@pytest.mark.parametrize(
    ("codec", "pix_fmt"),
    [
        ("libx264", "yuv420p"),
        ("libx265", "yuv420p10le"),
        ("mpeg4", "yuv420p"),
        ("mjpeg", "yuvj420p"),
    ],
)
def test_the_pixels_do_not_follow_the_instruction_set(codec, pix_fmt):
    """FFmpeg does not promise this of its conversion to RGB, so each release of PyAV is checked."""
    bundled = sorted(Path(f"{av.__path__[0]}.libs").glob("libavutil*"))
    if not bundled:
        pytest.skip("needs the FFmpeg that PyAV's wheel bundles")
    force_flags = ctypes.CDLL(str(bundled[0])).av_force_cpu_flags
    data = encoded_video(FRAMES[:4], container="mov", codec=codec, pix_fmt=pix_fmt)
    expected = read(data)
    try:
        force_flags(0)
        assert read(data) == expected
    finally:
        force_flags(-1)
