"""What the completion and the chat request share, and checking it against a model and the server's limits."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from lakemill.config.serving import Serve
from lakemill_serving.server.errors import ApiError
from lakemill_serving.server.generation import Delta, GenerationSpec
from lakemill_serving.server.sampling import SamplingParams
from lakemill_serving.server.served import ServedModel

_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Stop = Annotated[str, Field(max_length=256)]
_ALWAYS_TOKENIZED = 4096  # characters: a shorter prompt is cheap, and its refusal can give the exact count


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


class _StreamOptions(Strict):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None  # padding for OpenAI's own network; there is none here


class GenerationRequest(Strict):
    """The fields of both routes. As in OpenAI's API, null means the default."""

    id_prefix: ClassVar[str]  # of the answer's id
    input_name: ClassVar[str]  # the field that the prompt comes from
    shapes: ClassVar[dict[str, str]] = {  # for the fields of which pydantic's message would say too little
        "stop": "should be a string or a list of up to 16 strings, each of up to 256 characters"
    }

    model: Annotated[str, Field(max_length=1000)] | None = None
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] | None = None
    n: Annotated[int, Field(ge=1)] | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    logit_bias: Annotated[dict[int, Annotated[float, Field(ge=-100, le=100)]], Field(max_length=1024)] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    user: str | None = None

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            request = cls.model_validate_json(body)
        except ValidationError as error:
            raise _explain(error, cls.shapes) from None
        request.check()
        return request

    @abstractmethod
    def check(self) -> None:
        """Refuse what no model here can do."""

    @abstractmethod
    def specs(self, served: ServedModel, limits: Serve) -> list[GenerationSpec]:
        """List the completions to generate, in the order of the response's choices: `n` for each prompt."""

    @abstractmethod
    def object_name(self) -> str:
        """Give the answer's `object`."""

    @abstractmethod
    def choice(self, index: int, delta: Delta) -> dict[str, Any]:
        """Write a completion, or the next part of a streamed one, as an item of `choices`."""

    def opening_choices(self) -> Iterator[dict[str, Any]]:
        """Yield what a stream sends before any text."""
        return iter(())

    @property
    def wanted_tokens(self) -> int | None:
        return self.max_tokens

    def check_limits(self, prompts: int, served: ServedModel, limits: Serve) -> None:
        count, capacity = prompts * (self.n or 1), limits.max_batch + limits.max_queue
        if count > capacity:
            asked = f"and {self.input_name} ask for {count:,} completions"
            raise invalid("n", f"{asked}, and the server has room for {capacity}")
        if (self.wanted_tokens or 0) > limits.max_tokens:
            raise invalid("max_tokens", f"is over this server's limit of {limits.max_tokens:,} (serve.max_tokens)")
        if not all(0 <= token < served.vocabulary for token in self.logit_bias or ()):
            raise invalid("logit_bias", f"should name token ids from 0 to {served.vocabulary - 1}")

    def refuse_if_too_long(self, text: str, served: ServedModel, limits: Serve) -> None:
        """Refuse a long text that cannot fit, however it is tokenized."""
        most = min(limits.max_prompt_tokens, served.context)
        if len(text) > _ALWAYS_TOKENIZED and (fewest := served.token_floor.fewest_tokens(text)) > most:
            limit = "this model's maximum context length" if most == served.context else "serve.max_prompt_tokens"
            message = f"The prompt has at least {fewest:,} tokens, and {limit} is {most:,}. Shorten the prompt."
            raise ApiError(400, "context_length_exceeded", message, self.input_name)

    def checked_ids(self, ids: list[int], served: ServedModel) -> list[int]:
        if not 0 <= min(ids, default=-1) <= max(ids) < served.vocabulary:
            raise invalid(self.input_name, f"should hold token ids from 0 to {served.vocabulary - 1}")
        return ids

    def copies(self, ids: list[int], room: int, logprobs: int | None, **options: bool) -> Iterator[GenerationSpec]:
        """Yield the `n` completions of one prompt."""
        stops = tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or ()))
        for copy in range(self.n or 1):
            yield GenerationSpec(ids, room, self._sampling(copy), stops, logprobs, stream=bool(self.stream), **options)

    def token_budget(self, prompt_tokens: int, served: ServedModel, limits: Serve, *, default: int) -> int:
        """The number of tokens to generate at most."""
        if prompt_tokens > limits.max_prompt_tokens:
            limit = f"this server's limit is {limits.max_prompt_tokens:,} (serve.max_prompt_tokens)"
            raise ApiError(
                400, "context_length_exceeded", f"The prompt has {prompt_tokens:,} tokens; {limit}.", self.input_name
            )
        room = served.context - prompt_tokens
        wanted = self.wanted_tokens
        if wanted is None:
            wanted = max(min(default, limits.max_tokens, room), 1)
        if wanted > room:
            raise ApiError(
                400,
                "context_length_exceeded",
                f"This model's maximum context length is {served.context:,} tokens, but the prompt has "
                f"{prompt_tokens:,} and max_tokens is {wanted:,}. "
                + (f"Lower max_tokens to {room:,}, or shorten the prompt." if room > 0 else "Shorten the prompt."),
                "max_tokens" if room > 0 else self.input_name,
            )
        return wanted

    def _sampling(self, copy: int) -> SamplingParams:
        return SamplingParams(
            temperature=1.0 if self.temperature is None else self.temperature,
            top_p=1.0 if self.top_p is None else self.top_p,
            seed=None if self.seed is None else f"{self.seed}/{copy}",
            presence_penalty=self.presence_penalty or 0.0,
            frequency_penalty=self.frequency_penalty or 0.0,
            logit_bias=self.logit_bias or {},
        )


def invalid(param: str, problem: str) -> ApiError:
    return ApiError(400, "invalid_value", f"{param} {problem}.", param)


def _explain(error: ValidationError, shapes: dict[str, str]) -> ApiError:
    problem = error.errors(include_url=False, include_input=False)[0]
    if not problem["loc"]:
        return ApiError(400, "invalid_json", f"The body should be a JSON object in UTF-8. {problem['msg']}.")
    param = str(problem["loc"][0])[:100]
    if problem["type"] == "extra_forbidden":
        name = ".".join(map(str, problem["loc"]))[:100]
        return ApiError(400, "unknown_parameter", f'Unknown parameter "{name}". Leave it out.', param)
    return invalid(param, shapes.get(param) or problem["msg"].removeprefix("Input "))
