"""The rates of DeepFM and of a small Llama, beside a plain PyTorch loop over batches that are already on the device.

Both sides have the same sizes, precision, AdamW and clipping. The rows are made up, and the first steps are not timed.
"""

import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from common import BARE, DEVICE, PRECISIONS, arguments, report, train
from made_up import numbered_clicks
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

import scarabs
from scarabs.core.machine import cores
from scarabs.core.plugins import Run
from scarabs.training.hardware import DTYPES, fast_products

EMBEDDING_SIZE, RATE, MAX_GRAD_NORM = 10, 1e-3, 1.0


@dataclass(frozen=True)
class Sizes:
    untimed_steps: int
    table_steps: int
    rows_a_step: int
    ids: list[int]  # of each field
    hidden_units: list[int]
    language_steps: int
    texts_a_step: int
    length: int
    vocabulary: int
    width: int
    layers: int


FULL = Sizes(10, 210, 4096, [50] * 13 + [5000] * 26, [400] * 3, 60, 16, 1024, 32_000, 512, 8)
SMALL = Sizes(1, 4, 64, [5, 20, 20], [8], 4, 2, 16, 50, 64, 1)


class Clock:
    """Waits for the device only at the two steps between which it measures."""

    def __init__(self, first_step: int, last_step: int) -> None:
        self.first_step, self.last_step, self.times = first_step, last_step, list[float]()

    def note(self, step: int) -> None:
        if step in (self.first_step, self.last_step):
            if DEVICE.type == "cuda":
                torch.cuda.synchronize()
            self.times.append(time.perf_counter())

    def steps_a_second(self) -> float:
        return (self.last_step - self.first_step) / (self.times[1] - self.times[0])


@scarabs.register_callback("clock")
class ClockCallback(scarabs.Callback):
    clock: Clock

    def on_step(self, run: Run) -> None:
        self.clock.note(run.step)


def with_scarabs(job: dict[str, Any], precision: str, clock: Clock) -> float:
    ClockCallback.clock = clock
    keys = {"max_steps": clock.last_step, "precision": precision, "callbacks": ["clock"], "schedule": "constant"}
    keys |= {"learning_rate": RATE, "warmup_steps": 0, "weight_decay": 0, "max_grad_norm": MAX_GRAD_NORM}
    train(job | {"train": job["train"] | keys, "cluster": {"workers": 0}})
    return clock.steps_a_second()


def with_pytorch(model: nn.Module, loss_at: Callable[[int], Tensor], precision: str, clock: Clock) -> float:
    model.to(DEVICE).train()
    optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=0, fused=True)
    with fast_products(precision, DEVICE):
        for step in range(clock.last_step):
            with torch.autocast(DEVICE.type, DTYPES.get(precision), enabled=precision in DTYPES):
                loss = loss_at(step)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM)
            optimizer.step()
            optimizer.zero_grad()
            clock.note(step + 1)
    return clock.steps_a_second()


class PlainDeepFM(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.table = nn.Embedding(sum(sizes.ids) + len(sizes.ids), EMBEDDING_SIZE + 1)  # with the first-order weight
        nn.init.normal_(self.table.weight, std=1e-4)
        self.deep, width = nn.Sequential(), len(sizes.ids) * EMBEDDING_SIZE
        for units in sizes.hidden_units:
            self.deep.extend([nn.Linear(width, units), nn.ReLU()])
            width = units
        self.deep.append(nn.Linear(width, 1))

    def forward(self, ids: Tensor) -> Tensor:
        vectors, first_order = self.table(ids).split([EMBEDDING_SIZE, 1], 2)
        pairs = (vectors.sum(1).square() - vectors.square().sum(1)).sum(1) / 2
        return first_order.sum((1, 2)) + pairs + self.deep(vectors.flatten(1))[:, 0]


def deepfm(sizes: Sizes, precision: str) -> tuple[float, float]:
    """Rows a second, of scarabs and of plain PyTorch."""
    fields = {f"C{number}": count for number, count in enumerate(sizes.ids)}
    rows = numbered_clicks(sizes.table_steps * sizes.rows_a_step, fields)
    job = {
        "data": {
            "train": rows,
            "labels": ["label"],
            "valid_fraction": 0,
            "features": dict.fromkeys(fields, "category"),
        },
        "model": {"name": "deepfm", "config": {"embedding_size": EMBEDDING_SIZE, "hidden_units": sizes.hidden_units}},
        "train": BARE | {"batch_size": sizes.rows_a_step},
    }
    ours = with_scarabs(job, precision, Clock(sizes.untimed_steps, sizes.table_steps))

    offsets = np.cumsum([0, *(count + 1 for count in sizes.ids[:-1])])
    ids = torch.tensor(np.stack([rows[name].to_numpy() for name in fields], 1) + offsets, device=DEVICE)
    labels = torch.tensor(rows["label"].to_numpy(), dtype=torch.float32, device=DEVICE)
    batches = list(zip(ids.split(sizes.rows_a_step), labels.split(sizes.rows_a_step), strict=True))
    model = PlainDeepFM(sizes)

    def loss_at(step: int) -> Tensor:
        batch_ids, batch_labels = batches[step]
        return F.binary_cross_entropy_with_logits(model(batch_ids), batch_labels)

    plain = with_pytorch(model, loss_at, precision, Clock(sizes.untimed_steps, sizes.table_steps))
    return ours * sizes.rows_a_step, plain * sizes.rows_a_step


def llama(sizes: Sizes, precision: str) -> tuple[float, float]:
    """Tokens a second, of scarabs and of plain PyTorch."""
    end, shape = sizes.vocabulary - 1, (sizes.language_steps * sizes.texts_a_step, sizes.length)
    tokens = np.random.default_rng(0).integers(end, size=shape)
    tokens[:, -1] = end  # which scarabs adds to each text
    config = LlamaConfig(
        vocab_size=sizes.vocabulary,
        hidden_size=sizes.width,
        intermediate_size=3 * sizes.width,
        num_hidden_layers=sizes.layers,
        num_attention_heads=sizes.width // 64,
        bos_token_id=None,
        eos_token_id=end,
    )
    model = LlamaForCausalLM(config)
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(end)} | {"<end>": end}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    texts = pa.table({"text": [" ".join(f"w{number}" for number in row[:-1]) for row in tokens.tolist()]})
    with tempfile.TemporaryDirectory() as start:
        model.save_pretrained(start)
        PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(start)
        job = {
            "task": "pretrain",
            "data": {"train": texts, "valid_fraction": 0, "max_length": sizes.length},
            "model": {"name": start},
            "train": {"batch_size": sizes.texts_a_step, "micro_batch_size": sizes.texts_a_step},
        }
        ours = with_scarabs(job, precision, Clock(sizes.untimed_steps, sizes.language_steps))

    batches = torch.tensor(tokens, device=DEVICE).split(sizes.texts_a_step)

    def loss_at(step: int) -> Tensor:
        return model(batches[step], labels=batches[step], use_cache=False).loss

    plain = with_pytorch(model, loss_at, precision, Clock(sizes.untimed_steps, sizes.language_steps))
    return ours * batches[0].numel(), plain * batches[0].numel()


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--small", action="store_true", help="a few tiny steps, to try this script without a GPU")
    chosen = SMALL if parser.parse_args().small else FULL
    torch.set_num_threads(cores())
    works = {"DeepFM, rows": deepfm, "Llama, tokens": llama}
    rates = ((title, precision, *work(chosen, precision)) for title, work in works.items() for precision in PRECISIONS)
    report(
        ["A second", "Precision", "scarabs", "Plain PyTorch", "Ratio"],
        ([*names, f"{ours:,.0f}", f"{plain:,.0f}", f"{ours / plain:.2f}"] for *names, ours, plain in rates),
    )
