"""Who may use a server: its key, and the addresses that need none."""

import hashlib
import hmac
import ipaddress
import re
from dataclasses import dataclass, field

from scarabs.core.errors import InputError


@dataclass(frozen=True)
class ApiKey:
    """Only its digest is kept, so no log, traceback or message to a replica can hold the key."""

    digest: bytes = field(repr=False)

    def admits(self, authorization: str) -> bool:
        scheme, _, given = authorization.partition(" ")
        return hmac.compare_digest(_digest(given.strip()), self.digest) and scheme.lower() == "bearer"


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


def is_loopback(host: str) -> bool:
    """Any other name may stand for another address on the node that listens."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def checked_key(key: str | None, host: str, may_be_open: bool) -> ApiKey | None:
    if key is None:
        if not (may_be_open or is_loopback(host)):
            raise InputError(
                f"With --host {host!r}, anyone who can reach this machine could use the model. Set SCARABS_API_KEY to "
                "a secret that clients must send, or pass --no-api-key."
            )
        return None
    if may_be_open:
        raise InputError("There is both a key and --no-api-key. Remove that flag, or SCARABS_API_KEY and --api-key.")
    if not re.fullmatch(r"[!-~]+", key := key.strip()):
        raise InputError("The API key is empty, or has characters that a header cannot hold. Use ASCII without spaces.")
    return ApiKey(_digest(key))
