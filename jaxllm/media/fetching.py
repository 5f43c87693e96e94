"""Turns the URL of a picture or a sound into its bytes, from the places that the operator allows.

No error quotes a URL whole, since it may hold a file, a password or a signature.
"""

import base64
import binascii
import os
import re
import stat
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any
from urllib.parse import unquote, unquote_to_bytes

import jaxllm._checks as check
from jaxllm.errors import InvalidArgumentError
from jaxllm.media.downloads import AllowedHosts, is_remote, start_download

MAX_FETCHED_BYTES = 2**28  # of all the files and downloads in one call

_DATA_URL = re.compile(r"\s*data:([^,]{0,256}),", re.IGNORECASE)
_FILE_URL = re.compile(r"\s*file:(?://(?:localhost)?)?(?=/(?!/))", re.IGNORECASE)
_FOLDERS = "allowed_local_media_path (--allowed-local-media-path)"
_BLOCK = 2**20  # characters that are decoded in one call, which holds the GIL
_MAX_PATH_LENGTH = 4096
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


class Fetcher:
    """By default it reads no file and asks no host."""

    def __init__(
        self, allowed_local_media_path: Any = None, allowed_media_domains: Any = None
    ) -> None:
        name = "allowed_local_media_path"
        self.folders = tuple(check.path(name, x) for x in _listed(name, allowed_local_media_path))
        self.hosts = AllowedHosts(_listed("allowed_media_domains", allowed_media_domains))

    def fetch(self, url: str | bytes) -> bytes:
        return self.fetch_all([url])[0]

    def fetch_all(self, urls: Sequence[str | bytes]) -> list[bytes]:
        """Bytes stand for themselves. Downloads run side by side."""
        fetched: dict[str, bytes] = {}
        if remote := [url for url in urls if is_remote(url)]:
            download = self.start_download(remote)
            try:
                fetched = download.result()
            finally:
                download.cancel()  # after Ctrl-C
        room = MAX_FETCHED_BYTES - sum(map(len, fetched.values()))
        for url in urls:
            if not isinstance(url, str | bytes):
                raise InvalidArgumentError(f"a URL must be a string, got {type(url).__name__}")
            if isinstance(url, bytes) or url in fetched:
                continue
            if found := _DATA_URL.match(url):
                is_base64, text = found[1].strip().lower().endswith("base64"), url[found.end() :]
                fetched[url] = decode_base64(text) if is_base64 else _unquoted(text)
            elif found := _FILE_URL.match(url):
                fetched[url] = self._read(url[found.end() :].rstrip(), room)
                room -= len(fetched[url])
            else:
                raise InvalidArgumentError(
                    "a URL must start with data:TYPE;base64, or with https://, http:// or file:///"
                )
        return [url if isinstance(url, bytes) else fetched[url] for url in urls]

    def start_download(
        self,
        urls: Iterable[str],
        max_bytes: int = MAX_FETCHED_BYTES,
        on_progress: Callable[[int], Any] = int,
    ) -> Future[dict[str, bytes]]:
        """For callers that must not block. Another thread tells `on_progress` the bytes so far."""
        return start_download(self.hosts, urls, max_bytes, on_progress)

    def _read(self, quoted: str, max_bytes: int) -> bytes:
        name = unquote(quoted[:_MAX_PATH_LENGTH], errors="surrogateescape")
        problem = f"cannot read the file {name!r:.200}"
        try:
            # Before anything else, so that no error tells what exists elsewhere.
            self._require_inside(path := os.path.realpath(name), problem)
            if not stat.S_ISREG(os.stat(path).st_mode):
                raise InvalidArgumentError(f"{problem}: it is not a regular file")
            with open(path, "rb", opener=_open_without_waiting) as file:
                # A folder on the way may have become a link since the check.
                if os.path.islink(opened := f"/proc/self/fd/{file.fileno()}"):
                    self._require_inside(os.readlink(opened), problem)
                if (size := os.fstat(file.fileno()).st_size) > max_bytes:
                    limit = f"a request's files may hold {MAX_FETCHED_BYTES:,} bytes in all"
                    raise InvalidArgumentError(f"{problem}: {limit}")
                return file.read(size)
        except InvalidArgumentError:
            raise
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or "its name is not valid"
            raise InvalidArgumentError(f"{problem}: {cause}") from None

    def _require_inside(self, path: str, problem: str) -> None:
        if not any(Path(path).is_relative_to(folder) for folder in self.folders):
            raise InvalidArgumentError(f"{problem}: it is in no folder of {_FOLDERS}")


def decode_base64(text: str) -> bytes:
    """Also with line breaks, without padding, or in the alphabet for URLs."""
    blocks, rest = [], b""
    try:
        text = unquote(text) if "%" in text else text
        for start in range(0, len(text), _BLOCK):
            block = text[start : start + _BLOCK].encode("ascii")
            rest += block.translate(_URL_SAFE, b" \t\r\n")
            whole = len(rest) // 4 * 4
            blocks.append(base64.b64decode(rest[:whole], validate=True))
            rest = rest[whole:]
        blocks.append(base64.b64decode(rest + b"=" * (-len(rest) % 4), validate=True))
    except (binascii.Error, UnicodeError):
        raise InvalidArgumentError("the data of a picture or a sound is not valid base64") from None
    return b"".join(blocks)


def _unquoted(text: str) -> bytes:
    return unquote_to_bytes(text.encode(errors="replace"))


def _open_without_waiting(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)


def _listed(name: str, value: Any) -> list[Any]:
    if isinstance(value, str | os.PathLike | None):
        return [value] if value else []
    if not isinstance(value, list | tuple | set):
        check.refuse(name, "a string or a list", value)
    return list(value)
