"""The names and settings of the tabular models.

They stand apart from `scarabs.models` so that a job can be checked without importing torch.
"""

from typing import Any, Literal

from scarabs.errors import InputError, quoted, suggestion
from scarabs.settings import Count, Rate, Settings, parse

MODEL_TYPE_PREFIX = "scarabs_"  # keeps these apart from transformers' own model types


class MlpSettings(Settings):
    embedding_size: Count = 10
    hidden_units: list[Count] = [400, 400, 400]  # noqa: RUF012 (pydantic copies defaults)
    dropout: Rate = 0.0
    batch_norm: bool = False


class Dcnv2Settings(MlpSettings):
    cross_layers: Count = 3
    structure: Literal["parallel", "stacked"] = "parallel"


ZOO: dict[str, type[Settings]] = {"dnn": MlpSettings, "deepfm": MlpSettings, "dcnv2": Dcnv2Settings}


def complete_config(name: str, config: dict[str, Any]) -> dict[str, Any]:
    """`model.config`, checked and with its defaults filled in."""
    if name not in ZOO:
        raise InputError(f"model.name is {quoted(name)}, which is not a model. {suggestion(name, ZOO, 'models')}")
    return parse(ZOO[name], config, "model.config").model_dump()
