"""Videos and PDFs for tests, and the content parts that carry them."""

import base64
import io
import tempfile
from fractions import Fraction

import av

from support.images import photo

_MEDIA_TYPES = {"mp4": "video/mp4", "pdf": "application/pdf"}
_FAST = {
    "libx264": {"preset": "veryfast"},
    "libx265": {"preset": "ultrafast", "x265-params": "log-level=none:pools=none"},
    "libvpx-vp9": {"deadline": "realtime", "cpu-used": "8"},
    "libsvtav1": {"preset": "12", "svtav1-params": "lp=1"},
}


def pan(count, size=(96, 64), name="cat"):
    """Frames of a camera that moves across a photo, so that no two are alike."""
    width, height = size
    scene = photo(name, (width + 64, height + 64))
    corners = ((i % 64, i // 64 * 5 % 64) for i in range(count))
    return [scene.crop((x, y, x + width, y + height)) for x, y in corners]


def encoded_video(
    frames=None,
    fps=10,
    container="mp4",
    codec="libx264",
    pix_fmt="yuv420p",
    options=None,
    container_options=None,
    times=None,
    rotation=None,
    sound_seconds=0,
):
    """`frames` are images, or PyAV's frames.

    `times` gives each frame's start in seconds, and then the video's end.

    `rotation` is (degrees anticlockwise, mirrored), which a player applies.
    """
    frames = pan(20) if frames is None else frames
    frames = [f if isinstance(f, av.VideoFrame) else av.VideoFrame.from_image(f) for f in frames]
    with (
        tempfile.NamedTemporaryFile() as file,  # The MP4 muxer reopens it by name for faststart.
        av.open(file.name, "w", container, container_options=container_options) as output,
    ):
        stream = output.add_stream(codec, Fraction(fps), _FAST.get(codec, {}) | (options or {}))
        stream.width, stream.height, stream.pix_fmt = frames[0].width, frames[0].height, pix_fmt
        stream.codec_context.thread_count = 1
        if times:
            stream.codec_context.time_base = Fraction(1, 1000)
        if rotation:
            stream.set_display_rotation(*rotation)
        packets = _silence(output, container, sound_seconds) if sound_seconds else []
        ticks = [round(time * 1000) for time in times] if times else range(len(frames) + 1)
        for index, frame in enumerate([*frames, None]):
            if frame:
                frame.pts = ticks[index]
            for packet in stream.encode(frame):
                packet.duration = ticks[ticks.index(packet.pts) + 1] - packet.pts
                packets.append(packet)
        output.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
        output.close()
        return file.read()


def _silence(output, container, seconds):
    stream = output.add_stream("libopus" if container == "webm" else "aac", 8000, layout="mono")
    frame = av.AudioFrame("s16", "mono", round(8000 * seconds))
    frame.planes[0].update(bytes(frame.planes[0].buffer_size))
    frame.sample_rate, frame.pts = 8000, 0
    return stream.encode(frame) + stream.encode(None)


def lossless_video(frames, fps=10, **options):
    """It decodes to exactly these RGB frames."""
    lossless = {"qp": "0", "preset": "ultrafast"}
    return encoded_video(
        frames, fps, codec="libx264rgb", pix_fmt="rgb24", options=lossless, **options
    )


def looped(data, count):
    """An MP4 that plays `data` so many times, made without encoding."""
    file = io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(file, "w", "mp4") as output:
        stream = output.add_stream_from_template(video := source.streams.video[0])
        for number in range(count):
            source.seek(0)
            for packet in (packet for packet in source.demux(video) if packet.size):
                packet.pts += number * video.duration
                packet.dts += number * video.duration
                packet.stream = stream
                output.mux(packet)
    return file.getvalue()


def pdf_bytes(
    pages=(["Page one"], ["Page two"]), size=(595, 842), rotate=0, trailer="", annotations=()
):
    """A page is a list of lines. The first is a heading. `size` is in points."""
    marks = " ".join(f"{4 + 2 * len(pages) + index} 0 R" for index in range(len(annotations)))
    form = f"/AcroForm << /Fields [{marks}] /DR << /Font << /F 3 0 R >> >> >>" if marks else ""
    kids = " ".join(f"{4 + 2 * index} 0 R" for index in range(len(pages)))
    objects = [
        f"<< /Type /Catalog /Pages 2 0 R {form} >>",
        f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} >>",
        "<< /Type /Font /Subtype /Type1 /BaseFont /Times-Roman >>",
    ]
    width, height = size
    # The text is drawn turned, so that it is upright once the page's /Rotate is applied.
    box, turn = ((height, width), f"0 1 -1 0 {height} 0 cm") if rotate == 90 else (size, "")
    for heading, *lines in pages:
        text = "".join(f" 0 -30 Td ({line}) Tj" for line in lines)
        drawing = f"{turn} BT /F 28 Tf 60 {height - 90} Td ({heading}) Tj /F 16 Tf{text} ET"
        objects += [
            f"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 {box[0]} {box[1]}] /Rotate {rotate} "
            f"/Annots [{marks}] "
            f"/Resources << /Font << /F 3 0 R >> >> /Contents {len(objects) + 2} 0 R >>",
            _stream(drawing),
        ]
    return _pdf([*objects, *annotations], trailer)


def endless_pdf():
    """A valid page that takes hours to draw: each of 12 patterns is tiled with the next one."""
    levels = 12
    page = "<< /Type /Page /Parent 2 0 R /MediaBox [0 0 99 99] /Contents 4 0 R"
    uses = "/Resources << /Pattern << /P {} 0 R >> >>".format
    fill = "/Pattern cs /P scn" + " 0 0 99 99 re f" * 20
    pattern = "/PatternType 1 /PaintType 1 /TilingType 1 /BBox [0 0 99 99] /XStep 99 /YStep 99"
    objects = [
        "<< /Type /Catalog /Pages 2 0 R >>",
        "<< /Type /Pages /Kids [3 0 R] /Count 1 >>",
        f"{page} {uses(5)} >>",
        _stream(fill),
        *(_stream(fill, f"{pattern} {uses(6 + level)}") for level in range(levels)),
        _stream("0 0 9 9 re f", pattern),
    ]
    return _pdf(objects)


def _stream(content, entries=""):
    return f"<< {entries} /Length {len(content)} >>\nstream\n{content}\nendstream"


def _pdf(objects, trailer=""):
    file, table = "%PDF-1.4\n", "0000000000 65535 f \n"
    for number, body in enumerate(objects, start=1):
        table += f"{len(file):010} 00000 n \n"
        file += f"{number} 0 obj\n{body}\nendobj\n"
    count = len(objects) + 1
    end = f"trailer\n<< /Size {count} /Root 1 0 R {trailer} >>\nstartxref\n{len(file)}\n%%EOF\n"
    return f"{file}xref\n0 {count}\n{table}{end}".encode()


def media_url(data, kind="mp4"):
    return f"data:{_MEDIA_TYPES[kind]};base64,{base64.b64encode(data).decode()}"


def video_part(data, **options):
    return {"type": "video_url", "video_url": {"url": media_url(data), **options}}


def pdf_part(data, **options):
    file = {"filename": "document.pdf", "file_data": media_url(data, "pdf"), **options}
    return {"type": "file", "file": file}
