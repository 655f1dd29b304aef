"""Reading a row as a conversation, in whichever of the usual shapes it is. No error quotes what was said."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Self

from lakemill.chat.transcript import ASSISTANT, SYSTEM, USER, Message
from lakemill_etl.readers.comparing import Number

SHAPES = "messages, conversations, instruction with output, or prompt with response"

_ROLES = {
    **dict.fromkeys(("system", "developer"), SYSTEM),
    **dict.fromkeys(("user", "human"), USER),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model"), ASSISTANT),
}
_ROLE_SHOWN = 20  # characters; a longer value is more likely a message


class NoConversation(Exception):
    """A row that cannot be learned from. Its arguments are a reject's reason and detail."""


@dataclass(frozen=True)
class ChatFields:
    """The names that each part of a row may have. The first that holds something counts."""

    lists: tuple[str, ...] = ("messages", "conversations", "conversation")
    history: tuple[str, ...] = ("history",)  # Alpaca's earlier turns, as pairs
    prompts: tuple[str, ...] = ("instruction", "prompt", "question")
    inputs: tuple[str, ...] = ("input", "context")  # what an instruction is about
    responses: tuple[str, ...] = ("output", "response", "completion", "answer")

    @classmethod
    def named(cls, text_field: str | tuple[str, ...]) -> Self:
        """Take a source's `text_field`: a list of messages, or a prompt and a response."""
        if isinstance(text_field, str):
            return cls() if text_field == "text" else cls((text_field,), (), (), (), ())
        return cls((), (), text_field[:1], (), text_field[1:])

    @property
    def fields(self) -> tuple[str, ...]:
        return (SYSTEM, *self.lists, *self.history, *self.prompts, *self.inputs, *self.responses)

    def messages_of(self, row: Mapping[str, Any]) -> list[Message] | None:
        """Read the values that a row has of `fields`. None if it has no shape at all; NoConversation for a bad one."""
        if (listed := _first(row, self.lists)) is not None:
            messages = list(_listed(listed))
        elif any(name in row for name in (*self.prompts, *self.inputs)) and self._has_pair(row):
            messages = [*_history(_first(row, self.history)), *self._exchange(row)]
        elif any(name in row for name in self.lists):
            raise NoConversation("no_answer", "the conversation has no messages")
        else:
            return None
        if (system := _first(row, (SYSTEM,))) is not None and all(role != SYSTEM for role, _ in messages):
            messages.insert(0, Message(SYSTEM, _text(system, "the system prompt")))
        return _checked([each for each in messages if each.role != SYSTEM or each.content.strip()])

    def _has_pair(self, row: Mapping[str, Any]) -> bool:
        """A prompt alone lacks its answer. An `input` alone could be anything."""
        return any(name in row for name in (*self.prompts, *self.responses))

    def _exchange(self, row: Mapping[str, Any]) -> Iterator[Message]:
        prompt, about, response = (_first(row, names) for names in (self.prompts, self.inputs, self.responses))
        if _holds_messages(prompt):
            yield from _listed(prompt)
        else:
            parts = (_text(part, "the prompt") for part in (prompt, about) if part is not None)
            yield Message(USER, "\n\n".join(part for part in parts if part.strip()))
        if _holds_messages(response):
            yield from _listed(response)
        elif response is not None:
            yield Message(ASSISTANT, _text(response, "the response"))


def _first(row: Mapping[str, Any], names: tuple[str, ...]) -> Any:
    return next((row[name] for name in names if row.get(name) not in (None, "", b"", [])), None)


def _holds_messages(value: Any) -> bool:
    return isinstance(value, list) and isinstance(value[0], dict) and "type" not in value[0]


def _as_list(value: Any, what: str) -> list[Any]:
    if type(value) in (str, bytes):  # a cell, or a column of JSON
        try:
            value = json.loads(value, strict=False, parse_int=Number, parse_float=Number)
        except (ValueError, RecursionError):
            raise NoConversation("malformed", f"the {what} are text, and no JSON list") from None
    if not isinstance(value, list):
        raise NoConversation("malformed", f"the {what} are not a list")
    return value


def _listed(value: Any) -> Iterator[Message]:
    for number, written in enumerate(_as_list(value, "messages"), 1):
        if not isinstance(written, dict):
            raise NoConversation("malformed", f"message {number} is not an object with a role and a content")
        message = {str(name).strip().casefold(): item for name, item in written.items() if item is not None}
        name = message.get("role", message.get("from"))
        role = _ROLES.get(name.strip().casefold()) if isinstance(name, str) else None
        if role is None:
            shown = f"the role {name!a}" if isinstance(name, str) and len(name) <= _ROLE_SHOWN else "no known role"
            raise NoConversation("unknown_role", f"message {number} has {shown}; use system, user or assistant")
        if message.get("tool_calls") or message.get("function_call") or str(message.get("weight")) in ("0", "0.0"):
            raise NoConversation("unsupported", f"message {number} calls a tool, or has a weight of 0")
        yield Message(role, _text(message.get("content", message.get("value", "")), f"message {number}"))


def _history(value: Any) -> Iterator[Message]:
    for pair in [] if value is None else _as_list(value, "turns of the history"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise NoConversation("malformed", "the history is not a list of pairs, each a prompt and a response")
        yield from (
            Message(role, _text(text, "the history")) for role, text in zip((USER, ASSISTANT), pair, strict=True)
        )


def _text(value: Any, what: str) -> str:
    if isinstance(value, list) and all(isinstance(part, dict) for part in value):  # OpenAI's content parts
        if not all(part.get("type") == "text" and isinstance(part.get("text"), str) for part in value):
            raise NoConversation("unsupported", f"{what} has a part that is not text")
        return "".join(part["text"] for part in value)
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise NoConversation("undecodable", f"{what} is not valid UTF-8") from None
    if type(value) not in (str, Number, int, float, Decimal):
        raise NoConversation("not_a_string", f"{what} is not text")
    return str(value)


def _checked(messages: list[Message]) -> list[Message]:
    if not any(role == ASSISTANT and content.strip() for role, content in messages):
        raise NoConversation("no_answer", "the assistant says nothing")
    if blank := next((role for role, content in messages if not content.strip()), None):
        raise NoConversation("empty_text", f"a turn of the {blank} is empty or blank")
    return messages
