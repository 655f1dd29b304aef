"""Text generation, and the MLflow pyfunc loader that offers it.

This file is copied into every registered model, so it imports nothing of lakemill, and has a name that will not clash.
"""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NO_TEMPLATE = "it has no chat template, so it only continues text"


def generate(
    model: Any, tokenizer: Any, prompt: str, max_new_tokens: int = 64, temperature: float = 0.8, seed: int = 0
) -> str:
    """The continuation of `prompt`, without the prompt. Temperature 0 is greedy."""
    ids = opening_ids(tokenizer) + tokenizer(prompt, add_special_tokens=False, split_special_tokens=True)["input_ids"]
    ids = ids or [tokenizer.eos_token_id]
    new = _extend(model, tokenizer, ids, max_new_tokens, temperature, seed)
    # Decoded together, since some tokenizers drop the space that begins a text.
    head = tokenizer.decode(ids, skip_special_tokens=True)
    return tokenizer.decode(ids + new, skip_special_tokens=True)[len(head) :]


def chat(
    model: Any,
    tokenizer: Any,
    messages: list[dict[str, Any]],
    max_new_tokens: int = 64,
    temperature: float = 0.8,
    seed: int = 0,
) -> str:
    """The assistant's next answer. A marker spelled inside a message stays text."""
    if not tokenizer.chat_template:
        raise ValueError(f"This model cannot chat: {NO_TEMPLATE}.")
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, sanitize_control_tokens=True)["input_ids"]
    return tokenizer.decode(_extend(model, tokenizer, ids, max_new_tokens, temperature, seed), skip_special_tokens=True)


def opening_ids(tokenizer: Any) -> list[int]:
    """The tokens that a tokenizer puts before every text, such as `<s>`."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    return encoded["input_ids"][: [*encoded["special_tokens_mask"], 0].index(0)]


def _extend(
    model: Any, tokenizer: Any, ids: list[int], max_new_tokens: int, temperature: float, seed: int
) -> list[int]:
    limit, ends = model.config.max_position_embeddings, model.generation_config.eos_token_id
    ends = [ends] if isinstance(ends, int) else list(ends or [tokenizer.eos_token_id])
    sampling = {"do_sample": True, "temperature": temperature, "top_k": 50} if temperature else {"do_sample": False}
    new: list[int] = []
    with torch.random.fork_rng(), torch.inference_mode():
        torch.manual_seed(seed)
        while len(new) < max_new_tokens and not (new and new[-1] in ends):
            recent = ids + new
            if len(recent) >= limit:  # the context is full: go on from its later half
                recent = recent[-max(limit // 2, 1) :]
            window = torch.tensor([recent], device=model.device)
            output = model.generate(
                window,
                attention_mask=torch.ones_like(window),
                max_new_tokens=max(min(max_new_tokens - len(new), limit - len(recent)), 1),
                eos_token_id=ends,
                pad_token_id=tokenizer.eos_token_id,
                **sampling,
            )
            new += output[0, len(recent) :].tolist()
    return new


class _Generator:
    def __init__(self, folder: str) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(folder)
        on_gpu = torch.cuda.is_available()
        dtype = torch.bfloat16 if on_gpu and torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32
        self._model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        self._model.to("cuda" if on_gpu else "cpu").eval()

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> list[str]:
        """Continue each text, and answer each list of messages."""
        model, tokenizer, options = self._model, self._tokenizer, params or {}
        return [
            chat(model, tokenizer, item, **options)
            if isinstance(item, list)
            else generate(model, tokenizer, str(item), **options)
            for item in _items(model_input)
        ]


def _items(value: Any) -> list[Any]:
    """Find the prompts and the conversations in whichever container MLflow hands over."""
    if hasattr(value, "iloc"):  # a DataFrame or a Series
        if value.ndim == 2 and {"role", "content"} <= set(value.columns):
            return [value.to_dict("records")]
        value = value if value.ndim == 1 else value["messages"] if "messages" in value else value.iloc[:, 0]
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return _items(value["messages"] if "messages" in value else next(iter(value.values())))
    if not isinstance(value, list | tuple):
        return [value]
    if value and all(isinstance(each, dict) and "role" in each for each in value):
        return [list(value)]
    return [item for each in value for item in _items(each)]


def _load_pyfunc(data_path: str) -> _Generator:
    return _Generator(data_path)
