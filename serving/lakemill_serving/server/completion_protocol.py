"""The request of `/v1/completions`, and the shape of its answer."""

from typing import Annotated, Any, ClassVar

from pydantic import Field

from lakemill.config.serving import Serve
from lakemill_serving.server.generation import Delta, GenerationSpec
from lakemill_serving.server.protocol import GenerationRequest, invalid
from lakemill_serving.server.served import ServedModel

_DEFAULT_MAX_TOKENS = 16


class CompletionRequest(GenerationRequest):
    """The body of a completion request."""

    id_prefix: ClassVar[str] = "cmpl"
    input_name: ClassVar[str] = "prompt"
    shapes: ClassVar[dict[str, str]] = GenerationRequest.shapes | {
        "prompt": "should be a string, a list of token ids, or a list of either"
    }

    prompt: str | list[int] | list[str] | list[list[int]] | None = None
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    echo: bool | None = None
    best_of: int | None = None
    suffix: str | None = None

    def check(self) -> None:
        if self.suffix:
            raise invalid("suffix", "is not supported: these models only continue text. Leave it out")
        if self.best_of not in (None, self.n or 1):
            raise invalid("best_of", "is not supported. Ask for n completions with logprobs, and choose among them")

    def specs(self, served: ServedModel, limits: Serve) -> list[GenerationSpec]:
        prompts: list[Any] = self.prompt if isinstance(self.prompt, list) else [self.prompt or ""]
        if not prompts or isinstance(prompts[0], int):
            prompts = [prompts]
        self.check_limits(len(prompts), served, limits)
        for prompt in prompts:
            if isinstance(prompt, str):
                self.refuse_if_too_long(prompt, served, limits)

        specs: list[GenerationSpec] = []
        for prompt in prompts:
            ids = self.checked_ids(_token_ids(prompt, served), served)
            room = self.token_budget(len(ids), served, limits, default=_DEFAULT_MAX_TOKENS)
            specs += self.copies(ids, room, self.logprobs, echo=bool(self.echo))
        return specs

    def object_name(self) -> str:
        return "text_completion"

    def choice(self, index: int, delta: Delta) -> dict[str, Any]:
        logprobs = {
            "tokens": [score.token for score in delta.scores],
            "token_logprobs": [score.logprob for score in delta.scores],
            "top_logprobs": [score.top for score in delta.scores],
            "text_offset": [score.offset for score in delta.scores],
        }
        shown = None if self.logprobs is None else logprobs
        return {"index": index, "text": delta.text, "logprobs": shown, "finish_reason": delta.finish}


def _token_ids(prompt: str | list[int], served: ServedModel) -> list[int]:
    """Begin a text as the tokenizer begins any. Ids are taken as they are."""
    if isinstance(prompt, str):
        # Unlike `encode`, this lets other threads run meanwhile.
        prompt = [*served.opening_ids, *served.tokenizer.encode_batch_fast([prompt], add_special_tokens=False)[0].ids]
    if ids := prompt or list(served.opening_ids or served.end_ids[:1]):  # a document begins after the end of another
        return ids
    raise invalid("prompt", "is empty, and this model has no end-of-document token to start from")
