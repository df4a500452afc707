import base64
import contextlib
import io
import json
import random

import huggingface_hub
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import ExifTags, Image

from mmserve.api.bench.data import BUNDLED, HUB_SETS, load_dataset
from mmserve.api.bench.pictures import Picture
from mmserve.api.protocols.chat import ChatBody
from mmserve.api.schemas import UNSUPPORTED
from mmserve.config import ConfigError
from mmserve.training.data_file import read_examples
from support.images import encoded, photo
from support.mock_chat import words


def parts(sample):
    picture, text = sample["messages"][0]["content"]
    return picture["image_url"]["url"], text["text"]


def opened(url):
    return Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))


def write_arena(file, column, numbers):
    """Row n asks "question n" about a picture that is 40 + n wide."""

    def row(n):
        images = [{"bytes": encoded(Image.new("RGBA", (w, 30))), "path": None} for w in (40 + n, 9)]
        texts = [("user", f"question {n}"), ("assistant", "an answer"), ("user", "a follow-up")]
        # Either a list for each message, or one for each exchange.
        messages = [{"role": role, "content": text} for role, text in texts]
        turns = [[one] for one in messages] if n % 2 else [messages[:2], messages[2:]]
        return {"question_id": str(n), "images": images, column: turns}

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row(n) for n in numbers]), file)


def arena_rows(dataset):
    return sorted((text, opened(p.url(None)).width) for p, text in map(parts, dataset.samples))


def test_the_stand_in_says_so_and_is_varied():
    dataset = load_dataset(None, 63, seed=0)
    pictures, prompts = zip(*map(parts, dataset.samples), strict=True)
    assert "stand-in" in dataset.name
    assert len(set(prompts)) == 63
    assert min(map(len, prompts)) < 10 < 400 < max(map(len, prompts))
    assert len({picture.long_side for picture in pictures}) == 10
    for picture in {picture.source: picture for picture in pictures}.values():
        assert picture.source.is_relative_to(BUNDLED)
        assert max(opened(picture.url(None)).size) == picture.long_side


def test_the_seed_fixes_the_order():
    assert load_dataset(None, 100, seed=1) == load_dataset(None, 100, seed=1)
    assert load_dataset(None, 100, seed=1) != load_dataset(None, 100, seed=2)


@pytest.mark.parametrize(
    "image",
    [photo("cat"), Image.new("RGB", (900, 700), "white"), Image.new("RGB", (1, 1), "black")],
    ids=["photo", "white", "one black pixel"],
)
def test_pictures_stay_distinct_when_shrunk_and_look_the_same(image):
    picture, wash = Picture(encoded(image), "here"), random.Random(0)
    shrunk = [np.asarray(opened(picture.url(wash)).resize((28, 28)), int) for _ in range(30)]
    assert len({pixels.tobytes() for pixels in shrunk}) == 30
    assert np.abs(np.array(shrunk) - np.asarray(image.resize((28, 28)))).max() < 16


@pytest.mark.parametrize("column", ["turns", "conversation"])
def test_both_arena_layouts(tmp_path, column):
    write_arena(tmp_path / "train.parquet", column, range(3))
    for source in (tmp_path, tmp_path / "train.parquet"):
        assert arena_rows(load_dataset(str(source), 2, 0)) == [
            ("question 0", 40),
            ("question 1", 41),
        ]


def test_a_copy_of_an_arena_set_gives_its_train_split(tmp_path, caplog):
    (data := tmp_path / "data").mkdir()
    write_arena(data / "test-00000-of-00001.parquet", "turns", [7])
    write_arena(data / "train-00001-of-00002.parquet", "turns", [1])
    bare = {"images": [[]], "turns": [[[{"content": "no picture"}]]]}
    pyarrow.parquet.write_table(pyarrow.table(bare), data / "train-00000-of-00002.parquet")
    assert arena_rows(load_dataset(str(tmp_path), 2, 0)) == [("question 1", 41)] * 2
    assert "00000-of-00002.parquet, row 1 has no picture" in caplog.text


def test_a_hub_set_downloads_only_the_shards_that_it_needs(tmp_path, monkeypatch):
    shards, asked = [f"data/train-0000{n}-of-00003.parquet" for n in range(3)], []

    def download(name, file, repo_type):
        asked.append((name, file, repo_type))
        first = 2 * shards.index(file)
        write_arena(tmp_path / "shard", "conversation", (first, first + 1))
        return tmp_path / "shard"

    listing = ["README.md", "data/test-00000.parquet", *shards[::-1]]
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda name, repo_type: listing)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    dataset = load_dataset(HUB_SETS[1], 4, 0)
    assert arena_rows(dataset) == [(f"question {n}", 40 + n) for n in range(4)]
    assert asked == [(HUB_SETS[1], shard, "dataset") for shard in shards[:2]]

    def refuse(name, repo_type):
        raise OSError("gated")

    monkeypatch.setattr(huggingface_hub, "list_repo_files", refuse)
    with pytest.raises(ConfigError, match=r"cannot download .*gated"):
        load_dataset(HUB_SETS[0], 4, 0)


def test_a_folder_gives_its_pictures_alone(pictures):
    (pictures / "more").mkdir()
    photo("cat", (50, 40)).save(pictures / "more" / "CAT.JPG")
    for litter in ("._white.png", "notes.txt"):
        (pictures / litter).write_text("not a picture")
    samples = load_dataset(str(pictures), 4, 0).samples
    assert sorted(opened(parts(s)[0].url(None)).width for s in samples) == [50, 50, 64, 64]


def test_chat_requests_keep_their_turns_and_get_their_pictures(bench, mock, pictures):
    file = pictures / "white.png"
    inline = "data:image/png;base64," + base64.b64encode(file.read_bytes()).decode()
    content = [{"type": "image", "image": "white.png"}, {"type": "text", "text": "é\u2028?"}]
    for url in (inline, file.as_uri()):
        content.append({"type": "image_url", "image_url": {"url": url, "detail": "low"}})
    system, user = {"role": "system", "content": "Be brief."}, {"role": "user", "content": content}
    line = {"messages": [system, user, {"role": "assistant", "content": "Hi"}], "max_tokens": 9}
    line["mm_processor_kwargs"] = {"max_pixels": 3136}
    data = pictures / "requests.jsonl"
    data.write_text(json.dumps(line, ensure_ascii=False) + "\r\n\r\n", encoding="utf-8-sig")
    bench(mock.url, "--num-prompts=1", dataset=data)

    body = mock.bodies[-1]
    assert "max_tokens" not in body
    assert body["mm_processor_kwargs"] == {"max_pixels": 3136}
    assert [message["role"] for message in body["messages"]] == ["system", "user"]
    first, text, *others = body["messages"][1]["content"]
    assert text == content[1]
    assert [part["image_url"]["detail"] for part in others] == ["low", "low"]
    urls = {part["image_url"]["url"] for part in (first, *others)}
    assert [opened(url).size for url in urls] == [(64, 48)] * 3


def write_lines(folder, *lines):
    (folder / "requests.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return folder / "requests.jsonl"


ASK = {"messages": [{"role": "user", "content": "Hi"}]}


def test_a_lines_pictures_and_fields_are_sent(bench, mock, pictures):
    photo("cat", (50, 40)).save(pictures / "cat.png")
    fields = {"response_format": {"type": "json_object"}, "temperature": 0.5, "stop": ["."]}
    fields |= {"tools": [{"type": "function", "function": {"name": "f"}}], "tool_choice": "none"}
    content = [{"type": "image", "max_pixels": 3136}, {"type": "text", "text": " or <image>?"}]
    line = {"messages": [{"role": "user", "content": content}], "images": ["cat.png", "white.png"]}
    bench(mock.url, "--num-prompts=1", dataset=write_lines(pictures, line | fields | {"id": 7}))

    body = mock.bodies[-1]
    cat, between, white, mark = body.pop("messages")[0]["content"]
    assert [opened(part["image_url"]["url"]).width for part in (cat, white)] == [50, 64]
    assert (cat["max_pixels"], between["text"], mark["text"]) == (3136, " or ", "?")
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    assert body == fields | streaming | {"model": "mock", "max_completion_tokens": 128}


@pytest.mark.filterwarnings("ignore:Corrupt EXIF data")
def test_each_page_of_a_tiff_is_sent_in_order(bench, mock, tmp_path):
    first, *others = (Image.new("RGB", (width, 40)) for width in (50, 8, 60, 70))
    others[0].encoderinfo = {"tiffinfo": {ExifTags.Base.NewSubfileType: 1}}  # a thumbnail
    tiff = encoded(first, "TIFF", save_all=True, append_images=others)
    (folder := tmp_path / "scans").mkdir()
    (folder / "scan.tif").write_bytes(tiff)

    def sent(dataset):
        bench(mock.url, "--num-prompts=2", dataset=dataset)
        *images, _ = mock.bodies[-1]["messages"][0]["content"]
        return [opened(part["image_url"]["url"]).width for part in images]

    assert sent(folder) == [50, 60, 70]
    inline = "data:image/tiff;base64," + base64.b64encode(tiff).decode()
    assert sent(write_lines(folder, ASK | {"images": ["scan.tif", inline]})) == [50, 60, 70] * 2

    (folder / "scan.tif").write_bytes(tiff[: len(tiff) // 2])
    bench(mock.url, dataset=folder, exits=r"scan\.tif: the image is damaged or cut short")


def test_the_flags_override_a_line(bench, mock, tmp_path, caplog):
    lines = (ASK | {"max_tokens": n, "temperature": 1, "ignore_eos": False} for n in (3, 30))
    flags = ("--num-prompts=2", "--max-tokens=9", "--ignore-eos", '--extra-body={"temperature": 2}')
    bench(mock.url, *flags, dataset=write_lines(tmp_path, *lines))
    sent = {(b["max_completion_tokens"], b["temperature"], b["ignore_eos"]) for b in mock.bodies}
    assert sent == {(3, 2, True), (9, 2, True)}
    assert "--max-tokens 9 lowers the limit of 1 requests" in caplog.text


def test_no_field_that_the_server_heeds_is_ignored(tmp_path):
    same_answer = {"model", "stream", "stream_options", "cache_salt", "n"}
    same_answer |= {"logprobs", "top_logprobs"}
    ignored = set()
    for name in {*UNSUPPORTED, *ChatBody.model_fields}:
        with contextlib.suppress(ConfigError):
            ignored |= set(read_examples(write_lines(tmp_path, ASK | {name: 7}))[0].ignored_fields)
    assert ignored == same_answer


def test_a_line_that_the_server_refuses_is_named(bench, mock, tmp_path):
    data = write_lines(tmp_path, ASK, ASK | {"seed": 13})
    flags = ("--num-prompts=2", "--max-concurrency=1")
    mock.reply = lambda n: (
        (400, b"unlucky") if n and "seed" in mock.bodies[n] else (200, words("a"))
    )
    (run,) = bench(mock.url, *flags, dataset=data, exits="failed")
    assert run.errors() == [(f"{data}:2: HTTP 400: unlucky", 1)]


def test_a_picture_at_a_url_needs_reuse(bench, mock, tmp_path):
    part = {"type": "image_url", "image_url": {"url": f"{mock.url}/cat.png"}}
    data = tmp_path / "requests.jsonl"
    data.write_text(json.dumps({"messages": [{"role": "user", "content": [part]}]}))
    bench(mock.url, dataset=data, exits=r"requests.jsonl:1: .*--reuse-images")
    bench(mock.url, "--num-prompts=1", "--reuse-images", dataset=data)
    assert mock.bodies[-1]["messages"][0]["content"] == [part]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.parquet", b"text", "cannot read .* as Parquet"),
        ("a.parquet", {"prompt": ["hi"]}, "needs the columns images"),
        ("a.parquet", {"images": [["cat.png"]], "turns": ["hi"]}, "row 1 needs images"),
        ("a.png", b"text", r"a\.png: the data is damaged"),
        ("a.txt", b"text", "has no pictures"),
    ],
)
def test_bad_data_is_named_and_nothing_is_sent(bench, mock, tmp_path, name, content, message):
    (folder := tmp_path / "bad").mkdir()
    if isinstance(content, bytes):
        (folder / name).write_bytes(content)
    else:
        pyarrow.parquet.write_table(pyarrow.table(content), folder / name)
    bench(mock.url, dataset=folder, exits=message)
    bench(mock.url, dataset=folder / "missing", exits="missing is not a file, a folder")
    assert mock.bodies == []


def test_a_part_that_only_another_server_takes_is_sent_as_it_is(tmp_path):
    parts = [
        {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}},
        {"type": "video_url", "video_url": {"url": "data:video/mp4;base64,AAAA"}},
        {"type": "audio_url", "audio_url": {"url": "data:audio/wav;base64,AAAA"}},
        {"type": "file", "file": {"file_id": "file-1"}},
        {"type": "text", "text": "What happens?"},
    ]
    messages, file = [{"role": "user", "content": parts}], tmp_path / "requests.jsonl"
    file.write_text(json.dumps({"messages": messages}))
    assert load_dataset(str(file), 1, 0).samples[0]["messages"] == messages
