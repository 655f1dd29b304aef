"""One completion in progress: what it feeds the model next, and what it makes of the logits."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from lakemill_serving.server.packed import KVCache, TokenChunk
from lakemill_serving.server.sampling import Sampler, SamplingParams
from lakemill_serving.server.served import ServedModel
from lakemill_serving.server.text import Detokenizer, StopFilter

Finish = Literal["stop", "length", "error"]


@dataclass(frozen=True)
class GenerationSpec:
    """What a request asks of one completion, after checking."""

    prompt: list[int]
    max_tokens: int
    sampling: SamplingParams
    stop: tuple[str, ...] = ()
    logprobs: int | None = None  # how many alternatives to list beside each token
    echo: bool = False
    stream: bool = False
    continues_prompt: bool = True  # else the text stands by itself, and begins with no space of the tokenizer's


@dataclass(frozen=True)
class TokenScore:
    token: str
    offset: int  # in characters, from the start of the prompt
    logprob: float | None  # the first token of a prompt has none
    top: dict[str, float] | None


@dataclass(frozen=True)
class Delta:
    """The next part of a completion. One that is not streamed comes as a single delta."""

    text: str
    scores: list[TokenScore]
    finish: Finish | None
    generated: int  # tokens so far


class Generation:
    """The state of one completion. Only `cancelled` may be touched from outside the engine's thread."""

    def __init__(self, served: ServedModel, spec: GenerationSpec, deliver: Callable[[Delta], None]) -> None:
        self.served, self.spec, self._deliver = served, spec, deliver
        self.cancelled = self.finished = False
        self.arrived = time.monotonic()
        self.generated = 0
        self._ids = list(spec.prompt)
        self._cache = KVCache(len(spec.prompt) + spec.max_tokens)
        self._sampler, self._stops = Sampler(spec.sampling), StopFilter(spec.stop)
        self._detokenizer = Detokenizer(served.tokenizer, spec.prompt if spec.continues_prompt else ())
        prompt_text = served.tokenizer.decode(spec.prompt)
        self._text = prompt_text if spec.echo else ""
        self._scores: list[TokenScore] = []
        self._offset = len(prompt_text)
        self._scores_prompt = spec.echo and spec.logprobs is not None
        self._prompt_detokenizer, self._prompt_offset = Detokenizer(served.tokenizer), 0

    def next_chunk(self, most: int) -> TokenChunk:
        """Choose the model's next input: up to `most` of the tokens that it has not seen."""
        start = self._cache.length
        ids = self._ids[start : start + most]
        caught_up = start + len(ids) == len(self._ids)
        return TokenChunk(self._cache, ids, len(ids) if self._scores_prompt else int(caught_up))

    def take(self, logits: Tensor) -> None:
        """Use the logits of the chunk that `next_chunk` gave, to score the prompt or to choose the next token."""
        for position, row in enumerate(logits, self._cache.length - len(logits) + 1):
            if position == 1 and self._scores_prompt:
                self._score_prompt(0, None)
            if position < len(self.spec.prompt):
                self._score_prompt(position, row)
            elif self.spec.max_tokens:
                self._extend(row)
            else:
                self.send("length")

    def send(self, finish: Finish | None) -> None:
        delta = Delta(self._text, self._scores, finish, self.generated)
        self._text, self._scores, self.finished = "", [], finish is not None
        self._deliver(delta)

    def release(self) -> None:
        self._cache.layers.clear()

    def _extend(self, logits: Tensor) -> None:
        token = self._sampler.choose(logits)
        self._ids.append(token)
        self.generated += 1
        ended = token in self.served.end_ids
        last = ended or self.generated == self.spec.max_tokens
        if self.spec.logprobs is not None:
            self._scores.append(self._score(token, logits, self._offset))
        text = "" if ended else self._detokenizer.add(token)
        text += self._detokenizer.rest() if last else ""
        self._offset += len(text)
        self._text += self._stops.add(text, last=last)
        if ended or self._stops.stopped:
            self.send("stop")
        elif last:
            self.send("length")
        elif self.spec.stream and self._text:
            self.send(None)

    def _score_prompt(self, position: int, logits: Tensor | None) -> None:
        token = self._ids[position]
        self._scores.append(self._score(token, logits, self._prompt_offset))
        self._prompt_offset += len(self._prompt_detokenizer.add(token))

    def _score(self, token: int, logits: Tensor | None, offset: int) -> TokenScore:
        """Score a token under the model's own distribution, before temperature, top-p and penalties."""
        if logits is None:
            return TokenScore(self._spell(token), offset, None, None)
        logprobs = logits.log_softmax(0)
        if logprobs[token].isnan():
            raise FloatingPointError("the model computed NaN or infinity")
        best = logprobs.topk(min(self.spec.logprobs or 0, len(logprobs))).indices.tolist()
        top = {self._spell(each): float(logprobs[each]) for each in (*best, token)}
        return TokenScore(self._spell(token), offset, float(logprobs[token]), top)

    def _spell(self, token: int) -> str:
        """Give a token's text, or its id if it is not text by itself: all such tokens would decode alike."""
        decode = self.served.tokenizer.decode
        # Its second appearance keeps the leading space that some tokenizers drop from the first.
        once, twice = (decode([token] * count, skip_special_tokens=False) for count in (1, 2))
        text = twice[len(once) :]
        return text if text and "\ufffd" not in once else f"token_id:{token}"
