"""A URI that carries credentials, such as `s3://KEY:SECRET@bucket/data`."""

import re
from collections.abc import Mapping
from typing import Any, Self
from urllib.parse import quote, unquote

_SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]+)://")
# People paste passwords unescaped, so one may hold slashes and at signs. `host:5000/a@b` is a port, not a password.
_NAME_AND_PASSWORD = re.compile(r"([^/?:\[]*):(?!\d+(?:[/?]|$))([^@]*(?:@[^/?]*)?)@")
_KEY_AND_SECRET = re.compile(r"([^/?:]*):([^@]*(?:@[^/?]*)?)@")  # a bucket has no port
_TOKEN = re.compile(r"([^/?]*)@")
_NAMES_BEFORE_THE_HOST = ("gs", "gcs", "abfs", "abfss", "hdfs", "viewfs")  # `anonymous@`, a container or a user
# Secrets go by too many names to list, so only the options of Arrow and of databases that are known to be none show.
_PUBLIC_OPTION = re.compile(
    r"region|scheme|endpoint_override|location|project_id|retry_limit_seconds|smart_defaults|(allow|tls)_[a-z_]+"
    r"|enable_tls|(blob|dfs)_storage_authority|credential_kind|user|replication|buffer_size|default_block_size"
    r"|host|port|driver|charset|ssl_?mode|(connect_)?timeout"
)


class Location(str):
    """Text that reads as the URI without its secrets, so it is printed, stored and compared without them.

    The secrets are in `with_secrets`, for the library that opens it. They survive `str()` and pickling, which takes
    them to the workers. Any text that is made from a location is plain text, and has lost them.
    """

    with_secrets: str
    _secrets: list[str]  # as a library may quote them

    def __new__(cls, uri: str) -> Self:
        if isinstance(uri, cls):
            return uri
        scheme, credentials, address, options = _parts(uri)
        public = [option for option in options if _is_public(option)]
        private = [option for option in options if not _is_public(option)]
        location = super().__new__(cls, _joined(scheme, "", address, public))
        escaped = [quote(unquote(part), safe="") for part in credentials]
        location.with_secrets = _joined(scheme, ":".join(escaped) + "@" if escaped else "", address, options)
        location._secrets = [":".join(credentials) + "@", ":".join(escaped) + "@"] if credentials else []
        location._secrets += private
        for secret in [*credentials, *escaped, *(option.partition("=")[2] for option in private)]:
            if len(secret) >= 8:  # a shorter one, such as the user `admin`, may be a word of the message
                location._secrets += [secret, unquote(secret)]
        return location

    def __str__(self) -> Self:
        return self

    def __reduce__(self) -> tuple[type[Self], tuple[str]]:
        return type(self), (self.with_secrets,)

    def hidden_in(self, message: object) -> str:
        """A library's message about this location, which may quote the secrets that it was given."""
        text = str(message)
        for secret in sorted(self._secrets, key=len, reverse=True):
            text = text.replace(secret, "" if secret.endswith("@") else "***")
        return text

    def lent_to(self, other: str) -> str:
        """`other` with these secrets, if it lies in the same bucket and has none of its own."""
        scheme, credentials, address, options = _parts(self.with_secrets)
        other_scheme, _, other_address, other_options = _parts(other)
        is_same_store = (scheme, _parts(self)[3]) == (other_scheme, other_options)
        is_same_bucket = is_same_store and address.partition("/")[0] == other_address.partition("/")[0]
        if isinstance(other, Location) or not is_same_bucket:
            return other
        return as_location(_joined(scheme, ":".join(credentials) + "@" if credentials else "", other_address, options))


def as_location(value: Any) -> Any:
    """A `Location` if `value` is a URI with secrets. Anything else is returned as it is."""
    if not isinstance(value, str) or isinstance(value, Location) or not _SCHEME.match(value):
        return value
    location = Location(value)
    return value if location == value else location


def with_locations(value: Any) -> Any:
    """`as_location` at any depth of lists and mappings."""
    if isinstance(value, Mapping):
        return {key: with_locations(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(with_locations, value))
    return as_location(value)


def _parts(uri: str) -> tuple[str, list[str], str, list[str]]:
    """The scheme with `://`, the name and password or the token, the host with its path, and the options."""
    if not (start := _SCHEME.match(uri)):
        return "", [], uri, []
    rest, scheme = uri[start.end() :], start[1].lower()
    found = (_KEY_AND_SECRET if scheme in ("s3", "s3a", "gs", "gcs") else _NAME_AND_PASSWORD).match(rest)
    if not found and scheme not in _NAMES_BEFORE_THE_HOST:
        found = _TOKEN.match(rest)
    address, mark, query = rest[found.end() if found else 0 :].partition("?")
    return start[0], list(found.groups()) if found else [], address, query.split("&") if mark else []


def _is_public(option: str) -> bool:
    key, _, value = option.partition("=")
    return bool(_PUBLIC_OPTION.fullmatch(key)) and "@" not in unquote(value)


def _joined(scheme: str, credentials: str, address: str, options: list[str]) -> str:
    return scheme + credentials + address + ("?" + "&".join(options) if options else "")
