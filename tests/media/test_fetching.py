"""URLs become bytes, but only from the allowed folders and hosts, which are all the tests' own."""

import asyncio
import base64
import gzip
import os
import pickle
import random
import shutil
import ssl
import subprocess
import threading
import traceback
from urllib.parse import quote, quote_from_bytes

import pytest

from jaxllm.errors import InvalidArgumentError
from jaxllm.media import downloads, fetching
from jaxllm.media.fetching import Fetcher
from tests.support.file_host import file_host

DATA = random.Random(0).randbytes(1000)


@pytest.fixture
def host():
    with file_host() as started:
        yield started


@pytest.fixture
def other():
    with file_host() as started:
        yield started


@pytest.fixture
def fetcher(host):
    return Fetcher(allowed_media_domains=[host.place])


def refusal(fetcher, *urls):
    with pytest.raises(InvalidArgumentError) as caught:
        fetcher.fetch_all(urls)
    return "".join(traceback.format_exception(caught.value, limit=0))


@pytest.mark.parametrize("size", [0, 1, 2, 3, 47, 1000])
def test_data_urls_in_every_spelling(size, monkeypatch):
    monkeypatch.setattr(fetching, "_BLOCK", 7)
    data = DATA[:size]
    plain = base64.b64encode(data).decode()
    spellings = [plain, plain.rstrip("="), quote(plain, safe=""), base64.encodebytes(data).decode()]
    spellings.append(base64.urlsafe_b64encode(data).decode())
    urls = [f"data:image/png;base64,{text}" for text in spellings]
    urls += [f" DATA:;BASE64,{plain}", f"data:image/png,{quote_from_bytes(data)}", data]
    assert Fetcher().fetch_all(urls) == [data] * len(urls)


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("data:image/png;base64," + "secret!" * 99, "not valid base64"),
        ("data:image/png;base64,secreté", "not valid base64"),
        ("data:image/png;base64,secretAAA", "not valid base64"),
        ("data:image/png;base64secret", "must start with"),
        ("secret" * 99, "must start with"),
        ("/secret.png", "must start with"),
        ("file://secret/a.png", "must start with"),
        ({"url": "secret"}, "must be a string"),
    ],
)
def test_a_bad_url_is_not_quoted(url, words):
    message = refusal(Fetcher(), url)
    assert words in message
    assert "secret" not in message


def test_files_are_read_only_inside_the_allowed_folders(tmp_path):
    inside, beside = tmp_path / "pictures", tmp_path / "pictures-too"
    for folder in (inside, beside):
        folder.mkdir()
        (folder / "a b é.png").write_bytes(DATA)
    (tmp_path / "alias").symlink_to(inside)
    (inside / "near").symlink_to(inside / "a b é.png")
    (inside / "far").symlink_to(beside / "a b é.png")
    (inside / "door").symlink_to(beside)
    fetcher = pickle.loads(pickle.dumps(Fetcher(tmp_path / "alias")))
    good = [(inside / "a b é.png").as_uri(), f"file://{inside}/a b é.png", f"file:{inside}/near"]
    assert fetcher.fetch_all([*good, f"file://localhost{tmp_path}/alias/near"]) == [DATA] * 4
    for path in ("far", "door/a b é.png", "../pictures-too/a b é.png", "%2e%2e/absent"):
        assert "--allowed-local-media-path" in refusal(fetcher, f"file://{inside}/{path}")
    assert "--allowed-local-media-path" in refusal(Fetcher(), good[0])
    assert "--allowed-local-media-path" in refusal(Fetcher(""), good[0])
    assert Fetcher([beside, str(inside)]).fetch(f"file://{inside}/far") == DATA


def test_only_regular_files_of_a_bounded_size_are_read(tmp_path, monkeypatch):
    os.mkfifo(tmp_path / "pipe")
    for name in "ab":
        (tmp_path / name).write_bytes(DATA)
    monkeypatch.setattr(fetching, "MAX_FETCHED_BYTES", 1999)
    fetcher, folder = Fetcher(tmp_path), tmp_path.as_uri()
    assert "not a regular file" in refusal(fetcher, f"{folder}/pipe")
    assert "not a regular file" in refusal(fetcher, folder)
    assert "No such file" in refusal(fetcher, f"{folder}/absent")
    assert "not valid" in refusal(fetcher, f"{folder}/a%00")
    assert "1,999 bytes" in refusal(fetcher, f"{folder}/a", f"{folder}/b")


def test_a_host_that_is_not_listed_is_never_asked(host, other, fetcher):
    url, elsewhere = host.url("/a", DATA), other.url("/a", DATA)
    renamed = url.replace("127.0.0.1", "localhost")
    assert "--allowed-media-domains" in refusal(Fetcher(), url)
    for refused in (elsewhere, renamed, f"http://{host.place}@{other.place}/a"):
        assert "--allowed-media-domains" in refusal(fetcher, url, refused)
    assert host.asked == other.asked == []
    assert Fetcher(None, "127.0.0.1").fetch_all([url, elsewhere, url]) == [DATA] * 3
    assert Fetcher(None, ["LocalHost"]).fetch(renamed.replace("http://l", "HTTP://L")) == DATA
    assert (host.asked, other.asked) == (["/a", "/a"], ["/a"])


def test_each_redirect_is_checked(host, other, fetcher, tmp_path):
    (tmp_path / "a").write_bytes(DATA)
    elsewhere, renamed = other.url("/a", DATA), f"http://localhost:{host.server_port}/renamed"
    with_files = Fetcher(tmp_path, [host.place])
    for target in (elsewhere, elsewhere.removeprefix("http:"), renamed, (tmp_path / "a").as_uri()):
        url = host.redirect("/first", host.redirect("/second", target, 308))
        assert "--allowed-media-domains" in refusal(with_files, url)
    assert other.asked == []
    assert "/renamed" not in host.asked
    host.url("/a", DATA)
    assert fetcher.fetch(host.redirect("/deep/near", "../a")) == DATA
    assert "more than 5 times" in refusal(fetcher, host.redirect("/loop", "/loop"))
    assert host.asked.count("/loop") == 6


def test_credentials_reach_only_their_own_host(host, other):
    fetcher = Fetcher(None, [host.place, other.place])
    host.redirect("/away", other.url("/a", DATA))
    query = "?signature=secret%2F%7e%3D"
    assert fetcher.fetch(f"http://me:secret@{host.place}/away{query}") == DATA
    assert host.asked == [f"/away{query}"]
    assert host.headers[0]["Authorization"] == "Basic " + base64.b64encode(b"me:secret").decode()
    assert "Authorization" not in other.headers[0]
    host.url("/garbled", lambda handler: handler.wfile.write(b"no status\r\n\r\n"))
    host.url("/cut", lambda handler: handler.reply(200, DATA, Content_Length=2000))
    host.redirect("/broken", "http://[secret")
    for path in ("/absent", "/garbled", "/cut", "/broken"):
        message = refusal(fetcher, f"http://me:secret@{host.place}{path}{query}")
        assert f"{host.place}{path}" in message
        assert "secret" not in message
    assert "status 404" in refusal(fetcher, host.url("/absent"))
    assert "secret" not in refusal(fetcher, "http://me:secret@127.0.0.1:port/")


def test_a_host_must_prove_its_name(tmp_path):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    make = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=127.0.0.1"]
    subprocess.run([*make, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate, key)
    with file_host(context) as host:
        url = host.url("/a", DATA).replace("http", "https")
        assert "certificate" in refusal(Fetcher(None, host.place), url)
    assert host.asked == []


def test_the_limit_on_size_holds_for_all_urls_and_after_decoding(host, fetcher):
    def zipped(data):
        return lambda handler: handler.reply(200, gzip.compress(data), Content_Encoding="gzip")

    def download(*urls):
        seen = [0]
        try:
            return list(fetcher.start_download(urls, 2**16, seen.append).result().values())
        finally:
            assert max(seen) <= 2**16

    assert download(host.url("/small", zipped(bytes(2**16)))) == [bytes(2**16)]
    for urls in (
        [host.url("/zipped", zipped(bytes(2**22)))],
        [host.url("/declared", lambda handler: handler.reply(200, Content_Length=2**40))],
        [host.url("/endless", lambda x: x.reply(200, bytes(2**17), Content_Length=None))],
        [host.url("/half", bytes(2**15)), host.url("/more", bytes(2**15 + 1))],
    ):
        with pytest.raises(InvalidArgumentError, match="65,536 bytes in all"):
            download(*urls)


def drip(host, start, has_left):
    def answer(handler):
        try:
            handler.wfile.write(start)
            while not host.released.wait(0.01):
                handler.wfile.write(b"x")
        finally:
            has_left.set()

    return host.url("/drip", answer)


@pytest.mark.parametrize("start", [b"HTTP/1.0 200 OK\r\nA: ", b"HTTP/1.0 200 OK\r\n\r\n"])
def test_the_limit_on_time_holds_for_a_host_that_keeps_sending(host, fetcher, monkeypatch, start):
    monkeypatch.setattr(downloads, "TIMEOUT_S", 0.2)
    assert "0.2 s in all" in refusal(fetcher, drip(host, start, threading.Event()))


def test_a_slow_download_holds_up_no_other_and_can_be_cancelled(host, fetcher):
    async def under_a_running_loop():
        while not host.asked:
            await asyncio.sleep(0.01)
        return fetcher.fetch(host.url("/a", DATA))

    has_left = threading.Event()
    slow = fetcher.start_download([drip(host, b"HTTP/1.0 200 OK\r\n\r\n", has_left)])
    assert asyncio.run(under_a_running_loop()) == DATA
    assert slow.cancel()
    assert has_left.wait(10)


@pytest.mark.parametrize("entry", ["https://example.com", "*.example.com", "a:99999", "a,b", 3])
def test_hosts_are_listed_by_their_exact_names(entry):
    with pytest.raises(InvalidArgumentError, match="exact name"):
        Fetcher(None, [entry])
