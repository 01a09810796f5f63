"""Gives Ray's workers the driver's access to the Hugging Face hub.

The token travels in memory with the work. In a runtime environment, Ray would keep it with the job's record.
"""

import os
from dataclasses import dataclass, field

_TOKEN, _ENDPOINT = "HF_TOKEN", "HF_ENDPOINT"


def endpoint_for_workers() -> dict[str, str]:
    """The hub's library reads it on import, so a worker must start with it."""
    return {_ENDPOINT: os.environ[_ENDPOINT]} if os.environ.get(_ENDPOINT) else {}


@dataclass(frozen=True)
class HubAccess:
    """As the process that creates it has it."""

    token: str = field(default_factory=lambda: os.environ.get(_TOKEN, ""), repr=False)
    endpoint: str = field(default_factory=lambda: os.environ.get(_ENDPOINT, ""))

    def install(self) -> None:
        """A token is never shown to another server than the driver's."""
        if self.token and self.endpoint == os.environ.get(_ENDPOINT, ""):
            os.environ[_TOKEN] = self.token
