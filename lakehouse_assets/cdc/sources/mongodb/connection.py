"""Clients: their options, how they decode BSON, and their errors."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from urllib.parse import quote

from bson import Code
from bson.codec_options import CodecOptions, TypeDecoder, TypeRegistry
from bson.errors import BSONError
from pymongo import MongoClient
from pymongo.common import URI_OPTIONS_VALIDATOR_MAP
from pymongo.errors import ConfigurationError, OperationFailure, PyMongoError
from pymongo.monitoring import CommandListener

from lakehouse_assets.cdc.sources.database import PositionLost
from lakehouse_assets.clients.address import Address
from storage_core.errors import Corrupt, InvalidInput, Unavailable

Document = dict[str, Any]
Client = MongoClient[Document]

_OURS = {"readconcernlevel", "uuidrepresentation", "unicode_decode_error_handler", "datetime_conversion"}
BAD_ID = (
    "an _id is not valid UTF-8, so it cannot be a key. Give the document another _id, and reload the table."
)
_UNAUTHORIZED, _BAD_LOGIN, _HISTORY_LOST = 13, 18, 286


class Denied(InvalidInput):
    """The server refused a command for want of a privilege."""


class _Scripts(TypeDecoder):
    """JavaScript is a subclass of str, and would pass for plain text."""

    bson_type = Code

    def transform_bson(self, value: Code) -> Document:
        return {"$code": str(value)} | ({} if value.scope is None else {"$scope": value.scope})


class _Lossless(Client):
    """Keeps bytes that are not UTF-8, as lone surrogates. A client's own options can only lose them."""

    @property
    def codec_options(self) -> CodecOptions[Document]:
        return super().codec_options.with_options(unicode_decode_error_handler="surrogateescape")


def check_options(address: Address) -> None:
    """Refuse options that PyMongo does not know, or that would change what we read."""
    folded = {name.lower(): value for name, value in address.options.items()}
    replace(address, options=folded).only(URI_OPTIONS_VALIDATOR_MAP.keys() - _OURS)


def open_client(address: Address, *listeners: CommandListener) -> Client:
    """A client, which connects when it is first used."""
    options: dict[str, Any] = {
        "serverselectiontimeoutms": 10_000,
        "sockettimeoutms": 600_000,
        "appname": "lakehouse",
        "servermonitoringmode": "poll",
        **{name.lower(): value for name, value in address.options.items()},
        **{name: it for name, it in (("username", address.user), ("password", address.password)) if it},
    }
    try:
        return _Lossless(
            f"{address.scheme}://{address.servers}/{quote(address.path, safe='')}",
            **options,
            readConcernLevel="majority",  # nothing that a failover could take back
            datetime_conversion="DATETIME_MS",  # Python's datetime ends with the year 9999
            unicode_decode_error_handler="replace",
            event_listeners=listeners,
            type_registry=TypeRegistry([_Scripts()]),
        )
    except (ConfigurationError, ValueError, TypeError, OSError) as error:
        raise InvalidInput(f"{address}: {address.scrub(error)}") from None


@contextmanager
def translating(address: Address) -> Iterator[None]:
    """Turn PyMongo's errors into ours."""
    try:
        yield
    except OperationFailure as error:
        message = f"{address}: {address.scrub((error.details or {}).get('errmsg', error))[:300].rstrip('.')}."
        if error.code == _HISTORY_LOST:
            raise PositionLost(
                f"{address} no longer has its oplog from where the table stopped. Keep more of it with "
                "replSetResizeOplog's minRetentionHours, or sync more often."
            ) from None
        if error.code == _BAD_LOGIN:
            raise InvalidInput(
                f"{message} Check the user and password. A user of admin needs authSource=admin."
            ) from None
        raise (Denied if error.code == _UNAUTHORIZED else Unavailable)(message) from None
    except PyMongoError as error:
        message = f"{address}: {address.scrub(error).partition(' (configured timeouts')[0]}"
        if isinstance(error, ConfigurationError) or "CERTIFICATE_VERIFY_FAILED" in message:
            raise InvalidInput(f"{message}. Check the URL's options.") from None
        raise Unavailable(message) from None
    except UnicodeEncodeError:  # of a document, only its _id is ever sent back
        raise InvalidInput(f"{address}: {BAD_ID}") from None
    except BSONError as error:
        raise Corrupt(f"{address} sent a document that cannot be decoded: {error}") from None
