"""The entry point of a scarabs 0.1.2 program. docs/upgrading.md says what has changed."""

from scarabs.nova.arguments import TaskArguments
from scarabs.nova.language import TaskFactoryWithLLM
from scarabs.nova.tabular import TaskFactoryWithTabularCtr

__all__ = ["TaskArguments", "TaskFactoryWithLLM", "TaskFactoryWithTabularCtr"]
