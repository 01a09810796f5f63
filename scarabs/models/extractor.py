"""Entities and the relations between them, from any encoder's states.

Every span is scored for every type and every pair of entities for every predicate, so both may overlap. The features
follow SpERT (Eberts and Ulges 2020): a span's ends, inside and width, and what lies between two spans.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu
from transformers import AutoConfig, AutoModel, PreTrainedConfig, PreTrainedModel, initialization
from transformers.utils import ModelOutput

from scarabs.core.errors import check_version
from scarabs.data.labels import LONGEST_ENTITY

FORMAT_VERSION = 1
MOST_ENTITIES = 64  # in a window
_DISTANCES = 10


class SpanExtractorConfig(PreTrainedConfig):
    model_type = "scarabs_extractor"
    sub_configs: ClassVar[dict[str, Any]] = {"text_config": AutoConfig}
    text_config: Any = None
    entity_types: list[str] | None = None
    predicates: list[str] | None = None
    longest_entity: int = 16
    span_size: int = 256

    def __post_init__(self, **keys: Any) -> None:
        check_version(keys.setdefault("format_version", FORMAT_VERSION), FORMAT_VERSION, "The model's config.json")
        if isinstance(self.text_config, dict):
            self.text_config = AutoConfig.for_model(**self.text_config)
        super().__post_init__(**keys)


@dataclass
class Extracted(ModelOutput):
    entity_logits: Tensor | None = None  # (batch, first token, tokens after it, type)
    is_span: Tensor | None = None  # which of those lie within the text
    spans: Tensor | None = None  # (batch, entities, 2): first and last tokens, or -1
    relation_logits: Tensor | None = None  # (batch, subject, object, predicate)


class SpanHead(nn.Module):
    def __init__(self, config: SpanExtractorConfig) -> None:
        super().__init__()
        size, types = config.span_size, len(config.entity_types or ())
        self.tokens = nn.Linear(config.text_config.hidden_size, 4 * size)
        self.widths, self.distances = nn.Embedding(LONGEST_ENTITY, size), nn.Embedding(2 * _DISTANCES, size)
        self.types, self.sides = nn.Linear(size, types), nn.Linear(size + types, 2 * size)
        self.predicates = nn.Linear(size, len(config.predicates or ()) or 1)

    def forward(self, states: Tensor, is_text: Tensor, longest: int, spans: Tensor | None) -> Extracted:
        starts, ends, inside, between = self.tokens(states).float().chunk(4, -1)
        length, device = states.shape[1], states.device
        first, more = torch.arange(length, device=device)[:, None], torch.arange(min(longest, length), device=device)
        last = (first + more).clamp(max=length - 1)
        sums = _running_sums(inside)
        means = (sums[:, last + 1] - sums[:, :-1, None]) / (more[:, None] + 1)
        features = gelu(starts[:, :, None] + ends[:, last] + means + self.widths(more))
        logits = self.types(features).float()
        is_span = is_text[:, :, None] & is_text[:, last] & (first + more < length)
        spans = _likeliest(logits, is_span) if spans is None else spans

        rows, (first, last) = torch.arange(len(spans), device=device)[:, None], spans.clamp(min=0).unbind(-1)
        chosen = torch.cat(
            [features[rows, first, last - first], logits[rows, first, last - first].detach().sigmoid()], -1
        )
        subjects, objects = self.sides(chosen).chunk(2, -1)
        left = torch.minimum(last[:, :, None], last[:, None]) + 1
        right = torch.maximum(first[:, :, None], first[:, None]).maximum(left)
        sums, gaps = _running_sums(between), right - left
        context = (sums[rows[:, None], right] - sums[rows[:, None], left]) / gaps.clamp(min=1)[..., None]
        steps = (1.5 * (gaps + 1).log2()).long().clamp(max=_DISTANCES - 1)
        distances = self.distances(steps + _DISTANCES * (first[:, :, None] > first[:, None]))
        pairs = gelu(subjects[:, :, None] + objects[:, None] + context + distances)
        return Extracted(logits, is_span, spans, self.predicates(pairs).float())


def _running_sums(values: Tensor) -> Tensor:
    return nn.functional.pad(values.cumsum(1), (0, 0, 1, 0))


def _likeliest(logits: Tensor, is_span: Tensor) -> Tensor:
    scores = logits.amax(-1).masked_fill(~is_span, -torch.inf).flatten(1)
    best, places = scores.topk(min(max(int((scores > 0).sum(1).max()), 1), MOST_ENTITIES))
    first = places // logits.shape[2]
    return torch.stack([first, first + places % logits.shape[2]], -1).masked_fill((best <= 0)[..., None], -1)


class SpanExtractor(PreTrainedModel):
    config_class = SpanExtractorConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = _supports_sdpa = True
    config: Any

    def __init__(self, config: SpanExtractorConfig, encoder: nn.Module | None = None) -> None:
        super().__init__(config)
        self.span_head = SpanHead(config)
        if encoder is None:
            self.model = AutoModel.from_config(config.text_config)
        self.post_init()
        if encoder is not None:  # only now, so that it keeps its weights
            self.model = encoder

    @classmethod
    def around(cls, model: Any, entity_types: list[str], predicates: list[str], longest_entity: int) -> Self:
        """A new head on an encoder. An extractor keeps its own if that has the same types and predicates."""
        if isinstance(model, cls):
            if (model.config.entity_types, model.config.predicates) == (entity_types, predicates):
                model.config.longest_entity = longest_entity
                return model
            model = model.model
        keys = {"entity_types": entity_types, "predicates": predicates, "longest_entity": longest_entity}
        return cls(SpanExtractorConfig(text_config=model.config.to_dict(), **keys), model)._sharing_config()

    def _sharing_config(self) -> Self:
        self.config.text_config = self.model.config  # so that a vocabulary that grows is saved as grown
        self.config.text_config.name_or_path = ""
        return self

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        is_text: Tensor | None = None,
        spans: Tensor | None = None,
        **keys: Any,
    ) -> Extracted:
        """Relations are scored between `spans`, or without them between the entities that the model finds."""
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        states = self.model(input_ids=input_ids, attention_mask=mask, **keys)[0]
        return self.span_head(states, (mask if is_text is None else is_text).bool(), self.config.longest_entity, spans)

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, SpanHead):  # few spans are entities, and few pairs related
            initialization.constant_(module.types.bias, -6.0)
            initialization.constant_(module.predicates.bias, -3.0)
