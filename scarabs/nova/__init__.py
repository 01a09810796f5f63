"""The surface of scarabs 0.1.2. It translates to the engine, and the engine never imports it."""

from importlib import import_module
from typing import Any

# Imported on first use, so that a worker that only encodes rows does not wait for torch.
_HOMES = {
    "PretrainedConfig": ("scarabs.nova.config", "NovaConfig"),
    "TaskArguments": ("scarabs.nova.arguments", "TaskArguments"),
    "set_color": ("scarabs.nova.log", "set_color"),
    "set_log": ("scarabs.nova.log", "set_log"),
    "set_seed": ("transformers", "set_seed"),
    **{
        f"{kind}FactoryWithLLM{task}": ("scarabs.nova.language.factories", f"{kind}FactoryWithLLM{task}")
        for kind, tasks in {"Collator": "Pretrain SFT", "Trainer": "Pretrain SFT", "Data": "Pretrain"}.items()
        for task in tasks.split()
    },
}
__all__ = list(_HOMES)

RETIRED = {
    "CollatorFactoryWithTabular": "TaskFactoryWithTabularCtr.batch_inference, or its FeatureMeta.handle",
    "DataFactoryWithTabular": "TaskFactoryWithTabularCtr.create_feature2meta_in_config and train",
    "EarlyStoppingByEvalDataCallback": "the arguments early_stopping_patience and early_stopping_threshold",
    "EarlyStoppingByTrainDataCallback": "early_stopping_patience with a valid_file",
    "ModelFactoryWithTabular": "the model class's from_pretrained, or the argument load_resume_from_checkpoint",
    "PrettyTablePrinterCallback": "TaskFactoryWithTabularCtr.train, which logs those tables itself",
    "TrainerFactoryWithTabular": "TaskFactoryWithTabularCtr.train, or scarabs.train",
    "template_dict": "the tokenizer's own chat template, through apply_chat_template",
}


def __getattr__(name: str) -> Any:
    if name in RETIRED:  # `from ... import` would replace the message of an AttributeError
        raise ImportError(f"{name} went with scarabs 0.1.2. Use {RETIRED[name]}.")
    if name not in _HOMES:
        raise AttributeError(f"module 'scarabs.nova' has no attribute {name!r}")
    module, attribute = _HOMES[name]
    return getattr(import_module(module), attribute)
