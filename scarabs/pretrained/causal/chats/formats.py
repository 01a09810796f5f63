"""Which columns hold a conversation in each format, and a row of any format as messages."""

import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import pyarrow as pa

from scarabs.core.errors import listed, quoted
from scarabs.data.source import BadValue, column_of, python_values
from scarabs.pretrained.causal.chats.messages import (
    REASONING_KEYS,
    BadChat,
    Chat,
    Message,
    messages_in,
    objects_in,
    one_line_end,
)

Layout = dict[str, str]  # the column of each role

# Under these names a prompt is something to answer, and never the start of a text to continue.
INSTRUCTIONS = ("instruction", "question", "query", "input")
VERDICTS = ("label", "kto_tag")  # the columns that say whether an answer is a good one
_CONVERSATIONS = ("messages", "conversations", "conversation")
_PAIRS = (
    ("chosen", "rejected"),
    ("preferred_output", "non_preferred_output"),  # OpenAI
    ("chosen_response", "rejected_response"),
)
# For each use, the layouts in the order in which they are tried.
LAYOUTS: dict[str, list[Layout]] = {
    "sft": [
        *({"messages": name} for name in _CONVERSATIONS),
        *(
            {"prompt": prompt, "completion": answer}
            for prompt in ("instruction", "prompt", *INSTRUCTIONS[1:])
            for answer in ("completion", "output", "response")
        ),
        {"text": "text"},
    ],
    "dpo": [
        asked | {"chosen": chosen, "rejected": rejected}
        for chosen, rejected in _PAIRS
        for asked in [*({"prompt": name} for name in ("prompt", *_CONVERSATIONS[1:], *INSTRUCTIONS, "messages")), {}]
    ],
    "predict": [
        *({"messages": name} for name in _CONVERSATIONS),
        *({"prompt": name} for name in ("prompt", INSTRUCTIONS[0])),
        {"text": "text"},
        *({"prompt": name} for name in INSTRUCTIONS[1:]),
    ],
}
_ANSWERED = [layout for layout in LAYOUTS["sft"] if "text" not in layout]
LAYOUTS["kto"] = [*(layout | {"label": name} for layout in _ANSWERED for name in VERDICTS), *LAYOUTS["dpo"]]
LAYOUTS["grpo"] = [*LAYOUTS["predict"], {"prompt": "problem"}]
LAYOUTS["reward"] = [*LAYOUTS["dpo"], *LAYOUTS["sft"]]  # what a reward model is asked to score
_BESIDE = {
    "input": ("input", "context"),  # Alpaca, Dolly
    "system": ("system", "system_prompt", "system_message"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "options": ("chat_template_kwargs",),
    "media": ("images", "image", "videos", "video", "audios", "audio"),
}
_BESIDE_IN_SFT = {"label": VERDICTS, "reasoning": ("reasoning_content", "reasoning", "thinking")}
# Columns that would be part of an example in some format, by the role that `data.columns` settles them with.
_RIVALS = {
    "prompt": ("prompt", *INSTRUCTIONS, "context", "choices", "options", *_CONVERSATIONS),
    "completion": ("completion", "output", "response", "answer", *_BESIDE_IN_SFT["reasoning"]),
}
_RIVAL = "rival "  # how the role of such a column starts
_SHORT_TEXT = 20  # characters, which may stand in a prompt by chance
_FLAGS = ("on", "off", "true", "false", "yes", "no", "0", "1", "low", "medium", "high")
_ROLES_OF_A_CHAT = {"messages", "input", "system", "history", "tools", "options", "reasoning"}


def layouts_in(columns: Collection[str], use: str, names: Mapping[str, str], ignored: Collection[str]) -> list[Layout]:
    """The ways in which a row with these columns may be read, best first. `names` has the columns that are known."""
    columns = [name for name in columns if name not in ignored]
    roles = {role for layout in LAYOUTS[use] for role in layout}
    own = {role: name for role, name in names.items() if role in roles and name != role and name in columns}
    if use == "predict":
        candidates = [{role: name} for role, name in own.items()] + LAYOUTS[use]
    else:
        candidates = [layout | own for layout in LAYOUTS[use] if layout.keys() >= own.keys()]
    layouts = [one for one in candidates if len(set(one.values()).intersection(columns)) == len(one)]
    if use != "predict":
        # Only messages may leave some rows to a prompt. A text beside either is the same row in some other template.
        others = [one for one in layouts if "completion" in one] if layouts and "messages" in layouts[0] else []
        layouts = layouts[:1] + others[:1]
    layouts = [layout | _beside(layout, columns, use, names) for layout in layouts]
    if use in ("predict", "reward"):
        return layouts
    return [layout | _rivals(layout, columns, use, names) for layout in layouts]


def _rivals(layout: Layout, columns: Collection[str], use: str, names: Mapping[str, str]) -> Layout:
    if "messages" in names or names.get("text", "text") != "text":
        return {}
    roles = [role for role in _RIVALS if role not in names and (use in ("sft", "kto") or role == "prompt")]
    left = [name for role in roles for name in _RIVALS[role] if name in columns and name not in layout.values()]
    return {_RIVAL + name: name for name in left}


def _beside(layout: Layout, columns: Collection[str], use: str, names: Mapping[str, str]) -> Layout:
    wanted = _BESIDE | (_BESIDE_IN_SFT if use == "sft" else {})
    if use == "kto":
        wanted["reasoning"] = _BESIDE_IN_SFT["reasoning"]
    found: Layout = {}
    for role, usual in wanted.items():
        if role == "input" and use == "predict" and "input" not in names and layout.get("prompt") not in INSTRUCTIONS:
            usual = ()  # the model was trained without
        if role in ("input", "history", "reasoning") and "prompt" not in layout:
            continue
        if "text" in layout and use == "sft" and role not in ("label", "media"):
            continue
        for name in (*([names[role]] if role in names else []), *usual):
            if name in columns and name not in layout.values():
                found.setdefault(role, name)
    return found


def all_names(use: str) -> list[str]:
    beside = [name for names in (_BESIDE | _BESIDE_IN_SFT).values() for name in names]
    return list(dict.fromkeys([*(name for layout in LAYOUTS[use] for name in layout.values()), *beside]))


def is_chat_format(layout: Layout) -> bool:
    return bool(_ROLES_OF_A_CHAT.intersection(layout)) or layout.get("prompt") in INSTRUCTIONS


class Row:
    """One row's cells by their roles, with errors that name the row and the user's column."""

    def __init__(self, number: int, layout: Layout, cells: Mapping[str, Any], reader: "Reader") -> None:
        self.number, self.layout, self.cells, self.reader = number, layout, cells, reader

    @contextmanager
    def blame(self, role: str) -> Iterator[None]:
        try:
            yield
        except BadChat as bad:
            raise BadValue(self.number, str(bad), self.layout[role]) from None

    def get(self, role: str) -> Any:
        """Text, messages or other objects; `None` for a role that the row lacks."""
        cell = self.cells.get(role)
        # An instruction may well ask for a chat in JSON.
        answers_instruction = role == "completion" and self.layout.get("prompt") == "instruction"
        is_text = role in ("input", "reasoning") or answers_instruction
        with self.blame(role):
            if not (is_text and isinstance(cell, str)):
                cell = objects_in(cell, of_any_kind=role in ("messages", "tools", "history", "options"))
            if isinstance(cell, bytes):
                raise BadChat("these are bytes. Store the column as text.")
        # A column of sums' answers may well be numbers, and one fraction among them makes floats of all.
        cell = int(cell) if isinstance(cell, float) and cell.is_integer() else cell
        if isinstance(cell, int | float):
            return json.dumps(cell)
        return one_line_end(cell) if isinstance(cell, str) else cell

    def messages(self, role: str, speaker: str | None) -> list[Message]:
        cell = self.get(role)
        if isinstance(cell, dict) and "messages" in cell:  # the `input` of OpenAI's preference format
            cell = objects_in(cell["messages"])
        with self.blame(role):
            return messages_in(cell, speaker, self.reader.ignored, self.reader.unused_keys)

    def asked(self) -> list[Message]:
        """The earlier turns of `history`, and then the prompt with its `input`."""
        prompt, given = self.get("prompt"), self._input()
        if given and not (isinstance(given, str) and isinstance(prompt, str | None)):
            name = self.layout["input"]
            problem = f"{quoted(given)} must be text, beside a prompt in text. Correct it, or set data.ignore=[{name}]."
            raise BadValue(self.number, problem, name)
        if prompt and not isinstance(prompt, str):
            return self._history() + self.messages("prompt", None)
        text = self.prompt_text()
        return self._history() + ([{"role": "user", "content": text}] if text else [])

    def prompt_text(self) -> str:
        if not isinstance(given := self._input(), str):
            self.asked()  # which refuses it
        return "\n\n".join(filter(None, [self.get("prompt"), given]))

    def _input(self) -> Any:
        """Empty where a `prompt` was made from it."""
        given = self.get("input")
        if not _words_of(given):
            return ""
        is_repeated = len(words := _words_of(given)) > _SHORT_TEXT and words in _words_of(self.get("prompt"))
        return "" if is_repeated and self.layout["prompt"] not in INSTRUCTIONS else given

    def reasoning(self) -> str:
        """Some sets have a column of that name to say whether there is any."""
        text = self.get("reasoning")
        return text.strip() if isinstance(text, str) and text.strip().lower() not in _FLAGS else ""

    def is_good(self) -> bool:
        """What its `label` says of its answer."""
        label = self.cells["label"]
        if label is None or not str(label).strip() or not _is_verdict(label):
            problem = f"{quoted(label)} does not say whether the answer is good. Write true or false."
            raise BadValue(self.number, problem, self.layout["label"])
        return not _is_no(label)

    def refuse_lost_parts(self) -> None:
        """Another column may repeat the example, or be the same prompt in some template."""
        if not (rivals := [role for role in self.layout if role.startswith(_RIVAL)]):
            return
        read = "".join(_words_of(self.get(role)) for role in self.layout if role not in rivals)
        prompt = _words_of(self.get("prompt"))
        for role in rivals:
            name, cell = self.layout[role], self.get(role)
            texts = [_words_of(part) for part in (cell if isinstance(cell, list) else [cell])]
            is_rendering = name == "prompt" and bool(prompt) and prompt in "".join(texts)
            if not (is_rendering or all(text in read or text.lower() in _FLAGS for text in texts)):
                used = listed(name for role, name in self.layout.items() if role not in rivals)
                problem = (
                    f"this may be part of the example, which is read from {used} and lacks it. Name the columns to "
                    f"learn from in data.columns, or set data.ignore=[{name}]."
                )
                raise BadValue(self.number, problem, name)

    def _history(self) -> list[Message]:
        history = self.get("history")
        if not history:
            return []
        if not all(isinstance(pair, list) and list(map(type, pair)) == [str, str] for pair in history):
            with self.blame("history"):
                return messages_in(history, None, self.reader.ignored, self.reader.unused_keys)
        return [
            {"role": role, "content": one_line_end(text)}
            for pair in history
            for role, text in zip(("user", "assistant"), pair, strict=True)
        ]

    def chat(self, messages: list[Message], first_learnt: int = 0) -> Chat:
        """With the row's system prompt, tools and options."""
        system = self.get("system")
        if system and (not isinstance(system, str) or system.strip()):
            own = self.messages("system", "system")
            has_one = bool(messages) and messages[0]["role"] in ("system", "developer")
            if not (has_one and messages[0]["content"].strip() == own[0]["content"].strip()):
                messages, first_learnt = own + messages, first_learnt + len(own)
        # Many sets have an empty system message where there is none, and the template has its own for that case.
        if len(messages) > 1 and messages[0]["role"] == "system" and set(messages[0].values()) == {"system", ""}:
            messages, first_learnt = messages[1:], max(first_learnt - 1, 0)
        return Chat(messages, self._tools(), self._options(), first_learnt)

    def _tools(self) -> list[dict[str, Any]] | None:
        role, tools = "tools", self.get("tools")
        if not tools and isinstance(request := self.get("prompt"), dict):
            role, tools = "prompt", objects_in(request.get("tools"), of_any_kind=True)
        if not tools:
            return None
        if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
            problem = f"{quoted(tools)} is not a list of functions. Write it as JSON."
            raise BadValue(self.number, problem, self.layout[role])
        return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]

    def _options(self) -> dict[str, Any]:
        if not isinstance(options := self.get("options") or {}, dict):
            problem = f"{quoted(options)} is not an object. Write it as JSON."
            raise BadValue(self.number, problem, self.layout["options"])
        return options


class Reader:
    """The rows of a table, each in the first layout for which it has cells."""

    def __init__(self, table: pa.Table, use: str, names: Mapping[str, str], ignored: Collection[str] = ()) -> None:
        self.layouts = layouts_in(table.column_names, use, names, ignored) or [LAYOUTS[use][-1]]
        self.use, self.ignored, self.size, self.unused_keys = use, ignored, len(table), set[str]()
        read = {name for layout in self.layouts for name in layout.values()}.intersection(table.column_names)
        self.columns = {name: python_values(column_of(table, name)) for name in read}

    def __iter__(self) -> Iterator[Row]:
        for number in range(self.size):
            cells = {name: column[number] for name, column in self.columns.items()}
            layout = next((one for one in self.layouts if _is_filled(one, cells)), self.layouts[-1])
            row = Row(number, layout, {role: cells.get(name) for role, name in layout.items()}, self)
            self._refuse_other_kinds(row)
            row.refuse_lost_parts()
            yield row

    def _refuse_other_kinds(self, row: Row) -> None:
        if row.cells.get("media") not in (None, "", [], "[]"):
            name = row.layout["media"]
            problem = f"the row has media, and only text is read. Remove the column, or set data.ignore=[{name}]."
            raise BadValue(row.number, problem, name)
        if self.use == "sft" and (name := row.layout.get("label", "")) in self._verdicts and _is_no(row.cells["label"]):
            problem = (
                "this marks the answer as a bad one, and sft would learn it. Remove such rows or use the task kto. If "
                f"the column means something else, set data.ignore=[{name}]."
            )
            raise BadValue(row.number, problem, name)

    @cached_property
    def _verdicts(self) -> set[str]:
        """The columns that hold nothing but yes and no."""
        names = {layout["label"] for layout in self.layouts if "label" in layout}
        return {name for name in names if all(map(_is_verdict, self.columns[name]))}


def _words_of(cell: Any) -> str:
    """Without white space. Of a message, those of its content and its reasoning."""
    if isinstance(cell, dict):
        return _words_of([cell.get(key) for key in ("messages", *REASONING_KEYS, "content", "value", "text")])
    if isinstance(cell, list):
        return "".join(map(_words_of, cell))
    return "" if cell is None else "".join(str(cell).split())


def _is_filled(layout: Layout, cells: Mapping[str, Any]) -> bool:
    main = next(iter(layout.values()))
    return cells.get(main) not in (None, "")


def _is_no(label: Any) -> bool:
    return str(label).strip().lower() in ("false", "no", "bad", "undesirable", "0", "0.0", "-1")


def _is_verdict(label: Any) -> bool:
    is_yes_or_empty = str(label).strip().lower() in ("true", "yes", "good", "desirable", "1", "1.0", "")
    return label is None or _is_no(label) or is_yes_or_empty
