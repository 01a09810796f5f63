"""`make gpu-check`: the CUDA tests, and then the rates of `plain_pytorch.py`, within eight minutes.

It imports nothing before it has seen what is missing, since a rented machine's Python has only some of our needs.
"""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parents[1]
# The modules that the tests and the rates import, and the packages of those that go by another name.
NEEDED = ["torch", "transformers", "safetensors", "peft", "jinja2", "sacrebleu", "PIL", "numpy", "pyarrow", "pydantic"]
NEEDED += ["ruamel", "rich", "typer", "tensorboardX", "chardet", "xxhash", "pytest", "hypothesis"]
PACKAGES = {"PIL": "pillow", "ruamel": "ruamel.yaml"}
# Each part's arguments to Python, and the seconds that it may take.
PARTS = {
    "The CUDA tests": (["-m", "pytest", "-q", "--tb=short", "--show-capture=no", "tests/training/test_gpu.py"], 300),
    "The rates": (["benchmarks/plain_pytorch.py"], 150),
}


def obstacle() -> str | None:
    if missing := [PACKAGES.get(module, module) for module in NEEDED if not find_spec(module)]:
        return f"{sys.executable} lacks {' '.join(missing)}. Install them, or name another Python with GPU_PYTHON=PATH."
    import torch

    if not torch.cuda.is_available():
        return f"There is no GPU: torch {torch.__version__} finds none on this machine. Nothing was checked."
    return None


def failure(title: str, arguments: list[str], seconds: float) -> str | None:
    try:
        status = subprocess.run([sys.executable, *arguments], cwd=ROOT, timeout=seconds).returncode
    except subprocess.TimeoutExpired:
        return f"{title} took more than {seconds} seconds, and were stopped."
    return f"{title} failed." if status else None


if __name__ == "__main__":
    if message := obstacle():
        sys.exit(message)
    failures = [failure(title, *part) for title, part in PARTS.items()]  # the rates count even if a test fails
    sys.exit(" ".join(filter(None, failures)) or None)
