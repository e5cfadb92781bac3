"""The requests that an agent makes of a replica that is a server."""

import contextlib
import http.client
import json
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from goodput.utils.aio import to_daemon_thread
from goodput.utils.log import ignoring

_MAX_BYTES = 16 << 20


class Answer(NamedTuple):
    """What came of one request."""

    status: int | None
    """None if there was no answer."""
    problem: str
    """Empty for a 2xx answer."""
    text: str = ""

    def field(self, *keys: str) -> Any:
        """Of a JSON answer. None if it has none."""
        with ignoring(ValueError, LookupError, TypeError, RecursionError):
            value = json.loads(self.text)
            for key in keys:
                value = value[key]
            return value
        return None


class ServerClient:
    """Not by urllib, which would go through the user's proxy."""

    def __init__(self, health_url: str, timeout: float) -> None:
        parts = urlsplit(health_url)
        self.port = parts.port or 80
        self._address = parts.netloc
        self._health = parts._replace(scheme="", netloc="").geturl() or "/"
        self._timeout = timeout

    async def health(self) -> Answer:
        """Only the status is read, since the body may be a stream without end."""
        return await self._request(self._health, None, 0, self._timeout)

    async def ask(self, path: str, body: str | None = None, timeout: float | None = None) -> Answer:
        """A GET, or with `body` a POST of JSON."""
        return await self._request(path, body, _MAX_BYTES, timeout or self._timeout)

    async def _request(self, path: str, body: str | None, limit: int, timeout: float) -> Answer:
        url = f"http://{self._address}{path}"
        try:
            status, data = await to_daemon_thread(lambda: self._exchange(path, body, limit, timeout), timeout)
        except TimeoutError:
            return Answer(None, f"{url}: no answer")
        except (OSError, http.client.HTTPException) as error:
            return Answer(None, f"{url}: {getattr(error, 'strerror', None) or type(error).__name__}")
        return Answer(status, "" if 200 <= status < 300 else f"{url}: status {status}", data.decode(errors="replace"))

    def _exchange(self, path: str, body: str | None, limit: int, timeout: float) -> tuple[int, bytes]:
        with contextlib.closing(http.client.HTTPConnection(self._address, timeout=timeout)) as connection:
            if body is None:
                connection.request("GET", path)
            else:
                connection.request("POST", path, body.encode(), {"Content-Type": "application/json"})
            with connection.getresponse() as response:
                return response.status, response.read(limit)
