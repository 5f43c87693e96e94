"""Downloads from the allowed hosts, on an event loop of its own, so a slow host holds no thread."""

import asyncio
import os
import re
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, TypeGuard
from urllib.parse import urlsplit

from jaxllm._version import __version__
from jaxllm.errors import InvalidArgumentError

if TYPE_CHECKING:
    from aiohttp import ClientResponse, ClientSession
    from yarl import URL

TIMEOUT_S = 30.0  # for all the URLs of one call
MAX_REDIRECTS = 5
MAX_URL_LENGTH = 2**13

_MAX_CONNECTIONS = 8  # of one call
_REDIRECTS = (301, 302, 303, 307, 308)
_REMOTE_URL = re.compile(r"\s*https?:", re.IGNORECASE)
_HOST = re.compile(r"([\w.-]+|\[[0-9a-fA-F:.]+\])(:\d+)?")
_HOSTS = "allowed_media_domains (--allowed-media-domains)"


def is_remote(url: Any) -> TypeGuard[str]:
    return isinstance(url, str) and bool(_REMOTE_URL.match(url))


class AllowedHosts:
    """Names match exactly. As in vLLM, one without a port allows every port."""

    def __init__(self, entries: Iterable[Any]) -> None:
        self._places = frozenset(map(_host_and_port, entries))

    def __bool__(self) -> bool:
        return bool(self._places)

    def allow(self, url: "URL") -> bool:
        places = {(url.raw_host, None), (url.raw_host, url.port)}
        return url.scheme in ("http", "https") and bool(places & self._places)


def _host_and_port(entry: Any) -> tuple[str, int | None]:
    if isinstance(entry, str) and _HOST.fullmatch(entry):
        with suppress(ValueError):
            parts = urlsplit(f"//{entry}")
            return (parts.hostname or "").encode("idna").decode(), parts.port
    raise InvalidArgumentError(
        f"each of {_HOSTS} must be a host's exact name, such as example.com or example.com:8080"
    )


def start_download(
    hosts: AllowedHosts, urls: Iterable[str], max_bytes: int, on_progress: Callable[[int], Any]
) -> Future[dict[str, bytes]]:
    """All URLs are checked before any is asked for. Cancelling it closes the connections."""
    if not hosts:
        raise InvalidArgumentError(f"no URL is fetched unless its host is in {_HOSTS}")
    download = _Download(hosts, max_bytes, on_progress)
    return asyncio.run_coroutine_threadsafe(download.run(list(urls)), _loop(os.getpid()))


@cache
def _loop(process_id: int) -> asyncio.AbstractEventLoop:
    """A fork has none of its parent's threads."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="jaxllm-downloads", daemon=True).start()
    return loop


def _parse(text: str) -> "URL":
    """The client is given this very object, so it cannot read another host from the text."""
    from yarl import URL

    if len(text) > MAX_URL_LENGTH:
        raise InvalidArgumentError(f"a URL may have at most {MAX_URL_LENGTH:,} characters")
    with suppress(ValueError):
        # To quote it again could spoil a signature.
        is_quoted = bool(re.fullmatch(r"[!-~]+", text := text.strip()))
        url = URL(text)
        if url.host and url.port:
            if is_quoted and (as_given := URL(text, encoded=True)).raw_host == url.raw_host:
                return as_given.with_scheme(url.scheme)
            return url
    raise InvalidArgumentError("a URL that starts with http is not valid")


def _failure(url: "URL", problem: str) -> InvalidArgumentError:
    """Without the URL's user, password and query."""
    shown = f"{url.scheme}://{url.host_port_subcomponent}{url.raw_path}"
    return InvalidArgumentError(f"cannot fetch {shown!r:.200}: {problem}")


@dataclass
class _Download:
    hosts: AllowedHosts
    max_bytes: int
    on_progress: Callable[[int], Any]
    num_bytes: int = 0

    async def run(self, texts: list[str]) -> dict[str, bytes]:
        try:
            import aiohttp  # on this thread, since it is slow and the caller may be a server's loop
        except ImportError:
            raise InvalidArgumentError("to fetch URLs, run: pip install 'jaxllm[media]'") from None
        urls = {text: _parse(text) for text in texts}
        for url in urls.values():
            if not self.hosts.allow(url):
                raise _failure(url, f"its host is not in {_HOSTS}")
        deadline = asyncio.get_running_loop().time() + TIMEOUT_S
        # It reads no proxy and no password from the environment.
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=_MAX_CONNECTIONS),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"User-Agent": f"jaxllm/{__version__}", "Accept-Encoding": "identity"},
        )
        try:
            async with session, asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._get(session, x, deadline)) for x in urls.values()]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return {text: task.result() for text, task in zip(urls, tasks, strict=True)}

    async def _get(self, session: "ClientSession", url: "URL", deadline: float) -> bytes:
        import aiohttp

        try:
            async with asyncio.timeout_at(deadline):
                return await self._follow(session, url)
        except TimeoutError:
            problem = f"a request's downloads may take {TIMEOUT_S:g} s in all"
        except InvalidArgumentError as error:
            problem = str(error)
        except (aiohttp.ClientError, OSError, ValueError) as error:  # its text may hold the URL
            cause = getattr(error, "os_error", None)
            problem = getattr(cause, "strerror", None) or type(error).__name__
        raise _failure(url, problem)

    async def _follow(self, session: "ClientSession", url: "URL") -> bytes:
        for _ in range(1 + MAX_REDIRECTS):
            async with session.get(url, allow_redirects=False) as reply:
                if reply.status == 200:
                    return await self._read(reply)
                if reply.status not in _REDIRECTS or not (target := reply.headers.get("Location")):
                    raise InvalidArgumentError(f"its host answered with status {reply.status}")
            url = _redirected(url, target)
            if not self.hosts.allow(url):
                place = f"{url.scheme}://{url.host_port_subcomponent or ''}"
                raise InvalidArgumentError(f"it leads to {place!r:.200}, which is not in {_HOSTS}")
        raise InvalidArgumentError(f"it redirects more than {MAX_REDIRECTS} times")

    async def _read(self, reply: "ClientResponse") -> bytes:
        """aiohttp undoes a content encoding one block at a time, so the limit is on the result."""
        self._require_room(reply.content_length or 0)
        data = bytearray()
        async for block in reply.content.iter_any():
            self._require_room(len(block))
            self.num_bytes += len(block)
            self.on_progress(self.num_bytes)
            data += block
        return bytes(data)

    def _require_room(self, num_bytes: int) -> None:
        if self.num_bytes + num_bytes > self.max_bytes:
            raise InvalidArgumentError(f"a request may download {self.max_bytes:,} bytes in all")


def _redirected(url: "URL", target: str) -> "URL":
    from yarl import URL

    return _parse(target) if is_remote(target) else url.join(URL(target))
