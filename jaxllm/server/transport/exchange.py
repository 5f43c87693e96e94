"""Gives each request an id, and each reply a line in the access log and a count."""

import logging
import re
import time
import uuid
from http import HTTPMethod
from urllib.parse import quote

from prometheus_client import CollectorRegistry, Counter, Histogram
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jaxllm._reporting import Subject, subject
from jaxllm.server.settings import Settings

ID_HEADERS = ("x-request-id", "request-id")  # OpenAI's and Anthropic's
access_log = logging.getLogger("jaxllm.access")

_PLAIN_ID = re.compile(r"[\w.:+/=@-]{1,256}", re.ASCII)
_CLIENT_LEFT = 499  # as nginx logs it
_BUCKETS_S = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)


def request_id() -> str:
    return (subject.get() or Subject()).request_id


def route_path(scope: Scope) -> str:
    """Without `--root-path`, which a proxy may or may not have taken off."""
    path, root = scope["path"], scope["root_path"]
    return path.removeprefix(root) if path.startswith(f"{root}/") else path


class Exchange:
    def __init__(self, app: ASGIApp, settings: Settings, registry: CollectorRegistry) -> None:
        is_verbose = settings.uvicorn_log_level in ("info", "debug", "trace")
        self._app, self._logs = app, is_verbose and not settings.disable_uvicorn_access_log
        self._root_path = settings.root_path
        self._quiet_paths = set(settings.disable_access_log_for_endpoints.replace(",", " ").split())
        # The names and the first labels are those that vLLM's dashboards read.
        labels = ["handler", "method", "status", "code"]
        self._counts = Counter("http_requests", "Replies", labels, registry=registry)
        self._seconds = Histogram(
            "http_request_duration_seconds",
            "The time until a reply's end",
            labels[:2],
            registry=registry,
            buckets=_BUCKETS_S,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        # uvicorn's own setting would add it to a path that a proxy has left it on.
        scope["root_path"] = self._root_path
        given = Headers(scope=scope).get(ID_HEADERS[0], "")
        id_ = given if _PLAIN_ID.fullmatch(given) else uuid.uuid4().hex
        subject.set(Subject(request_id=id_))
        status, start = _CLIENT_LEFT, time.monotonic()

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                ids = [(name.encode(), id_.encode()) for name in ID_HEADERS]
                status, message = message["status"], {**message}
                message["headers"] = [*message.get("headers", ()), *ids]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception:
            status = 500
            raise
        finally:
            self._record(scope, status, time.monotonic() - start)

    def _record(self, scope: Scope, status: int, seconds: float) -> None:
        # No label holds a client's own text, so the number of series is bounded.
        handler = getattr(scope.get("route"), "path", "none")
        method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "other"
        self._counts.labels(handler, method, f"{status // 100}xx", status).inc()
        self._seconds.labels(handler, method).observe(seconds)
        if self._logs and route_path(scope) not in self._quiet_paths:
            host, path = (scope.get("client") or "-")[0], scope["path"][:200]
            client, path = quote(host[:64], ":"), quote(path, errors="replace")
            access_log.info('%s "%s %s" %d %.3f s', client, method, path, status, seconds)
