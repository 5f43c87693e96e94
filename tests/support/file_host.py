"""A web server on loopback that gives set answers, and remembers what it was asked."""

import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        self.server.headers.append(self.headers)
        answer = self.server.answers.get(self.path.partition("?")[0])
        with suppress(ConnectionError):
            if callable(answer):
                answer(self)
            else:
                self.reply(404 if answer is None else 200, answer or b"")

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in ({"Content_Length": len(body)} | headers).items():
            if value is not None:
                self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


class FileHost(ThreadingHTTPServer):
    """`answers` maps a path to its bytes, or to a function of the request's handler."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answers, self.asked, self.headers = {}, [], []
        self.place = f"127.0.0.1:{self.server_port}"
        self.released = threading.Event()  # ends the answers that wait

    def url(self, path, answer=None):
        if answer is not None:
            self.answers[path] = answer
        return f"http://{self.place}{path}"

    def redirect(self, path, target, status=302):
        return self.url(path, lambda handler: handler.reply(status, Location=target))


@contextmanager
def file_host(tls=None):
    with FileHost() as host:
        if tls:
            host.socket = tls.wrap_socket(host.socket, server_side=True)
        threading.Thread(target=host.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield host
        finally:
            host.released.set()
            host.shutdown()
