"""A tokenizer in llama.cpp's terms.

A GGUF file holds no rules for a tokenizer, only the name of those that are built into llama.cpp. So each set of rules
is rebuilt here, and a tokenizer gets the name of the one that treats a probe text as it does.
"""

import json
import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers

from scarabs.core.errors import InputError, listed, quoted
from scarabs.core.settings.tokenizer import FIXED_PIECES, SPACE

BYTE_PIECES = frozenset(FIXED_PIECES[3:])
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Letters of each case, marks, numbers, symbols and white space, from several scripts
_PROBE_CHARACTERS = (
    "abzABZéÉßǅʰяЯλ中あカ한ไกक्\u093fعא\u0301\u200d0189٣²½Ⅷ７.,'’\"-_/\\(<|$+=^~`#@。€😀\t\r\n\x0b\xa0\u3000\x7f"  # noqa: RUF001
)
_PROBE_WORDS = [" ", " ", "  ", "\n", "\r\n", "the", "The", "'s", "'S", "'t", "'re", "'ve", "'m", "'LL", "'d", "2024"]
_PLAIN_TEXT = "Once upon a time"


class Unsupported(Exception):
    """What llama.cpp cannot do, as a clause about the tokenizer."""


@dataclass
class Vocabulary:
    """For byte-level BPE it has `pre` and `merges`, and for SentencePiece's BPE `scores`."""

    tokenizer: Any
    tokens: list[str]
    pre: str = "default"
    merges: list[str] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    adds_bos: bool = False  # whether llama.cpp starts every prompt with that token
    adds_space: bool = False  # whether it puts a space before every stretch of text
    template_prefix: str = ""
    notes: list[str] = field(default_factory=list)  # where its ids differ from transformers'


def read_vocabulary(location: str, tokenizer: Any, rows: int, chat_prompt: str | None) -> Vocabulary:
    """`rows` is the number of the model's embeddings. `chat_prompt` is a sample of a chat model's prompts."""
    backend = tokenizer.backend_tokenizer
    rules = json.loads(backend.to_str())
    try:
        _check_model(rules["model"])
        _check_added_tokens(backend)
        vocabulary = _listed_tokens(tokenizer, rows)
        if rules["model"]["byte_fallback"] and SPACE in rules["model"]["vocab"]:
            _read_sentencepiece(vocabulary, rules["model"], chat_prompt)
        else:
            _read_byte_level(vocabulary, rules)
        _choose_bos(vocabulary, chat_prompt)
    except Unsupported as fault:
        raise InputError(
            f"llama.cpp cannot give the ids that the tokenizer of {location} gives: {fault}. Run the model with "
            "transformers, or train one with a tokenizer of Llama, Qwen or `scarabs tokenizer`."
        ) from None
    return vocabulary


def _ids(backend: Any, text: str) -> list[int]:
    return backend.encode(text, add_special_tokens=False).ids


def _check_model(model: dict[str, Any]) -> None:
    if model["type"] != "BPE":
        raise Unsupported(f"its model is {model['type']}, not BPE")
    for key in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model[key]:
            raise Unsupported(f"its BPE has a {key}")


def _check_added_tokens(backend: Any) -> None:
    for number, token in backend.get_added_tokens_decoder().items():
        if token.lstrip or token.rstrip:
            raise Unsupported(f"the token {quoted(token.content)} removes the spaces beside it (lstrip or rstrip)")
        if number not in _ids(backend, f"x{token.content}x"):
            raise Unsupported(f"the token {quoted(token.content)} is not recognised within a word")


def _listed_tokens(tokenizer: Any, rows: int) -> Vocabulary:
    """One for each row. Models often have more rows than tokens, and some no row for a padding token added later."""
    backend = tokenizer.backend_tokenizer
    names = {number: text for text, number in backend.get_vocab().items()}
    without_row = sorted(number for number in names if number >= rows)
    spare = backend.get_added_tokens_decoder().keys() - {tokenizer.bos_token_id, tokenizer.eos_token_id}
    if not spare.issuperset(without_row):
        raise Unsupported(f"it has {max(names) + 1:,} tokens, and the model has rows for {rows:,}")
    vocabulary = Vocabulary(tokenizer, [names.get(number, f"[PAD{number}]") for number in range(rows)])
    if without_row:
        vocabulary.notes.append(f"Left out, for want of a row in the model: {listed(map(names.get, without_row), 3)}.")
    return vocabulary


def _probe(more_characters: str = "") -> str:
    draw = random.Random(0)
    parts = [*_PROBE_CHARACTERS, *_PROBE_WORDS, *sorted(set(more_characters))]
    runs = (f"a{part * count}b" for part in (" ", "\n", "7", "x", "!") for count in (*range(1, 20), 600))
    return "".join([*runs, *draw.choices(parts, k=20_000)])


# Byte-level BPE


def _pre_tokenizers() -> Iterator[tuple[str, bool, Any]]:
    """llama.cpp's name for each, and whether a word of the vocabulary is then taken whole, without merging."""
    gpt2 = pre_tokenizers.ByteLevel(add_prefix_space=False)

    def with_digits(pattern: str) -> Any:
        split = pre_tokenizers.Split(Regex(_WORDS.replace("DIGITS", pattern)), "isolated")
        return pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])

    yield "gpt-2", False, gpt2
    yield "smollm", False, pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), gpt2])
    yield "qwen2", False, with_digits(r"\p{N}")
    yield "llama-bpe", True, with_digits(r"\p{N}{1,3}")
    yield "smaug-bpe", False, with_digits(r"\p{N}{1,3}")


def _read_byte_level(vocabulary: Vocabulary, rules: dict[str, Any]) -> None:
    backend, model = vocabulary.tokenizer.backend_tokenizer, rules["model"]
    # A character that the rules name is one that they may treat specially.
    probe = _probe(json.dumps([rules["normalizer"], rules["pre_tokenizer"]], ensure_ascii=False))
    normalized = backend.normalizer.normalize_str(probe) if backend.normalizer else probe
    if normalized not in (probe, normalizers.NFC().normalize_str(probe)):
        raise Unsupported("its normalizer changes the text")
    if normalized != probe:  # as Qwen's does. Nearly all text is in that form already.
        vocabulary.notes.append("llama.cpp does not normalize Unicode, so give it text in NFC.")
    if model["unk_token"] and not set(pre_tokenizers.ByteLevel.alphabet()) <= model["vocab"].keys():
        raise Unsupported("it is neither byte-level BPE nor SentencePiece's BPE with byte fallback")

    def words(splitter: Any) -> list[str]:
        return [word for word, _ in splitter.pre_tokenize_str(probe)] if splitter else [probe]

    own = words(backend.pre_tokenizer)
    for name, takes_whole_words, splitter in _pre_tokenizers():
        if takes_whole_words == model["ignore_merges"] and words(splitter) == own:
            vocabulary.pre = name
            # llama.cpp needs a merge, and byte-level text never has this character.
            vocabulary.merges = [" ".join(pair) for pair in model["merges"]] or [f"{SPACE} {SPACE}"]
            return
    raise Unsupported("its pre-tokenizer splits text unlike those of GPT-2, SmolLM, Llama 3 and Qwen 2")


# SentencePiece's BPE


def _read_sentencepiece(vocabulary: Vocabulary, model: dict[str, Any], chat_prompt: str | None) -> None:
    """The scores come from the merges, since a tokenizer.model may be missing, or lack tokens that were added."""
    backend, pieces = vocabulary.tokenizer.backend_tokenizer, model["vocab"]
    if not pieces.keys() >= BYTE_PIECES:
        raise Unsupported("it lacks some of the 256 bytes")
    ranks = {piece: rank for rank, piece in enumerate(dict.fromkeys(map("".join, model["merges"])))}
    vocabulary.scores = [-float(ranks.get(token, len(ranks))) for token in vocabulary.tokens]

    rebuilt = _sentencepiece_like(backend, pieces, ranks)
    added = {token.content for token in backend.get_added_tokens_decoder().values()}
    ordinary = sorted(pieces.keys() - added - BYTE_PIECES)
    random.Random(0).shuffle(ordinary)
    probe = _probe() + "".join(ordinary).replace(SPACE, " ")
    for token in added:
        probe = probe.replace(token, "x")

    def agrees(text: str, adds_space: bool, prefix: str = "") -> bool:
        escape = normalizers.Replace(" ", SPACE)
        rebuilt.normalizer = normalizers.Sequence([normalizers.Prepend(SPACE), escape]) if adds_space else escape
        return _ids(rebuilt, prefix + text) == _ids(backend, text)

    starts_with_space = agrees(_PLAIN_TEXT, adds_space=True)
    if not agrees(probe, starts_with_space):
        raise Unsupported("it normalizes, splits or merges text unlike SentencePiece's BPE")

    # llama.cpp puts a space after every special token and before the text, or nowhere. Many tokenizers, and ours, put
    # one only before the text. So a chat model gets the rule that suits chats, and any other that for plain text.
    vocabulary.adds_space = starts_with_space
    if chat_prompt:
        choices = product(("", " "), (starts_with_space, not starts_with_space))
        found = next(((prefix, adds) for prefix, adds in choices if agrees(chat_prompt, adds, prefix)), None)
        if not found:
            raise Unsupported("it would put other spaces around the special tokens of the chat template")
        vocabulary.template_prefix, vocabulary.adds_space = found
    if vocabulary.adds_space != starts_with_space:
        vocabulary.notes.append("The file is made for chats. Begin a plain prompt with a space.")
    elif not agrees(f"a{vocabulary.tokenizer.eos_token}b", vocabulary.adds_space):
        vocabulary.notes.append("llama.cpp puts a space after a special token within a prompt, unlike transformers.")
    if vocabulary.adds_space and not agrees(f" {_PLAIN_TEXT}", adds_space=True):
        vocabulary.notes.append("llama.cpp puts a space before a prompt that begins with one, unlike transformers.")


def _sentencepiece_like(backend: Any, pieces: dict[str, int], ranks: dict[str, int]) -> Any:
    """llama.cpp joins any two neighbours that spell a piece, the piece with the best score first."""
    by_score = sorted(pieces, key=lambda piece: ranks.get(piece, len(ranks)))
    splits = ((piece[:cut], piece[cut:]) for piece in by_score for cut in range(1, len(piece)))
    merges = [(left, right) for left, right in splits if left in pieces and right in pieces]
    rebuilt = Tokenizer(models.BPE(backend.get_vocab(), merges, byte_fallback=True))
    added = backend.get_added_tokens_decoder().values()
    rebuilt.add_tokens([AddedToken(token.content, normalized=False) for token in added])
    return rebuilt


# What goes into the file


def _choose_bos(vocabulary: Vocabulary, chat_prompt: str | None) -> None:
    """llama.cpp starts chats and plain prompts alike, where transformers leaves a chat's start to its template."""
    tokenizer = vocabulary.tokenizer
    encoding = tokenizer.backend_tokenizer.encode(_PLAIN_TEXT)
    start = encoding.ids[: encoding.special_tokens_mask.index(0)]
    if start not in ([], [tokenizer.bos_token_id]):
        raise Unsupported("it starts a text with other tokens than its bos_token")
    if start and chat_prompt and not chat_prompt.startswith(tokenizer.bos_token):
        vocabulary.notes.append(f"The chat template has no {tokenizer.bos_token}, so begin a plain prompt with it.")
    else:
        vocabulary.adds_bos = bool(start)


def describe_tokenizer(writer: Any, vocabulary: Vocabulary, stops: list[int]) -> None:
    """`stops` has the tokens that end an answer, beside the tokenizer's own end token. The file takes two."""
    tokenizer = vocabulary.tokenizer
    writer.add_tokenizer_model("llama" if vocabulary.scores else "gpt2")
    writer.add_tokenizer_pre(vocabulary.pre)
    writer.add_token_list(vocabulary.tokens)
    writer.add_token_types(_token_types(vocabulary, [tokenizer.eos_token_id, *stops]))
    if vocabulary.scores:
        writer.add_token_scores(vocabulary.scores)
        writer.add_add_space_prefix(vocabulary.adds_space)
    else:
        writer.add_token_merges(vocabulary.merges)
    for role in ("bos", "eos", "unk", "pad"):
        number = getattr(tokenizer, f"{role}_token_id")
        if number is not None and number < len(vocabulary.tokens):
            getattr(writer, f"add_{role}_token_id")(number)
    for add, number in zip((writer.add_eot_token_id, writer.add_eom_token_id), stops, strict=False):
        add(number)
    writer.add_add_bos_token(vocabulary.adds_bos)
    writer.add_add_eos_token(False)  # a prompt is to be continued
    templates = tokenizer.chat_template or {}
    named = {"default": templates} if isinstance(templates, str) else templates
    writer.add_chat_template([{"name": name, "template": _template(vocabulary, text)} for name, text in named.items()])


def _token_types(vocabulary: Vocabulary, stops: list[int]) -> list[int]:
    """llama.cpp prints all but control tokens, even one at which it stops."""
    from gguf import TokenType

    backend = vocabulary.tokenizer.backend_tokenizer
    types = {
        number: TokenType.BYTE if vocabulary.scores and text in BYTE_PIECES else TokenType.NORMAL
        for text, number in backend.get_vocab().items()
    }
    for number, token in backend.get_added_tokens_decoder().items():
        types[number] = TokenType.CONTROL if token.special or number in stops else TokenType.USER_DEFINED
    return [int(types.get(number, TokenType.UNUSED)) for number in range(len(vocabulary.tokens))]


def _template(vocabulary: Vocabulary, source: str) -> str:
    """llama.cpp gives a template only bos_token and eos_token, and makes up a bos_token where there is none."""
    tokens = {name: text for name, text in vocabulary.tokenizer.special_tokens_map.items() if isinstance(text, str)}
    unknown = {name: text for name, text in tokens.items() if name not in ("bos_token", "eos_token")}
    if "bos_token" not in tokens:
        unknown["bos_token"] = ""
    # The line end after a statement is trimmed, and what the template begins with is not.
    start = "".join(f"{{% set {name} = {_literal(text)} %}}\n" for name, text in unknown.items() if name in source)
    if vocabulary.template_prefix:
        start += f"{{% if true %}}{{{{ {_literal(vocabulary.template_prefix)} }}}}{{% endif %}}\n"
    return start + source


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
