"""The front door for programs of scarabs 0.1.2. It translates them into jobs; see docs/upgrading.md."""

from importlib import import_module
from typing import Any

# Imported on first use, so that converting a folder does not wait for the trainer.
_HOMES = {
    "PretrainedConfig": "scarabs.nova.config",
    "TaskArguments": "scarabs.nova.arguments",
    "set_color": "scarabs.nova.log",
    "set_log": "scarabs.nova.log",
    "set_seed": "transformers",
    "DataFactoryWithLLMPretrain": "scarabs.nova.language",
    "TrainerFactoryWithLLMPretrain": "scarabs.nova.language",
    "TrainerFactoryWithLLMSFT": "scarabs.nova.language",
}
__all__ = list(_HOMES)

RETIRED = {
    "CollatorFactoryWithLLMPretrain": "train without data_collator, since examples are packed",
    "CollatorFactoryWithLLMSFT": "train without data_collator, since examples are packed",
    "CollatorFactoryWithTabular": "TaskFactoryWithTabularCtr.batch_inference",
    "DataFactoryWithTabular": "TaskFactoryWithTabularCtr.create_feature2meta_in_config and train",
    "EarlyStoppingByEvalDataCallback": "the arguments early_stopping_patience and early_stopping_threshold",
    "EarlyStoppingByTrainDataCallback": "early_stopping_patience with a valid_file",
    "ModelFactoryWithTabular": "the model class's from_pretrained, or the argument load_resume_from_checkpoint",
    "PrettyTablePrinterCallback": "TaskFactoryWithTabularCtr.train, which shows its progress itself",
    "TrainerFactoryWithTabular": "TaskFactoryWithTabularCtr.train, or scarabs.train",
    "template_dict": "the tokenizer's own chat template, through apply_chat_template",
}


def __getattr__(name: str) -> Any:
    if name in RETIRED:  # `from ... import` would replace the message of an AttributeError
        raise ImportError(f"{name} is gone. Use {RETIRED[name]}.")
    if name not in _HOMES:
        raise AttributeError(f"module 'scarabs.nova' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
