"""peft and bitsandbytes, imported without any download."""

import logging
import sys
from importlib.util import find_spec
from typing import Any

from scarabs.core.errors import optional


def import_bitsandbytes() -> Any:
    """On a CPU with bf16, its import would fetch a compiled kernel from the hub and run it. We need none."""
    if "bitsandbytes" in sys.modules:
        return optional("bitsandbytes")
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # which would advise installing it
    kernels = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]  # makes its import fail
    try:
        return optional("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if kernels:
            sys.modules["kernels"] = kernels


def import_peft() -> Any:
    """It imports bitsandbytes for any adapter, if that is installed."""
    if find_spec("bitsandbytes"):
        import_bitsandbytes()
    return optional("peft")
