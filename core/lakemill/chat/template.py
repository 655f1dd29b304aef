"""Rendering a Hugging Face chat template as `transformers` does, and finding where each message ends up in the text."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from os.path import commonprefix
from typing import Any, NamedTuple, NoReturn, Self

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from lakemill.chat.transcript import Message
from lakemill.errors import UsageError

TURN_START, TURN_END = "<|im_start|>", "<|im_end|>"
# For a fitted tokenizer, which gets the two markers above. The format is known as ChatML.
WITH_MARKERS = (
    "{% for message in messages %}{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
# For a pretrained tokenizer without a template. It needs no token but the end token.
WITH_HEADINGS = (
    "{% for message in messages %}{{ '### ' + message['role'] | capitalize + '\\n' + message['content'] }}"
    "{{ eos_token + '\\n' if message['role'] == 'assistant' else '\\n\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '### Assistant\\n' }}{% endif %}"
)

# For a template that prints the date: shards and scores must not change from day to day.
FIXED_DATE = datetime(2024, 7, 26)

_STAND_IN = re.compile("\U0010fffc(\\d+)\U0010fffd")  # for a message's content, between two private characters


class TemplateRefusal(UsageError):
    """A template cannot be compiled, or does not take a conversation. The message is only the cause."""


class Placed(NamedTuple):
    """The characters of the rendered text that come from one message."""

    message: int
    start: int
    stop: int


@dataclass(frozen=True)
class Rendered:
    text: str
    contents: list[Placed]  # in the text's order. A template may leave a message out, or repeat it


class ChatTemplate:
    """`tokens` are the variables, such as `eos_token`. Some templates print the date, which they get from `now`."""

    def __init__(self, source: str, tokens: Mapping[str, str], now: Callable[[], datetime] = datetime.now) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        functions = {"raise_exception": _raise, "strftime_now": lambda pattern: now().strftime(pattern)}
        try:
            self._template = environment.from_string(source, {**tokens, **functions})
        except TemplateError as error:
            raise TemplateRefusal(f"it is not valid Jinja: {error}") from None
        self._frame = lru_cache(64)(self._frame_of)

    @classmethod
    def of(cls, config: Mapping[str, Any], now: Callable[[], datetime] = datetime.now) -> Self | None:
        """Compile the template of a tokenizer_config.json, if it has one."""
        return cls(source, named_tokens(config), now) if (source := template_in(config)) else None

    def render(self, messages: Sequence[Message], *, prompt: bool = False) -> Rendered:
        """With `prompt`, the text ends where the assistant's next answer would begin."""
        text = self._text(messages, prompt)
        contents = _aligned(text, self._frame(tuple(role for role, _ in messages), prompt), messages)
        if contents is None:  # the template rewrites some content, for instance to drop earlier reasoning
            found = (self._difference(text, messages, number, prompt) for number in range(len(messages)))
            contents = sorted(filter(None, found), key=lambda placed: placed.start)
        return Rendered(text, contents)

    def _text(self, messages: Sequence[Message], prompt: bool) -> str:
        turns = [message._asdict() for message in messages]
        try:
            return self._template.render(messages=turns, add_generation_prompt=prompt, tools=None, documents=None)
        except Exception as error:  # a template is a program, and may raise anything
            quotes = any(len(content) > 3 and content in str(error) for _, content in messages)
            raise TemplateRefusal(type(error).__name__ if quotes else str(error)[:300].rstrip(".")) from None

    def _frame_of(self, roles: tuple[str, ...], prompt: bool) -> list[str]:
        """Split what the template makes of these roles into its own text and, between, the messages' numbers."""
        return _STAND_IN.split(self._text([Message(role, _stand_in(n)) for n, role in enumerate(roles)], prompt))

    def _difference(self, text: str, messages: Sequence[Message], number: int, prompt: bool) -> Placed | None:
        """Find the part of the text that changes when one message does."""
        changed = [*messages[:number], Message(messages[number].role, _stand_in(number)), *messages[number + 1 :]]
        before, is_shown, after = self._text(changed, prompt).partition(_stand_in(number))
        start = _shared_start(text, before)
        return Placed(number, start, len(text) - _shared_start(text[start:][::-1], after[::-1])) if is_shown else None


def template_in(config: Mapping[str, Any]) -> str | None:
    """Take the template of a tokenizer_config.json. Of several, that is the one named `default`."""
    found = config.get("chat_template")
    if isinstance(found, list):
        found = {each.get("name"): each.get("template") for each in found if isinstance(each, dict)}
    found = found.get("default") if isinstance(found, dict) else found
    return found if isinstance(found, str) and found else None


def named_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    """Take the special tokens of a tokenizer_config.json, such as `eos_token`."""
    values = {key: value.get("content") if isinstance(value, dict) else value for key, value in config.items()}
    return {key: value for key, value in values.items() if key.endswith("_token") and isinstance(value, str)}


def _aligned(text: str, frame: list[str], messages: Sequence[Message]) -> list[Placed] | None:
    """Match the text to the frame, with each content as it is or trimmed. None if it does not match."""
    placed, position = [], len(frame[0])
    for number, following in zip(map(int, frame[1::2]), frame[2::2], strict=True):
        whole = messages[number].content
        forms = (whole, whole.strip(), whole.lstrip(), whole.rstrip())
        if (content := next((each for each in forms if text.startswith(each + following, position)), None)) is None:
            return None
        placed.append(Placed(number, position, position + len(content)))
        position += len(content) + len(following)
    return placed if position == len(text) and text.startswith(frame[0]) else None


def _stand_in(number: int) -> str:
    return f"\U0010fffc{number}\U0010fffd"


def _shared_start(text: str, other: str) -> int:
    return len(other) if text.startswith(other) else len(commonprefix([text, other]))  # noqa: RUF071 (not paths)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter would escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


class _GenerationTag(Extension):
    """Some templates put `{% generation %}` around the answers. It changes no text."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)
