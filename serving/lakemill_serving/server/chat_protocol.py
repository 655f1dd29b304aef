"""The request of `/v1/chat/completions`, and the shape of its answer."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import ConfigDict, Field

from lakemill.chat.template import TemplateRefusal
from lakemill.chat.transcript import ASSISTANT, SYSTEM, Message
from lakemill.config.serving import Serve
from lakemill_serving.server.errors import ApiError
from lakemill_serving.server.generation import Delta, GenerationSpec, TokenScore
from lakemill_serving.server.protocol import GenerationRequest, Strict, invalid
from lakemill_serving.server.served import ServedModel

_MOST_MESSAGES = 500


class _TextPart(Strict):
    type: Literal["text"]
    text: str


class _Message(Strict):
    model_config = ConfigDict(extra="ignore")  # clients send an answer back with all the fields that they know

    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_TextPart]
    tool_calls: Annotated[list[Any], Field(max_length=0)] | None = None

    def plain(self) -> Message:
        text = self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)
        return Message(SYSTEM if self.role == "developer" else self.role, text)


class ChatRequest(GenerationRequest):
    """The body of a chat request."""

    id_prefix: ClassVar[str] = "chatcmpl"
    input_name: ClassVar[str] = "messages"
    shapes: ClassVar[dict[str, str]] = GenerationRequest.shapes | {
        "messages": f"should be a list of 1 to {_MOST_MESSAGES} messages, each with a role (system, user or assistant) "
        "and a text as its content. Tools and images are not supported",
    }

    messages: Annotated[list[_Message], Field(min_length=1, max_length=_MOST_MESSAGES)]
    max_completion_tokens: Annotated[int, Field(ge=0)] | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    tools: list[Any] | None = None
    response_format: dict[str, Any] | None = None

    def check(self) -> None:
        if self.tools:
            raise invalid("tools", "are not supported. Leave them out")
        if self.response_format not in (None, {"type": "text"}):
            raise invalid("response_format", "is not supported, except for text. Leave it out")
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "needs logprobs to be true")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise invalid("max_tokens", "differs from max_completion_tokens. Give only one of them")

    @property
    def wanted_tokens(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    def specs(self, served: ServedModel, limits: Serve) -> list[GenerationSpec]:
        self.check_limits(1, served, limits)
        messages = [message.plain() for message in self.messages]
        try:
            if served.chat is None:
                raise ApiError(
                    400,
                    "model_cannot_chat",
                    f"{served.label} has no chat template, so it only continues text. Use POST /v1/completions, or "
                    "train it with a source of kind chat.",
                    "model",
                )
            self.refuse_if_too_long("".join(content.strip() for _, content in messages), served, limits)
            ids = served.chat.prompt(messages)
        except TemplateRefusal as refusal:
            raise invalid("messages", f"do not fit the chat template of {served.label}: {refusal}") from None
        room = self.token_budget(len(self.checked_ids(ids, served)), served, limits, default=limits.max_tokens)
        logprobs = self.top_logprobs or 0 if self.logprobs else None
        return list(self.copies(ids, room, logprobs, continues_prompt=False))

    def object_name(self) -> str:
        return "chat.completion.chunk" if self.stream else "chat.completion"

    def opening_choices(self) -> Iterator[dict[str, Any]]:
        for index in range(self.n or 1):
            yield {"index": index, "delta": {"role": ASSISTANT, "content": ""}, "logprobs": None, "finish_reason": None}

    def choice(self, index: int, delta: Delta) -> dict[str, Any]:
        content = {"content": delta.text}
        text = {"delta": content} if self.stream else {"message": {"role": ASSISTANT, **content, "refusal": None}}
        logprobs = {"content": list(map(self._scored, delta.scores)), "refusal": None} if self.logprobs else None
        return {"index": index, **text, "logprobs": logprobs, "finish_reason": delta.finish}

    def _scored(self, score: TokenScore) -> dict[str, Any]:
        def entry(token: str, logprob: float | None) -> dict[str, Any]:
            is_text = not token.startswith("token_id:")
            return {"token": token, "logprob": logprob, "bytes": list(token.encode()) if is_text else None}

        best = list((score.top or {}).items())[: self.top_logprobs or 0]
        return entry(score.token, score.logprob) | {"top_logprobs": [entry(*each) for each in best]}
