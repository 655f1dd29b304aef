"""The request of `/v1/completions`, and checking it against a model and the server's limits."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from lakemill.config.serving import Serve
from lakemill_serving.server.errors import ApiError
from lakemill_serving.server.generation import GenerationSpec
from lakemill_serving.server.sampling import SamplingParams
from lakemill_serving.server.served import ServedModel

_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Stop = Annotated[str, Field(max_length=256)]
_DEFAULT_MAX_TOKENS = 16
_ALWAYS_TOKENIZED = 4096  # characters: a shorter prompt is cheap, and its refusal can give the exact count
_SHAPES = {
    "prompt": "should be a string, a list of token ids, or a list of either",
    "stop": "should be a string or a list of up to 16 strings, each of up to 256 characters",
}


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


class _StreamOptions(_Strict):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None  # padding for OpenAI's own network; there is none here


class CompletionRequest(_Strict):
    """The body of a completion request. As in OpenAI's API, null means the default."""

    model: Annotated[str, Field(max_length=1000)] | None = None
    prompt: str | list[int] | list[str] | list[list[int]] | None = None
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] | None = None
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    echo: bool | None = None
    n: Annotated[int, Field(ge=1)] | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    logit_bias: Annotated[dict[int, Annotated[float, Field(ge=-100, le=100)]], Field(max_length=1024)] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    best_of: int | None = None
    suffix: str | None = None
    user: str | None = None

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            request = cls.model_validate_json(body)
        except ValidationError as error:
            raise _explain(error) from None
        if request.suffix:
            raise _invalid("suffix", "is not supported: these models only continue text. Leave it out")
        if request.best_of not in (None, request.n or 1):
            raise _invalid("best_of", "is not supported. Ask for n completions with logprobs, and choose among them")
        return request

    def specs(self, served: ServedModel, limits: Serve) -> list[GenerationSpec]:
        """List the completions to generate, in the order of the response's choices: `n` for each prompt."""
        prompts: list[Any] = self.prompt if isinstance(self.prompt, list) else [self.prompt or ""]
        if not prompts or isinstance(prompts[0], int):
            prompts = [prompts]
        count, capacity = len(prompts) * (self.n or 1), limits.max_batch + limits.max_queue
        if count > capacity:
            raise _invalid("n", f"and prompt ask for {count:,} completions, and the server has room for {capacity}")
        if (self.max_tokens or 0) > limits.max_tokens:
            raise _invalid("max_tokens", f"is over this server's limit of {limits.max_tokens:,} (serve.max_tokens)")
        if not all(0 <= token < served.vocabulary for token in self.logit_bias or ()):
            raise _invalid("logit_bias", f"should name token ids from 0 to {served.vocabulary - 1}")

        for prompt in prompts:
            if isinstance(prompt, str) and len(prompt) > _ALWAYS_TOKENIZED:
                _refuse_if_too_long(prompt, served, limits)

        specs = []
        stops = tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or ()))
        for prompt in prompts:
            ids = _token_ids(prompt, served)
            room = self._token_budget(len(ids), served, limits)
            specs += [
                GenerationSpec(
                    ids, room, self._sampling(copy), stops, self.logprobs, bool(self.echo), bool(self.stream)
                )
                for copy in range(self.n or 1)
            ]
        return specs

    def _token_budget(self, prompt_tokens: int, served: ServedModel, limits: Serve) -> int:
        """The number of tokens to generate at most."""
        if prompt_tokens > limits.max_prompt_tokens:
            limit = f"this server's limit is {limits.max_prompt_tokens:,} (serve.max_prompt_tokens)"
            raise ApiError(
                400, "context_length_exceeded", f"The prompt has {prompt_tokens:,} tokens; {limit}.", "prompt"
            )
        room = served.context - prompt_tokens
        wanted = self.max_tokens
        if wanted is None:
            wanted = max(min(_DEFAULT_MAX_TOKENS, limits.max_tokens, room), 1)
        if wanted > room:
            raise ApiError(
                400,
                "context_length_exceeded",
                f"This model's maximum context length is {served.context:,} tokens, but the prompt has "
                f"{prompt_tokens:,} and max_tokens is {wanted:,}. "
                + (f"Lower max_tokens to {room:,}, or shorten the prompt." if room > 0 else "Shorten the prompt."),
                "max_tokens" if room > 0 else "prompt",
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


def _refuse_if_too_long(prompt: str, served: ServedModel, limits: Serve) -> None:
    """Refuse a text that cannot fit, however it is tokenized."""
    most = min(limits.max_prompt_tokens, served.context)
    if (fewest := served.token_floor.fewest_tokens(prompt)) > most:
        limit = "this model's maximum context length" if most == served.context else "serve.max_prompt_tokens"
        message = f"The prompt has at least {fewest:,} tokens, and {limit} is {most:,}. Shorten the prompt."
        raise ApiError(400, "context_length_exceeded", message, "prompt")


def _token_ids(prompt: str | list[int], served: ServedModel) -> list[int]:
    if isinstance(prompt, str):
        # Unlike `encode`, this lets other threads run meanwhile.
        prompt = served.tokenizer.encode_batch_fast([prompt], add_special_tokens=False)[0].ids
    ids = prompt or list(served.end_ids[:1])  # a document begins after the end of another
    if not ids:
        raise _invalid("prompt", "is empty, and this model has no end-of-document token to start from")
    if not 0 <= min(ids) <= max(ids) < served.vocabulary:
        raise _invalid("prompt", f"should hold token ids from 0 to {served.vocabulary - 1}")
    return ids


def _invalid(param: str, problem: str) -> ApiError:
    return ApiError(400, "invalid_value", f"{param} {problem}.", param)


def _explain(error: ValidationError) -> ApiError:
    problem = error.errors(include_url=False, include_input=False)[0]
    if not problem["loc"]:
        return ApiError(400, "invalid_json", f"The body should be a JSON object in UTF-8. {problem['msg']}.")
    param = str(problem["loc"][0])[:100]
    if problem["type"] == "extra_forbidden":
        name = ".".join(map(str, problem["loc"]))[:100]
        return ApiError(400, "unknown_parameter", f'Unknown parameter "{name}". Leave it out.', param)
    return _invalid(param, _SHAPES.get(param) or problem["msg"].removeprefix("Input "))
