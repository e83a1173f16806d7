"""Requests to a catalog server, and its answers as values or as our errors.

It uses `http.client`, since importing urllib3 takes as long as a hundred requests, and since connecting as a
step of its own tells for certain whether a failed commit was sent.
"""

import http.client
import json
import re
import ssl
from collections.abc import Iterator, Mapping
from contextlib import closing
from functools import cache
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from storage_core import ambient, errors
from storage_core.catalog.rest.access import TOKEN, check_token, find_token
from storage_core.catalog.rest.protocol import ERROR_HEADER, MAX_PAGE
from storage_core.errors import InvalidInput, LakehouseError, Unavailable
from storage_core.format.layout import Declined

CONNECT_SECONDS, ANSWER_SECONDS = 10.0, 120.0
ATTEMPTS = 5
_LONGEST_ANSWER = 64 << 20
_PASSED_ON = ("AlreadyExists", "Corrupt", "InvalidInput", "NotFound", "Unsupported")


class Denied(Declined):
    """The server does not let this client in. Asking again will not help."""


class Client:
    """Picklable, token and all, and safe in threads and forks: each request has a connection of its own.

    No proxy is used and no redirect followed, so the token goes to the given address and nowhere else.
    """

    def __init__(self, url: str, token: str | None) -> None:
        try:
            parts = urlsplit(url.strip())
            self._host, self._port = parts.hostname or "", parts.port
        except ValueError:
            parts = None
        if not (parts and self._host and re.fullmatch(r"[!-~]+", url.strip())) or set(url) & set("@?#"):
            raise InvalidInput(
                "A catalog server's URL is http://host:port or https://host:port, with no credentials and no "
                f"query. Give the token as token=, or in {TOKEN}."
            )
        self._secure, self._base = parts.scheme == "https", parts.path.rstrip("/")
        self.url = f"{parts.scheme}://{parts.netloc}{self._base}"
        self._token = find_token() if token is None else check_token(token, "`token`")

    def __repr__(self) -> str:
        return f"Client({self.url!r})"

    def call(
        self, method: str, *path: str, body: object = None, query: Mapping[str, str] | None = None
    ) -> dict[str, Any]:
        """The answer to a request, which is repeated only while that cannot do it twice."""
        for attempt in range(1, ATTEMPTS):
            try:
                return self.once(method, *path, body=body, query=query)
            except Unavailable as error:
                if isinstance(error, Denied) or not (method == "GET" or isinstance(error, Declined)):
                    raise
            ambient.sleep(0.1 * 2**attempt * ambient.jitter())
        return self.once(method, *path, body=body, query=query)

    def pages(self, key: str, *path: str) -> Iterator[Any]:
        """Every item of a listing."""
        query = {"maxResults": str(MAX_PAGE)}
        while True:
            page = self.call("GET", *path, query=query)
            yield from page[key]
            if not page.get("nextPageToken"):
                return
            query["pageToken"] = page["nextPageToken"]

    def once(
        self, method: str, *path: str, body: object = None, query: Mapping[str, str] | None = None
    ) -> dict[str, Any]:
        """One attempt. `Declined` if it had no effect; after any other `Unavailable` it may have."""
        target = "/".join([self._base, "v1", *(quote(part, safe="") for part in path)])
        headers = {"Accept": "application/json", "Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {self._token}"} if self._token else {}
        data = None if body is None else json.dumps(body).encode()
        with closing(self._connect()) as connection:
            try:
                connection.request(method, f"{target}?{urlencode(query)}" if query else target, data, headers)
                with connection.getresponse() as response:
                    text = response.read(_LONGEST_ANSWER)
                    if response.length:
                        raise http.client.IncompleteRead(b"", response.length)
            except (OSError, http.client.HTTPException) as error:
                raise self._unanswered(method, f"gave no answer ({type(error).__name__})") from None
        try:
            answer = dict(json.loads(text or b"{}"))
        except (TypeError, ValueError):
            answer = None
        if response.status == 200 and answer is not None:
            return answer
        raise self._error(method, response, answer or {})

    def _connect(self) -> http.client.HTTPConnection:
        connection = (
            http.client.HTTPSConnection(self._host, self._port, timeout=CONNECT_SECONDS, context=_trusting())
            if self._secure
            else http.client.HTTPConnection(self._host, self._port, timeout=CONNECT_SECONDS)
        )
        try:
            connection.connect()
        except ssl.SSLCertVerificationError as error:
            raise Denied(
                f"The certificate of {self.url} is not trusted: {error.verify_message}. "
                "Name its authority's certificate in SSL_CERT_FILE."
            ) from None
        except (OSError, UnicodeError) as error:
            connection.close()
            raise Declined(
                f"The catalog server {self.url} cannot be reached: {error}. Is `lakehouse serve` running?"
            ) from None
        connection.sock.settimeout(ANSWER_SECONDS)
        return connection

    def _error(self, method: str, response: http.client.HTTPResponse, answer: Mapping[str, Any]) -> Exception:
        status, kind = response.status, response.getheader(ERROR_HEADER)
        message = str(answer.get("message", ""))[:2000]
        message = message.replace(self._token, "***") if self._token else message
        if status == 401:
            problem = "refuses this token" if self._token else "needs a token"
            return Denied(f"The catalog server {self.url} {problem}. Give its own as token=, or in {TOKEN}.")
        if kind in _PASSED_ON:
            error: LakehouseError = getattr(errors, kind)(message)
            return error
        said = f"answered with status {status}" + (f": {message.rstrip('.')}" if message else "")
        if status in (408, 429):
            return Declined(f"The catalog server {self.url} {said}.")
        if status >= 500 or status == 200:
            return self._unanswered(method, said)
        advice = "" if kind else " Check that the URL is that of `lakehouse serve`."
        return Denied(f"The catalog server {self.url} {said}.{advice}")

    def _unanswered(self, method: str, what: str) -> Unavailable:
        doubt = "" if method == "GET" else " The change may have been made."
        return Unavailable(f"The catalog server {self.url} {what}.{doubt}")


def _trusting() -> ssl.SSLContext:
    return _context(ssl.get_default_verify_paths())


@cache
def _context(_: ssl.DefaultVerifyPaths) -> ssl.SSLContext:
    """Loading the system's authorities takes longer than a request."""
    return ssl.create_default_context()
