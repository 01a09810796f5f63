"""Workers that only encode import a task's module, and must not wait for torch there."""

import subprocess
import sys

PROGRAM = """
import sys
from scarabs.core.task_registry import TASKS, new_task
for name in TASKS:
    new_task(name)
    assert "torch" not in sys.modules, name
"""


def test_no_task_imports_torch_before_it_needs_a_model():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)
