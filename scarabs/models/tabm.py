"""TabM (Gorishniy et al. 2025): several small networks that are trained side by side, each with its own loss.

This is the paper's packed variant, whose members share no weights. Numbers get the periodic embeddings of RealMLP
(Holzmüller et al. 2024), and a linear model of the numbers, the categories and any pairs of ids stands beside the
networks. A gate on each field lets the networks shut out the columns that tell nothing, as trees do.
"""

import math
from collections import Counter
from itertools import pairwise
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn
from transformers import initialization

from scarabs.core.settings.base import Count, Names, NonNegative, Rate
from scarabs.core.zoo.entry import Entry
from scarabs.core.zoo.needs import check_crosses
from scarabs.core.zoo.settings import Embedded, Units, key
from scarabs.models.base import TabularConfig
from scarabs.models.crossing import CrossingModel
from scarabs.models.layers import Layer
from scarabs.models.layers.dropout import ReLUDropout
from scarabs.models.losses import logit_variances


class TabMSettings(Embedded):
    embedding_size: Count = key(8, "The width of each field's vector, in each member")
    members: Count = key(4, "The networks whose outputs are averaged")
    hidden_units: Units = key([128, 128, 128], "The width of each member's hidden layers")
    dropout: Rate = key(0.0, "After each hidden layer")
    frequencies: Count = key(16, "The waves that each number is embedded with")
    penalty: NonNegative | None = key(
        None, "On numbers' open gates and on extreme probabilities. Unset: 1 / the training rows"
    )
    crosses: list[Annotated[Names, Field(min_length=2)]] | None = key(
        None, "Lists of columns to cross. Unset: up to 45 pairs of ids, if the rows show that pairs matter"
    )
    cross_buckets: Count = key(500_000, "The rows that crosses are hashed to")

    def ineffective(self) -> dict[str, str]:
        reasons = {}
        if not self.hidden_units:
            reasons["dropout"] = "it applies to hidden layers, and model.config.hidden_units is empty"
        if self.crosses == []:
            reasons["cross_buckets"] = "model.config.crosses is empty"
        return reasons

    def ineffective_without_numbers(self) -> dict[str, str]:
        return {"frequencies": "no column is read as a number"}


ENTRY = Entry("TabM", "Gorishniy et al. 2025, TabM", TabMSettings, check=check_crosses, is_for_small_tables=True)

# In cycles for a standard deviation of the number. A wave faster than the knee is damped by its frequency, and so is
# learnt the later the finer it is: one table needs a map's detail, and another would only fit noise with it.
LOWEST_FREQUENCY, KNEE_FREQUENCY, HIGHEST_FREQUENCY = 0.1, 0.5, 6.0
# Waves and heads start small, so that a member starts as the linear model and leaves it only as the rows demand.
WAVE_GAIN, HEAD_GAIN = 0.15, 0.1
# The linear model starts fitted, and this slows its steps.
LINEAR_SCALE = 0.3
# A number's buckets and ids would memorise its rows before the smooth waves had learnt anything. This slows them.
BUCKET_SCALE = 0.12
MANY_INPUTS = 512
MANY_IDS = 200  # a column of integers with so many ids is likely made of them, and is not slowed
# Gates must close before the networks have fitted the noise behind them. They are bounded, so one can open again.
GATE_SPEED, MOST_LOG_GATE = 10.0, 3.0
# The linear start has a column for each value of the smallest categories.
FEW_VALUES, MOST_INDICATORS = 64, 512


class MemberLinear(Layer):
    """A linear layer for each member, from (members, batch, inputs) to (members, batch, outputs)."""

    def __init__(self, members: int, inputs: int, outputs: int, gain: float = 1.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(members, inputs, outputs))
        self.bias = nn.Parameter(torch.empty(members * outputs))  # flat, as whatever is not decayed
        self.deviation = gain / math.sqrt(inputs)

    def reset(self) -> None:
        initialization.normal_(self.weight, std=self.deviation)
        initialization.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return torch.baddbmm(self.bias.view(len(self.weight), 1, -1), input, self.weight)


class PeriodicEmbedding(Layer):
    """From (numbers, batch) to (members, numbers, width, batch): a linear map of cos(2π · frequency · x + phase)."""

    def __init__(self, members: int, numbers: int, waves: int, width: int) -> None:
        super().__init__()
        self.shape = members, numbers, waves, 1
        self.frequencies = nn.Parameter(torch.empty(members * numbers * waves))
        self.phases = nn.Parameter(torch.empty(members * numbers * waves))
        self.weight = nn.Parameter(torch.empty(members, numbers, width, waves))

    def reset(self) -> None:
        initialization.copy_(self.frequencies, self._on_the_scale(torch.rand(self.shape)).flatten())
        initialization.uniform_(self.phases, -math.pi, math.pi)
        initialization.normal_(self.weight, std=WAVE_GAIN / math.sqrt(self.weight.shape[-1]))

    def forward(self, numbers: Tensor) -> Tensor:
        rates, phases = 2 * math.pi * self.frequencies.view(self.shape), self.phases.view(self.shape)
        damping = (KNEE_FREQUENCY / self._on_the_scale(numbers.new_tensor(0.5))).clamp(max=1)
        return (self.weight * damping.T) @ torch.addcmul(phases, rates, numbers[:, None]).cos()

    def _on_the_scale(self, offsets: Tensor) -> Tensor:
        """Each wave has an equal part of a logarithmic scale of frequencies. `offsets` are from 0 to 1 within it."""
        waves = self.shape[2]
        places = (torch.arange(waves, device=offsets.device)[:, None] + offsets) / waves
        return LOWEST_FREQUENCY * (HIGHEST_FREQUENCY / LOWEST_FREQUENCY) ** places


class TabM(CrossingModel):
    averages_table = False  # which gained nothing on ordinary tables
    # With smaller vectors, products of categories start on a plateau, where early stopping would end the run.
    embedding_deviation = 0.15
    added_gate_rate = 0.02  # at this model's high rate, they would memorise the rows within an epoch

    def __init__(self, config: TabularConfig) -> None:
        super().__init__(config, width=config.members * config.embedding_size, first_order=True, dense=False)
        members, fields, tables = config.members, self.config.fields, self.config.tables
        config.crosses = config.crosses or []  # unless they are stated, a run chooses them from its rows
        self.add_crosses()
        # The fields whose dense values are a rank and a magnitude, and where each one's magnitude lies.
        self.number_fields, self.magnitudes, self.dense_fields = list[int](), list[int](), list[int]()
        for index, field in enumerate(fields):
            if field.get("dense_size") == 2 and tables[field["tables"][0]].get("role") != "present":
                self.number_fields.append(index)
                self.magnitudes.append(len(self.dense_fields) + 1)
            self.dense_fields += [index] * field.get("dense_size", 0)
        self.dense_size = len(self.dense_fields)
        slowed = [index for index in self.number_fields if tables[fields[index]["tables"][0]]["rows"] < MANY_IDS]
        self.row_scales = [BUCKET_SCALE if index in slowed else 1.0 for index in range(self.fields)]
        self.first_order_scales = [0.0 if field.get("dense_size") else LINEAR_SCALE for field in fields]

        self.gate_logits = nn.Parameter(torch.empty(self.fields))
        self.periodic = None
        if self.number_fields:
            self.periodic = PeriodicEmbedding(members, len(self.magnitudes), config.frequencies, config.embedding_size)
        sizes = [self.fields * config.embedding_size + self.dense_size, *config.hidden_units]
        self.hidden = nn.ModuleList(MemberLinear(members, inputs, outputs) for inputs, outputs in pairwise(sizes))
        self.activation = ReLUDropout(config.dropout)
        self.head = MemberLinear(members, sizes[-1], self.outputs, HEAD_GAIN)
        self.intercept = nn.Parameter(torch.empty(self.outputs))
        self.slopes = nn.Parameter(torch.empty(self.dense_size * self.outputs)) if self.dense_size else None
        self.post_init()

    def hidden_matrices(self) -> list[Tensor]:
        """Not a first layer with many inputs. Muon would learn its weak directions too, and most of those are noise."""
        weights: list[Tensor] = [layer.weight for layer in self.hidden if isinstance(layer, MemberLinear)]
        return weights[1:] if weights and weights[0].shape[1] > MANY_INPUTS else weights

    def gates(self) -> Tensor:
        return (MOST_LOG_GATE * (GATE_SPEED / MOST_LOG_GATE * self.gate_logits).tanh()).exp()

    def run(self, ids: Tensor, values: Tensor | None, with_loss: bool) -> tuple[Tensor, Tensor | None]:
        if self.dense_size and values is None:
            raise ValueError("This model has dense features, so it needs `values` beside `ids`.")
        gates = self.gates()
        vectors, first_order = self.embedding(ids).split([self.width, self.outputs], dim=2)
        hidden = self.member_inputs(vectors, values, gates)
        for layer in self.hidden:
            hidden = self.activation(layer(hidden))
        with torch.autocast(ids.device.type, enabled=False):
            linear = self.with_crosses(self.intercept + gates.new_tensor(self.first_order_scales) @ first_order, ids)
            if self.slopes is not None and values is not None:
                linear = linear + values @ (LINEAR_SCALE * self.slopes.view(self.dense_size, self.outputs))
        logits = self.head(hidden) + linear
        is_penalised = with_loss and self.training and self.config.penalty
        return logits, self.penalties(logits, gates) if is_penalised else None

    def penalties(self, logits: Tensor, gates: Tensor) -> Tensor:
        """(batch, labels). Where a few rows can be parted without error, logits would otherwise grow without end."""
        moved = logits.float() - logits.new_tensor(self.config.initial_logit, dtype=torch.float32)
        # Only numbers pay. A category's gate would close before the networks had found its products with others.
        of_gates = gates[self.number_fields].sum() / len(self.targets)
        return self.config.penalty * (logit_variances(moved, self.targets).mean(0) + of_gates)

    def member_inputs(self, vectors: Tensor, values: Tensor | None, gates: Tensor) -> Tensor:
        """(members, batch, inputs). They are built with the batch last, where the products for numbers are fastest."""
        members = self.config.members
        numbers = vectors.new_tensor(self.number_fields, dtype=torch.long)
        scales = gates * gates.new_tensor(self.row_scales)
        vectors = (vectors * scales[:, None]).unflatten(2, (members, -1)).permute(2, 1, 3, 0).contiguous()
        if values is None or not self.dense_size:
            return vectors.flatten(1, 2).mT
        columns = values.T.contiguous()
        if self.periodic is not None:
            waves = self.periodic(columns[self.magnitudes]) * gates[numbers, None, None]
            vectors = vectors.index_add(1, numbers, waves.to(vectors.dtype))
        columns = columns * gates[self.dense_fields, None]
        return torch.cat([vectors.flatten(1, 2), columns.expand(members, -1, -1)], 1).mT

    def small_categories(self) -> list[tuple[int, range]]:
        """Each one's place among a row's ids, and its rows of the table. No other field has those."""
        fields, starts = self.config.fields, self.embedding.starts
        users = Counter(table for field in fields for table in field["tables"])
        found = [
            (slot, range(starts[field["tables"][0]], starts[field["tables"][0] + 1]))
            for slot, field in zip(self.embedding.slots, fields, strict=False)
            if "length" not in field and "dense_size" not in field and users[field["tables"][0]] == 1
        ]
        chosen, room = [], MOST_INDICATORS
        for slot, rows in sorted(found, key=lambda one: len(one[1])):
            if len(rows) <= min(FEW_VALUES, room):
                chosen.append((slot, rows))
                room -= len(rows)
        return chosen

    def indicators(self, ids: Tensor) -> Tensor:
        """The small categories, one-hot."""
        columns = [F.one_hot(ids[:, slot].long(), len(rows)) for slot, rows in self.small_categories()]
        return torch.cat([ids[:, :0], *columns], 1).float()

    @torch.no_grad()
    def start_from(self, slopes: Tensor, intercept: Tensor) -> None:
        """Take a fitted linear model, whose slopes are those of the dense values and then of the `indicators`."""
        of_values, of_indicators = slopes.float().div(LINEAR_SCALE).tensor_split([self.dense_size])
        if self.slopes is not None:
            self.slopes.copy_(of_values.flatten())
        rows = torch.tensor([row for _, own in self.small_categories() for row in own], dtype=torch.long)
        self.embedding.table.start_last_columns(rows, of_indicators)
        self.intercept.copy_(intercept)

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if module is self:
            initialization.zeros_(self.gate_logits)
            initialization.copy_(self.intercept, torch.tensor(self.config.initial_logit).expand(self.outputs))
            if self.slopes is not None:
                initialization.zeros_(self.slopes)
