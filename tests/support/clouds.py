"""A stand-in for a cloud's store on loopback, for the answers that the real server of the tests never gives."""

import contextlib
import http.client
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from goodput.store import bucket

_HEADERS = {"ETag": '"1"', "Last-Modified": "Sat, 02 Jan 2027 09:00:00 GMT"}


@contextlib.contextmanager
def stand_in(respond):
    """Yields its URL. `respond(request)` gives a status, a body and perhaps headers; or None, to hang up."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if (answer := respond(self)) is None:
                return
            status, body, headers = (*answer, _HEADERS)[:3]
            data = body.encode() if isinstance(body, str) else body
            with contextlib.suppress(ConnectionError):
                self.send_response_only(status)
                for header in ({"Content-Length": str(len(data))} | headers).items():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(b"" if self.command == "HEAD" else data)

        do_PUT = do_DELETE = do_POST = do_HEAD = do_GET

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def forward(request, s3):
    """The real server's answer."""
    address = s3.environment["AWS_ENDPOINT_URL"].removeprefix("http://")
    with contextlib.closing(http.client.HTTPConnection(address, timeout=60)) as connection:
        connection.request(request.command, request.path, request.body, dict(request.headers))
        reply = connection.getresponse()
        headers = {name: value for name, value in reply.getheaders() if name != "Transfer-Encoding"}
        return reply.status, reply.read(), headers


@contextlib.contextmanager
def without_cloud_settings(monkeypatch, home):
    """No settings of this machine's or of other tests' are used, and no metadata server is asked."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "AZURE_"))]:
        monkeypatch.delenv(name)
    nowhere = "127.0.0.1:9"
    variables = {"HOME": str(home), "AWS_EC2_METADATA_DISABLED": "true", "AWS_METADATA_ENDPOINT": f"http://{nowhere}"}
    for name, value in (variables | {"GCE_METADATA_HOST": nowhere, "GCE_METADATA_IP": nowhere}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(bucket, "_clients", {})
    monkeypatch.setattr(bucket, "_regions", {})
    yield
