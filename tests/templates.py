"""The chat templates that the installed TRL ships, each with a tokenizer that has its markers as tokens."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(file.stem for file in FOLDER.glob("*.jinja") if not file.stem.endswith("_training"))
_MARKER = re.compile(r"<[^<>\s'\"{}]+>|\[/?[A-Z_]+\]")
_BUILT_IN_PARTS = ["<|user|>", "<|system|>", "<|assistant|>"]  # as in `'<|' + role + '|>'`


def source_of(name):
    return (FOLDER / f"{name}.jinja").read_text()


@cache
def tokenizer_for(name):
    """A token for each byte, so that no token straddles the start of an answer."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: at for at, letter in enumerate(letters)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>", *dict.fromkeys([*_MARKER.findall(source_of(name)), *_BUILT_IN_PARTS])])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=source_of(name)
    )


def _user(text):
    return {"role": "user", "content": text}


def _assistant(text, **keys):
    return {"role": "assistant", "content": text, **keys}


def _call(city):
    return {"type": "function", "function": {"name": "weather", "arguments": {"city": city}}}


_CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "HEARD_TOOL", "parameters": _CITY}}]
# A word that starts with SAID must be learnt, and one that starts with HEARD must not.
CONVERSATIONS = {
    "plain": {"messages": [_user("HEARD1"), _assistant("SAID1")]},
    "system": {"messages": [{"role": "developer", "content": "HEARD0"}, _user("HEARD1"), _assistant("SAID1")]},
    "multi-turn": {"messages": [_user("HEARD1"), _assistant("SAID1"), _user("HEARD2"), _assistant("SAID2")]},
    "reasoning": {
        "messages": [
            _user("HEARD1"),
            _assistant("SAID2", reasoning_content="SAID1"),
            _user("HEARD2"),
            _assistant("SAID4", reasoning_content="SAID3"),
        ]
    },
    "inline reasoning": {"messages": [_user("HEARD1"), _assistant("<think>\nSAID1\n</think>\n\nSAID2")]},
    "tools": {
        "messages": [
            _user("HEARD1"),
            _assistant("", tool_calls=[_call("SAID1")]),
            {"role": "tool", "content": "HEARD2"},
            _assistant("SAID2"),
        ],
        "tools": TOOLS,
    },
}
