"""The fetcher's guards, in this process. DNS is a table, and only the mock can be connected to."""

import asyncio
import os
import socket
import tracemalloc
from ipaddress import ip_network
from types import SimpleNamespace
from urllib.parse import quote

import pytest

from mmserve.api.media.addresses import is_allowed
from mmserve.api.media.fetch import fetch_media, survey_media
from mmserve.api.options import ServerOptions
from mmserve.inputs.messages import MessageParser
from mmserve.request_errors import RequestError
from support.images import user_turn
from support.server import url_part

PRIVATE = "10.0.0.5"
NOT_PUBLIC = """
    0.0.0.0 10.0.0.5 100.64.0.1 127.0.0.1 127.8.9.10 169.254.0.1 172.16.0.1 192.0.0.8 192.0.2.1
    192.88.99.1 192.168.1.1 198.18.0.1 224.0.1.1 240.0.0.1 255.255.255.255
    :: ::1 ::10.0.0.5 ::ffff:127.0.0.1 ::ffff:100.64.0.1 ::ffff:0:10.0.0.5 64:ff9b::10.0.0.5
    64:ff9b:1::1 2001::1 2001:db8::1 2002:a00:5:: 3fff::1 fc00::1 fe80::1%lo fec0::1 ff0e::1
    localhost 2130706433 0177.0.0.1
"""


@pytest.fixture(autouse=True)
def network(monkeypatch, image_host):
    """`names` maps a name to its addresses. `strays` lists the connections that were stopped."""
    network = SimpleNamespace(names={}, strays=[])
    real_connect = socket.socket.connect

    def resolve(host, port, *arguments, **options):
        if host not in network.names:
            raise socket.gaierror(socket.EAI_NONAME, "not in the table")
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (a, port)) for a in network.names[host]]

    def connect(sock, address):
        if address != image_host.server_address:
            network.strays.append(address[0])
            raise ConnectionRefusedError
        real_connect(sock, address)

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(socket.socket, "connect", connect)
    return network


def fetch(*urls, **options):
    options = ServerOptions(**{"allowed_media_networks": "127.0.0.1"} | options)
    conversation = MessageParser().parse([user_turn(*map(url_part, urls))])
    fetching = fetch_media(conversation, survey_media(conversation), options, max_images=4)
    return [part.source for part in asyncio.run(fetching)[0].media]


def refusal(*urls, **options):
    with pytest.raises(RequestError) as caught:
        fetch(*urls, **options)
    assert caught.value.param.startswith("messages")
    return str(caught.value)


def test_address_classes():
    assert [host for host in NOT_PUBLIC.split() if is_allowed(host, [])] == []
    for host in ("11.0.0.1", "100.128.0.1", "2a00::1", "::ffff:11.0.0.1", "64:ff9b::11.0.0.1"):
        assert is_allowed(host, []), host
    office = [ip_network("10.0.0.0/24")]
    assert is_allowed("10.0.0.5", office)
    assert is_allowed("::ffff:10.0.0.5", office)
    assert not is_allowed("10.0.1.5", office)


def test_loopback_is_refused_unless_allowed(image_host, network):
    network.names["pictures.test"] = ["127.0.0.1"]
    for host in ("127.0.0.1", "pictures.test"):
        url = f"http://{host}:{image_host.server_port}/cat"
        image_host.hits.clear()
        assert "not public" in refusal(url, allowed_media_networks=None)
        assert not image_host.hits
        assert fetch(url) == [image_host.image]


@pytest.mark.parametrize("host", [PRIVATE, f"[::ffff:{PRIVATE}]", "inner.test", "a@inner.test"])
@pytest.mark.parametrize("scheme", ["http", "https"])
def test_private_address_is_refused_directly_and_after_redirects(image_host, network, scheme, host):
    network.names["inner.test"] = [PRIVATE, "10.0.0.6"]
    url = f"{scheme}://{host}/cat"
    for _ in range(3):
        message = refusal(url)
        assert "not public" in message
        assert PRIVATE not in message
        url = f"{image_host.url}/to?{quote(url, safe='')}"
    assert len(image_host.hits) == 1 + 2
    assert not network.strays


def test_an_allowed_network_is_connected_to(network):
    assert "cannot be reached" in refusal(f"http://{PRIVATE}/", allowed_media_networks="10.0.0.0/8")
    assert network.strays == [PRIVATE]


def test_of_a_names_addresses_only_the_allowed_are_tried(image_host, network):
    network.names["both.test"] = [PRIVATE, "127.0.0.1"]
    assert fetch(f"http://both.test:{image_host.server_port}/cat") == [image_host.image]
    assert not network.strays


def test_a_name_that_turns_private_after_its_first_answer(image_host, network):
    def addresses():
        yield "127.0.0.1"
        network.names["turncoat.test"] = [PRIVATE]

    network.names["turncoat.test"] = addresses()
    url = f"http://turncoat.test:{image_host.server_port}/cat"
    assert fetch(url) == [image_host.image]
    assert "not public" in refusal(url)
    assert not network.strays


def test_proxies_in_the_environment_are_ignored(image_host, monkeypatch):
    monkeypatch.setenv("http_proxy", image_host.url)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    assert "not public" in refusal(f"http://{PRIVATE}/cat")
    assert not image_host.hits


def test_redirects_are_bounded_and_stay_on_the_web(image_host, tmp_path):
    assert fetch(image_host.url + "/hops?5") == [image_host.image]
    assert "over 5 redirects" in refusal(image_host.url + "/hops?6")
    assert "over 0 redirects" in refusal(image_host.url + "/hops?1", max_fetch_redirects=0)
    (tmp_path / "cat").write_bytes(image_host.image)
    url = f"{image_host.url}/to?{(tmp_path / 'cat').as_uri()}"
    assert "no http or https URL" in refusal(url, allowed_local_media_path=tmp_path)


@pytest.mark.parametrize(
    ("written", "sent"),
    [
        ("/cat/a%2Fb%27%28c%29%7e//(d)'?sig=x%2Fy%2b%3D%27%28&a=/+[1]", None),
        ("/cat/a b%/100%25?q=a b%2F#end", "/cat/a%20b%25/100%25?q=a%20b%2F"),
    ],
)
def test_a_signed_url_is_sent_byte_for_byte(image_host, written, sent):
    redirects = (f"/to?{quote(start + written, safe='')}" for start in ("", image_host.url))
    for path in (written, *redirects):
        assert fetch(image_host.url + path) == [image_host.image]
        assert image_host.hits[-1] == (sent or written)


def test_accents_in_a_url_are_encoded(image_host, network):
    network.names["xn--caf-dma.test"] = ["127.0.0.1"]
    assert fetch(f"http://café.test:{image_host.server_port}/cat/é") == [image_host.image]
    assert image_host.hits == ["/cat/%C3%A9"]


def test_long_headers_and_urls(image_host):
    assert fetch(image_host.url + "/header?9000") == [image_host.image]
    assert "header of over 65,536" in refusal(image_host.url + "/header?70000")
    assert "over 65,536 characters" in refusal(image_host.url + "/cat?" + "a" * 2**16)


def test_byte_caps(image_host):
    size, cat = len(image_host.image), image_host.url + "/cat"
    assert fetch(cat, cat, max_fetch_bytes=size, max_body_bytes=size) == [image_host.image] * 2
    assert "--max-fetch-bytes" in refusal(cat, max_fetch_bytes=size - 1)
    assert "--max-fetch-bytes" in refusal(image_host.url + "/endless", max_fetch_bytes=2**20)
    assert "--max-body-bytes" in refusal(cat, cat + "?2", max_body_bytes=2 * size - 1)


def test_a_compressed_answer_is_capped_as_it_unpacks(image_host):
    assert fetch(image_host.url + "/zeros.gz") == [bytes(image_host.num_zeros)]
    tracemalloc.start()
    try:
        assert "--max-fetch-bytes" in refusal(image_host.url + "/zeros.gz", max_fetch_bytes=2**20)
        assert tracemalloc.get_traced_memory()[1] < image_host.num_zeros / 4
    finally:
        tracemalloc.stop()


def test_nothing_is_fetched_for_too_many_urls_or_with_fetching_off(image_host):
    assert "--max-images" in refusal(*[image_host.url + "/cat"] * 5)
    assert "data URL" in refusal(image_host.url + "/cat", fetch_images=False)
    assert not image_host.hits


@pytest.mark.parametrize(
    "url", ["http://", "http://[", "http://a.test:99999", "https://\0", "http:x"]
)
def test_malformed_url(url):
    assert refusal(url).startswith("messages[0].content[0]: the URL")


def test_unknown_host_and_failed_tls(image_host):
    assert "not found" in refusal("http://nowhere.test/cat")
    assert "TLS" in refusal(image_host.url.replace("http", "https") + "/cat")


def test_local_files_stay_within_the_folder(tmp_path):
    folder, sibling = tmp_path / "media", tmp_path / "media-private"
    for place in (folder, sibling):
        place.mkdir()
        (place / "a cat").write_text(place.name)
    (folder / "inward").symlink_to(folder / "a cat")
    (folder / "outward").symlink_to(sibling)
    (tmp_path / "alias").symlink_to(folder)
    os.mkfifo(folder / "pipe")
    base, allowed = folder.as_uri(), {"allowed_local_media_path": tmp_path / "alias"}

    assert fetch(f"{base}/a%20cat", f"{base}/inward", **allowed) == [b"media"] * 2
    assert "not allowed" in refusal(f"{base}/inward")
    assert "--max-fetch-bytes" in refusal(f"{base}/inward", max_fetch_bytes=4, **allowed)
    endings = ["-private/a%20cat", "/../media-private/a%20cat", "/%2e%2e/media-private/a%20cat"]
    endings += ["/outward/a%20cat", "/outward/missing", "/missing", "/pipe", "", "/%00"]
    urls = [*(base + ending for ending in endings), f"file://other.test{folder}/inward"]
    (message,) = {refusal(url, **allowed) for url in urls}
    assert "no such file" in message
