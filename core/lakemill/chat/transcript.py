"""A conversation as the tables hold it: one text, so that whatever hashes, searches or redacts a document serves.

Each turn is the character U+001E, the role, a line feed and the content, in which any U+001E is doubled. This is a
stored format, and a conversation's doc_id is the hash of it.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

SYSTEM, USER, ASSISTANT = ROLES = ("system", "user", "assistant")

TURN_MARK = "\x1e"
_TURN = re.compile(f"{TURN_MARK}({'|'.join(ROLES)})\n((?:[^{TURN_MARK}]++|{TURN_MARK}{TURN_MARK})*+)")


class Message(NamedTuple):
    role: str
    content: str


def as_transcript(messages: Iterable[Message]) -> str:
    return "".join(f"{TURN_MARK}{role}\n{content.replace(TURN_MARK, 2 * TURN_MARK)}" for role, content in messages)


def messages_in(text: str) -> list[Message]:
    """Read a transcript. Any other text has no messages."""
    messages, position = [], 0
    while turn := _TURN.match(text, position):
        messages.append(Message(turn[1], turn[2].replace(2 * TURN_MARK, TURN_MARK)))
        position = turn.end()
    return messages if position == len(text) else []


def spoken(text: str, roles: Iterable[str] = ROLES) -> str:
    """Join what some roles say in a transcript, without their names. Any other text is returned as it is."""
    messages = messages_in(text)
    return "\n\n".join(content for role, content in messages if role in roles) if messages else text
