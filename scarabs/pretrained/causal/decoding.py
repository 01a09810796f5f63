"""The logits of the next tokens of many answers at once. Answers may join and leave between any two passes.

A pass is one row without padding. Each group keeps its own keys and values and attends alone, so its prompt is
computed once, and what it gets does not depend on the other groups.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from scarabs.pretrained.causal.head import has_only_attention, windows_of

_NAME = "within_groups"
_PROMPT = -1  # in place of an answer's number


class Group:
    """A prompt, and `size` answers to it."""

    def __init__(self, prompt: Sequence[int], size: int = 1) -> None:
        self.prompt = list(prompt)
        self.answers: list[list[int]] = [[] for _ in range(size)]
        self.running = list(range(size))  # the numbers of the unfinished answers
        self.cache: Any = None  # the decoder's

    @property
    def length(self) -> int:
        """Of each running answer."""
        return len(self.answers[self.running[0]])

    def extend(self, tokens: Sequence[int], ends: Sequence[bool]) -> None:
        """Gives each running answer its next token, and drops those that it `ends`."""
        for number, token in zip(self.running, tokens, strict=True):
            self.answers[number].append(token)
        self.running = [number for number, has_ended in zip(self.running, ends, strict=True) if not has_ended]
        if not self.running:
            self.cache = None


class _SharedCache:
    """The keys and values of a group's tokens, in the order in which they were read."""

    def __init__(self) -> None:
        self.owners = self.positions = torch.zeros(0, dtype=torch.long)
        self.layers: list[Tensor] = []  # each (1, heads, room for tokens, width of a key and a value)
        self.count = 0  # of the tokens in this pass
        self._masks: dict[int | None, Tensor | None] = {}

    def begin_pass(self, group: Group) -> tuple[list[int], list[int]]:
        """Notes the tokens that are still to be read, and returns them with their positions."""
        if group.length:
            tokens, owners = [group.answers[number][-1] for number in group.running], group.running
            positions = [len(group.prompt) + group.length - 1] * len(tokens)
        else:
            tokens, owners, positions = group.prompt, [_PROMPT] * len(group.prompt), list(range(len(group.prompt)))
        self.owners = torch.cat([self.owners, torch.tensor(owners)])
        self.positions = torch.cat([self.positions, torch.tensor(positions)])
        self.count, self._masks = len(tokens), {}
        return tokens, positions

    def stored(self, layer: int, new: Tensor) -> Tensor:
        """All of a layer's keys and values, with the `new` ones."""
        end = len(self.owners)
        if layer == len(self.layers):
            self.layers.append(new[:, :, :0])
        if end > self.layers[layer].shape[2]:
            self.layers[layer] = nn.functional.pad(self.layers[layer], (0, 0, 0, self.count + max(end // 4, 64)))
        self.layers[layer][:, :, end - self.count : end] = new
        return self.layers[layer][:, :, :end]

    def mask(self, window: int | None, like: Tensor) -> Tensor | None:
        """What is added to the new tokens' scores. `None` for a prompt that needs only the causal mask."""
        if window not in self._masks:
            self._masks[window] = None
            if self.count < len(self.owners) or (window and window < self.count):
                distances = self.positions[-self.count :, None] - self.positions
                is_own = (self.owners == _PROMPT) | (self.owners == self.owners[-self.count :, None])
                sees = is_own & (distances >= 0) & (distances < (window or len(self.owners)))
                self._masks[window] = torch.where(sees, 0, -torch.inf).to(like)
        return self._masks[window]


class _Pass:
    def __init__(self, caches: list[_SharedCache], windows: list[int | None]) -> None:
        self.caches, self.windows, self.layer = caches, windows, 0

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        counts, widths = [cache.count for cache in self.caches], [key.shape[3], value.shape[3]]
        queries = query.to(value.dtype).split(counts, 2)
        pairs = torch.cat([key.to(value.dtype), value], 3).split(counts, 2)
        outputs = []
        for cache, own_query, own_pairs in zip(self.caches, queries, pairs, strict=True):
            keys, values = cache.stored(self.layer, own_pairs).split_with_sizes(widths, 3)
            mask = cache.mask(self.windows[self.layer], value)
            outputs.append(
                nn.functional.scaled_dot_product_attention(
                    own_query, keys, values, mask, is_causal=mask is None, scale=scale, enable_gqa=True
                )
            )
        self.layer += 1
        return torch.cat(outputs, 2).transpose(1, 2).contiguous()


_PASS: ContextVar[_Pass] = ContextVar("pass")


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **keys: Any) -> tuple[Tensor, None]:
    return _PASS.get().attend(query, key, value, keys.get("scaling")), None


AttentionInterface.register(_NAME, _attend)


class Decoder:
    """It changes the model's attention during a pass, so no other thread may use the model meanwhile."""

    def __init__(self, model: Any) -> None:
        self.model, self.config = model, model.config.get_text_config()
        self.shares_passes = self._may_share_passes() and self._passes_trial()

    @torch.no_grad()
    def logits(self, groups: Sequence[Group]) -> list[Tensor]:
        """For each group, (running answers, vocabulary) in fp32. The group must be extended before the next call."""
        found = self._together(groups) if self.shares_passes else list(map(self._alone, groups))
        return [own.float().expand(len(group.running), -1) for group, own in zip(groups, found, strict=True)]

    def _together(self, groups: Sequence[Group]) -> list[Tensor]:
        tokens, positions, places, counts = list[int](), list[int](), list[int](), list[int]()
        for group in groups:
            group.cache = group.cache or _SharedCache()
            own_tokens, own_positions = group.cache.begin_pass(group)
            tokens += own_tokens
            positions += own_positions
            counts.append(len(own_tokens) if group.length else 1)
            places += range(len(tokens) - counts[-1], len(tokens))
        inputs = torch.tensor([[tokens], [positions]], device=self.model.device)
        wanted = torch.tensor(places, device=self.model.device)
        with self._attending(groups):
            output = self.model(input_ids=inputs[0], position_ids=inputs[1], use_cache=False, logits_to_keep=wanted)
        return list(output.logits[0].split(counts))

    @contextmanager
    def _attending(self, groups: Sequence[Group]) -> Iterator[None]:
        own, self.config._attn_implementation = self.config._attn_implementation, _NAME
        token = _PASS.set(_Pass([group.cache for group in groups], windows_of(self.config)))
        try:
            yield
        finally:
            _PASS.reset(token)
            self.config._attn_implementation = own

    def _alone(self, group: Group) -> Tensor:
        """With transformers' own cache, which has a row for each answer."""
        cache, numbers = group.cache or (None, list[int]())
        if cache is None:  # a new group, or a model that returns no cache
            rows = [group.prompt + group.answers[number] for number in group.running[: None if group.length else 1]]
        else:
            rows = [group.answers[number][-1:] for number in group.running]
            if numbers != group.running:
                kept = [numbers.index(number) if number in numbers else 0 for number in group.running]
                cache.reorder_cache(torch.tensor(kept, device=self.model.device))
        inputs = torch.tensor(rows, device=self.model.device)
        output = self.model(input_ids=inputs, cache=cache, use_cache=True, logits_to_keep=1)
        group.cache = getattr(output, "cache", None), group.running[: len(rows)]
        return output.logits[:, -1]

    def _may_share_passes(self) -> bool:
        # These rotary embeddings are scaled by the highest position in a pass, which may be another group's.
        scales_by_pass = any(
            kind in str(getattr(self.config, "rope_parameters", "")) for kind in ("dynamic", "longrope")
        )
        is_plain = self.config._attn_implementation != "eager" and has_only_attention(self.model)
        return is_plain and self.model.is_backend_compatible() and not scales_by_pass

    @torch.no_grad()
    def _passes_trial(self) -> bool:
        """Whether an answer gets the logits that the model's own attention gives it."""
        groups = [Group([3, 4]), Group([5, 6, 7], size=2)]
        whole = torch.tensor([[5, 6, 7, 9]], device=self.model.device)
        own = self.model(input_ids=whole, use_cache=False).logits[0, -1]
        try:
            self._together(groups)
            groups[0].extend([8], [False])
            groups[1].extend([8, 9], [False, False])
            shared = self._together(groups)[1][1]
        except (TypeError, AttributeError, IndexError, RuntimeError):  # it needs its own mask or cache
            return False
        rounding = 1e-3 if own.dtype == torch.float32 else 0.25
        return bool((shared.float() - own.float()).std() <= rounding * own.float().std())
