"""A request as the tokens of its prompts and the way to answer them, within the server's limits."""

import re
from typing import Any

from scarabs.core.errors import InputError, quoted
from scarabs.core.job import Generation
from scarabs.inference.serving.completions.batch import MOST_TOKENS, Completion, Prompt
from scarabs.inference.serving.completions.choices import Choice, Tools
from scarabs.inference.serving.completions.requests import CHAT, MOST_ANSWERS, ChatRequest, TextRequest
from scarabs.inference.serving.parsing import Refusal
from scarabs.pretrained.causal.chats.calls import CallFormat
from scarabs.pretrained.causal.chats.messages import BadChat, Chat, Message, messages_in, one_line_end
from scarabs.pretrained.causal.choosing import Chooser, Penalties
from scarabs.pretrained.causal.generation import AnswerText, search_keys
from scarabs.pretrained.causal.prompts import Prompter

Request = ChatRequest | TextRequest
_SEED_STEP = 0x9E3779B9  # between a request's answers, so that the next seed does not repeat them
_ADVICE_FOR_JOBS = re.compile(r"(?<=\.) [^.]*\b(data\.ignore|model\.chat_template).*")


class RequestReader:
    def __init__(self, prompter: Prompter, model: Any, max_length: int | None) -> None:
        if max_length and prompter.limit and max_length > prompter.limit:
            raise InputError(
                f"--max-length is {max_length:,}, but the model takes {prompter.limit:,} tokens. Lower it."
            )
        self.prompter, self.max_length = prompter, max_length or min(prompter.limit or MOST_TOKENS, MOST_TOKENS)
        # The model's own thread replaces its generation_config while it answers /predict.
        self.own_settings, self.stops, self.device = model.generation_config, prompter.stops(model), model.device
        self.vocabulary = model.config.get_text_config().vocab_size
        self.call_format = CallFormat.of(prompter.writer)

    def read(self, route: str, body: bytes) -> tuple[Request, Completion]:
        request: Request
        if route == CHAT:
            request = ChatRequest.of(body)
            tools = self._tools(request)
            prompts = [self._chat_tokens(request, request.tools if tools else None)]
        else:
            request, tools = TextRequest.of(body), None
            if len(request.prompt) * request.n > MOST_ANSWERS:
                raise Refusal(400, f"A request may ask for {MOST_ANSWERS} answers. Send several.", "n")
            prompts = [self._text_tokens(prompt) for prompt in request.prompt]
        settings = self._settings(request)
        search, penalties = self._search(settings), self._penalties(request)
        completion = Completion()
        for number, tokens in enumerate(prompts):
            room, choices = self._room(request, len(tokens)), []
            for at in range(request.n):
                seed = None if settings.seed is None else settings.seed + at * _SEED_STEP
                chooser = Chooser(search, penalties, tokens, self.stops, seed, self.device)
                text = AnswerText(self.prompter.tokenizer, tokens)
                choices.append(Choice(number * request.n + at, chooser, text, room, self.stops, request.stop, tools))
            completion.prompts.append(Prompt(tokens, choices, completion, self._echo(request, number)))
        return request, completion

    # Prompts

    def _chat_tokens(self, request: ChatRequest, tools: list[dict[str, Any]] | None) -> list[int]:
        for number, message in enumerate(request.messages, 1):
            if not isinstance(message.get("content"), list):
                continue
            for part in message["content"]:
                if isinstance(part, dict) and part.get("type") not in ("text", "refusal"):
                    problem = f"Message {number} has a part of the type {quoted(part.get('type'))}. Send only text."
                    raise Refusal(400, problem, "messages")
        try:
            messages = messages_in(request.messages, None, (), set())
        except BadChat as bad:
            raise _refusal_of(bad) from None
        if messages[-1]["role"] == "assistant":
            raise Refusal(400, "The last message is the assistant's, so nothing asks for an answer.", "messages")
        if len(messages) > 1 and messages[0] == {"role": "system", "content": ""}:  # as `predict` reads it
            messages.pop(0)
        return self._templated(messages, tools, request.chat_template_kwargs)

    def _templated(self, messages: list[Message], tools: Any, options: dict[str, Any]) -> list[int]:
        if not self.prompter.tokenizer.chat_template:
            raise Refusal(400, "This model has no chat template. Send its text to /v1/completions.", "messages")
        try:
            text = self.prompter.writer.prompt(Chat(messages, tools, options), self.prompter.thinks)
        except BadChat as bad:
            raise _refusal_of(bad) from None
        return self.prompter.tokens_of(text, is_plain=False)

    def _text_tokens(self, prompt: str | list[int]) -> list[int]:
        if not isinstance(prompt, str):
            self._check_tokens(prompt, "prompt")
            return prompt or self._text_tokens("")
        if self.prompter.settings.chat:
            return self._templated([{"role": "user", "content": one_line_end(prompt)}], None, {})
        return self.prompter.tokens_of(one_line_end(prompt), is_plain=True)

    def _echo(self, request: Request, number: int) -> str:
        if not (isinstance(request, TextRequest) and request.echo):
            return ""
        prompt = request.prompt[number]
        return prompt if isinstance(prompt, str) else self.prompter.tokenizer.backend_tokenizer.decode(prompt, False)

    def _check_tokens(self, tokens: list[int], key: str) -> None:
        if odd := [token for token in tokens if not 0 <= token < self.vocabulary]:
            problem = f"{key} has the token {quoted(odd[0])}, and the model's are 0 to {self.vocabulary - 1:,}."
            raise Refusal(400, problem, key)

    def _room(self, request: Request, length: int) -> int:
        """The most tokens of each answer to a prompt of this length. What the request states is granted or refused."""
        key, stated = "prompt", request.max_tokens
        if isinstance(request, ChatRequest):
            key, stated = "messages", request.max_completion_tokens or stated
            if request.max_tokens not in (None, stated):
                raise Refusal(400, "max_tokens and max_completion_tokens differ. Send one.", "max_tokens")
        left = self.max_length - length
        if left < (stated or 1):
            asked = f"and {quoted(stated)} more are asked for" if stated else "which leaves none for the answer"
            fix = f"Shorten it, or ask for {left:,} at most" if left > 0 else "Shorten it"
            problem = f"The maximum context length is {self.max_length:,} tokens. The prompt has {length:,}, {asked}."
            raise Refusal(400, f"{problem} {fix}.", key, "context_length_exceeded")
        room, most = stated or min(self.prompter.settings.max_new_tokens, left), max(MOST_TOKENS, self.max_length)
        if length + request.n * room > most:
            raise Refusal(400, f"A prompt and its answers may have {most:,} tokens. Lower n or max_tokens.", "n")
        return room

    # Settings

    def _settings(self, request: Request) -> Generation:
        """The request's, laid over the server's."""
        stated = request.model_dump(include=set(Generation.model_fields), exclude_none=True)
        if request.top_k == -1:  # other servers' word for no limit
            stated["top_k"] = 0
        if request.top_p == 0:  # only the likeliest token is left
            stated["temperature"] = 0
        return self.prompter.settings.model_copy(update=stated)

    def _search(self, settings: Generation) -> dict[str, Any]:
        if (search := search_keys(self.own_settings, settings)).get("num_beams", 1) > 1:
            problem = "This model's settings ask for a beam search, which only /predict does. Send temperature=0."
            raise Refusal(400, problem, "temperature")
        return search

    def _penalties(self, request: Request) -> Penalties:
        bias = {int(token): value for token, value in request.logit_bias.items()}
        self._check_tokens(list(bias), "logit_bias")
        return Penalties(request.presence_penalty, request.frequency_penalty, bias)

    def _tools(self, request: ChatRequest) -> Tools | None:
        if not request.tools or request.tool_choice == "none":
            return None
        if not self.call_format:
            problem = "This model's chat template does not show tools, or writes calls otherwise than as JSON."
            raise Refusal(400, f"{problem} Remove tools.", "tools", "unsupported_parameter")
        names = [tool["function"]["name"] for tool in request.tools]
        return Tools(self.call_format, names, request.parallel_tool_calls)


def _refusal_of(bad: BadChat) -> Refusal:
    problem = _ADVICE_FOR_JOBS.sub("", str(bad))
    return Refusal(400, problem[0].upper() + problem[1:], "messages")
