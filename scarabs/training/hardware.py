"""Precision, threads and memory, set to suit the machine."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from scarabs.core.errors import InputError, TrainingError
from scarabs.core.machine import keeping_all_freed_memory

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_TO_SAVE_MEMORY = {
    "tables": "or make the model smaller: model.config, or min_count, max_size and hash_buckets in data.features",
    "records": "or data.max_length, or set train.gradient_checkpointing or model.lora",
    "documents": "or data.max_length, or set train.gradient_checkpointing, model.lora or train.zero_stage=3",
    "images": "or data.image_size, or set model.lora",
}


def choose_device(wanted: str) -> torch.device:
    if wanted == "gpu" and not torch.cuda.is_available():
        raise InputError("cluster.device is gpu, but torch finds none here. Use cluster.device=auto, or a CUDA build.")
    return torch.device("cuda" if wanted != "cpu" and torch.cuda.is_available() else "cpu")


def is_native(precision: str, device: torch.device) -> bool:
    if precision == "fp32":
        return True
    if device.type == "cuda":
        return precision == "fp16" or torch.cuda.is_bf16_supported(including_emulation=False)
    has = torch.cpu.get_capabilities()
    features = ("avx512_bf16", "amx_bf16", "bf16") if precision == "bf16" else ("avx512_fp16", "amx_fp16")
    is_x86 = has.get("architecture") == "x86_64"
    return any(map(has.get, features)) and (is_x86 or bool(torch.ops.mkldnn._is_mkldnn_bf16_supported()))


def best_precision(device: torch.device) -> str:
    return "bf16" if is_native("bf16", device) else "fp32"


class _WideProducts(TorchDispatchMode):
    """Multiplies half-precision matrices in fp32 and rounds the result, as the hardware instructions do.

    On a CPU without them, torch's own fallback is ten to fifty times as slow.
    """

    PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self.PRODUCTS and args[0].dtype in DTYPES.values():
            return func(*(matrix.float() for matrix in args), **kwargs or {}).to(args[0].dtype)
        if func is torch.ops.aten._grouped_mm.default and args[0].dtype in DTYPES.values():
            left, right, *offsets = args
            return func(left.float(), right.float(), *offsets, **kwargs or {}).to(left.dtype)
        return func(*args, **kwargs or {})


def emulation(precision: str, device: torch.device) -> AbstractContextManager[Any]:
    return _WideProducts() if device.type == "cpu" and not is_native(precision, device) else nullcontext()


@contextmanager
def _tf32() -> Iterator[None]:
    products = torch.backends.cuda.matmul
    before, products.fp32_precision = products.fp32_precision, "tf32"
    try:
        yield
    finally:
        products.fp32_precision = before


def fast_products(precision: str, device: torch.device) -> AbstractContextManager[Any]:
    """For training's passes. Scores in fp32 stay outside, so that they are those of `predict` on any device."""
    return _tf32() if device.type == "cuda" else emulation(precision, device)


def host_runs_ahead(device: torch.device) -> bool:
    """Whether reading a result makes this process wait for all the work that it has queued."""
    return device.type != "cpu"


@contextmanager
def memory_errors(reads: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not (isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)):
            raise
        raise TrainingError(f"Out of memory. Lower train.micro_batch_size {_TO_SAVE_MEMORY[reads]}.") from None


@contextmanager
def tuned(device: torch.device, threads: int) -> Iterator[None]:
    """An in-process run gives the caller's thread count and random state back afterwards."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with (
            torch.random.fork_rng([device] if device.type == "cuda" else []),
            torch.enable_grad(),
            # Beside a GPU, the host's large blocks are copies of the weights, which no step needs again.
            keeping_all_freed_memory() if device.type == "cpu" else nullcontext(),
        ):
            yield
    finally:
        torch.set_num_threads(before)
