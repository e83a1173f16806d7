"""Errors as the protocols spell them."""

from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
from starlette.responses import Response

from storage_core import errors
from storage_core.catalog.rest.protocol import ERROR_HEADER

# Paimon's clients take 409 for "already exists", and repeat any request after 503.
_STATUSES = {
    errors.InvalidInput: 400,
    errors.NotFound: 404,
    errors.AlreadyExists: 409,
    errors.Unsupported: 501,
    errors.Unavailable: 503,
    errors.CommitConflict: 400,
    errors.CommitUnknown: 500,
    errors.Corrupt: 500,
}
ICEBERG = "/iceberg"
_ICEBERG_MISSING = {"DATABASE": "NoSuchNamespaceException", "TABLE": "NoSuchTableException"}
_ICEBERG_ERRORS = {400: "BadRequestException", 401: "NotAuthorizedException", 403: "ForbiddenException"}


def is_iceberg(path: str) -> bool:
    """Whether a request speaks Iceberg's protocol, and not Paimon's."""
    return f"{path}/".startswith(f"{ICEBERG}/")


class Refusal(Exception):
    """An error response. Paimon's clients choose their exception by the status and the resource's type."""

    def __init__(
        self, status: int, message: str, resource: tuple[str, str] | None = None, kind: str = "Refused"
    ) -> None:
        super().__init__(message)
        self.status, self.resource, self.kind = status, resource, kind

    @classmethod
    def of(cls, error: errors.LakehouseError, resource: tuple[str, str] | None = None) -> "Refusal":
        """The response to one of our errors."""
        kind = next((kind for kind in _STATUSES if isinstance(error, kind)), errors.Corrupt)
        return cls(_STATUSES[kind], str(error), resource, kind.__name__)

    def response(self, path: str) -> Response:
        """The ErrorResponse to a request for this path."""
        kind, name = self.resource or (None, None)
        message = str(self)[:2000].encode(errors="replace").decode()
        body = {"message": message, "resourceType": kind, "resourceName": name, "code": self.status}
        headers = {ERROR_HEADER: self.kind} | ({"WWW-Authenticate": "Bearer"} if self.status == 401 else {})
        if not is_iceberg(path):
            return reply(body, self.status, headers)
        status = 400 if self.status == 501 else self.status  # Iceberg's clients would ask again
        named = _ICEBERG_MISSING.get(kind or "") if status == 404 else _ICEBERG_ERRORS.get(status)
        error = {"message": message, "type": named or "RESTException", "code": status}
        return reply({"error": error}, status, headers)


def reply(body: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """A JSON response, which nothing may cache: clients find the latest snapshot by asking."""
    headers = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff", **(headers or {})}
    return Response(msgspec.json.encode(body), status, headers, "application/json; charset=utf-8")


@contextmanager
def concerning(kind: str, name: object) -> Iterator[None]:
    """Say which resource it is that does not exist, or does already."""
    try:
        yield
    except (errors.NotFound, errors.AlreadyExists) as error:
        raise Refusal.of(error, (kind, str(name))) from None
