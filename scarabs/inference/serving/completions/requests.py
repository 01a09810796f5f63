"""The bodies of OpenAI's requests. Each field is honoured, has no bearing on the answer, or is refused."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from scarabs.core.errors import quoted, suggestion
from scarabs.inference.serving.parsing import MOST_ROW_LETTERS, Refusal, object_in

CHAT, TEXT, MODELS = "/v1/chat/completions", "/v1/completions", "/v1/models"
MOST_ANSWERS = 64  # to one request, over all its prompts
_MOST_MESSAGES = 2048
# They concern OpenAI's billing, monitoring and caches.
_WITHOUT_BEARING = (
    "user",
    "metadata",
    "safety_identifier",
    "service_tier",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_retention",
    "prompt_cache_options",
)


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _prompts(value: Any) -> Any:
    are_tokens = isinstance(value, list) and bool(value) and isinstance(value[0], int)
    return [value] if are_tokens else _listed(value)


Count = Annotated[int, Field(ge=1)]
Share = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Stops = Annotated[list[Annotated[str, Field(max_length=1000)]], Field(max_length=16), BeforeValidator(_listed)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, defer_build=True)


class _StreamOptions(_Strict):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class _Request(_Strict):
    form: ClassVar[str]
    # OpenAI's fields that are not supported, each with the values that ask for nothing.
    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]]

    model: str = ""  # a server has one, and its answers name it
    max_tokens: Count | None = None
    n: Annotated[Count, Field(le=MOST_ANSWERS)] = 1
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Share | None = None
    seed: int | None = None
    stop: Stops = []
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]] = {}
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions.model_construct()
    # These are not OpenAI's, but other servers take them too.
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Share | None = None
    repetition_penalty: Annotated[float, Field(ge=1e-3, le=1e3)] | None = None

    @classmethod
    def of(cls, body: bytes) -> Self:
        given = {key: value for key, value in _fields_in(body, cls.form).items() if value is not None}
        for key in _WITHOUT_BEARING:
            given.pop(key, None)
        for key, harmless in cls.unsupported.items():
            if key in given and json.dumps(value := given.pop(key)) not in map(json.dumps, harmless):
                message = f"This server does not support {key}={quoted(value)}. Remove it."
                raise Refusal(400, message, key, "unsupported_parameter")
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise cls._explained(error) from None

    @classmethod
    def _explained(cls, error: ValidationError) -> Refusal:
        problem = error.errors()[0]
        key, *within = map(str, problem["loc"])
        if problem["type"] == "missing":
            return Refusal(400, f"The body needs {quoted('.'.join([key, *within]))}. {cls.form}", key)
        if key not in cls.model_fields:
            hint = suggestion(key[:200], cls.model_fields, "keys")
            return Refusal(400, f"Unknown key {quoted(key)}. {hint}", key[:200], "unknown_parameter")
        where = quoted(key if key == "prompt" else ".".join([key, *within]))
        return Refusal(400, f"{where} cannot be {quoted(problem['input'])}. {problem['msg']}.", key, "invalid_value")


class _Function(BaseModel):
    name: str
    strict: Literal[False] | None = None  # nothing holds the model to a schema


class _Tool(BaseModel):
    type: Literal["function"]
    function: _Function


def _checked_tool(tool: Any) -> Any:
    """The template gets it as it was sent, with its keys in their order."""
    _Tool.model_validate(tool)
    return tool


class ChatRequest(_Request):
    form = 'Send {"messages": [{"role": "user", "content": "Hello"}]}.'
    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "logprobs": (False,),
        "top_logprobs": (0,),
        "response_format": ({"type": "text"},),
        "modalities": (["text"],),
        "store": (False,),
        "verbosity": ("medium",),
        "functions": ([],),
        "function_call": ("none",),
        **dict.fromkeys(("audio", "moderation", "reasoning_effort", "web_search_options"), ()),
    }

    messages: Annotated[list[dict[str, Any]], Field(min_length=1, max_length=_MOST_MESSAGES)]
    max_completion_tokens: Count | None = None
    tools: list[Annotated[dict[str, Any], BeforeValidator(_checked_tool)]] = []
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}


class TextRequest(_Request):
    form = 'Send {"prompt": "Once upon a time"}.'
    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {"logprobs": (False,), "best_of": (1,), "suffix": ("",)}

    prompt: Annotated[list[str | list[int]], Field(min_length=1, max_length=MOST_ANSWERS), BeforeValidator(_prompts)]
    echo: bool = False


def _fields_in(body: bytes, form: str) -> dict[str, Any]:
    try:
        fields = object_in(body, form)
        text = json.dumps(fields, ensure_ascii=False)
        text.encode()
    except UnicodeError:
        raise Refusal(400, "The body has half of an escaped pair, which is no character. Correct it.") from None
    except Refusal as refusal:
        raise Refusal(413 if refusal.status == 413 else 400, str(refusal)) from None
    if len(text) > MOST_ROW_LETTERS:
        raise Refusal(413, f"The request has over {MOST_ROW_LETTERS:,} characters. Shorten it.")
    return fields
