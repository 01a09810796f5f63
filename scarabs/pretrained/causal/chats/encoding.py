"""Segments of text as tokens. A token to learn is its id, and any other is its id's complement."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from scarabs.pretrained.causal.chats.literal import revealed, spelt_out
from scarabs.pretrained.causal.chats.turns import Segment


def encoded(tokenizer: Any, segments: Sequence[Segment], is_plain: bool) -> np.ndarray:
    """Plain text gets the tokenizer's start token, which a template writes itself.

    The text is tokenized whole, and a token that straddles the start of an answer is part of it.
    """
    text, spans, hidden = "", [], list[int]()
    for segment in segments:
        own, starts = revealed(segment.text)
        hidden += [len(text) + start for start in starts]
        if segment.is_learnt:
            spans.append((len(text), len(text) + len(own)))
        text += own
    is_started = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
    backend = tokenizer.backend_tokenizer
    encoding = backend.encode(text, add_special_tokens=is_plain and not is_started)
    ids, (starts, ends) = encoding.ids, np.array(encoding.offsets).reshape(-1, 2).T
    learnt = np.zeros(len(ids), bool)
    for start, end in spans:
        learnt |= ((ends > start) | ((starts == start) & (starts > 0))) & (starts < end)
    if hidden:
        ids, learnt = _with_text_for_tokens(tokenizer, ids, learnt, np.searchsorted(ends, hidden, "right"))
    tokens = np.array(ids, np.int32)
    return np.where(learnt, tokens, ~tokens)


def _with_text_for_tokens(
    tokenizer: Any, ids: list[int], learnt: np.ndarray, places: np.ndarray
) -> tuple[list[int], np.ndarray]:
    added, runs = tokenizer.added_tokens_decoder, [[token] for token in ids]
    for place in places[places < len(ids)]:
        if ids[place] in added:
            runs[place] = spelt_out(tokenizer.backend_tokenizer, added[ids[place]].content)
    return [token for run in runs for token in run], np.repeat(learnt, list(map(len, runs)))
