"""Text generation, and the MLflow pyfunc loader that offers it.

This file is copied into every registered model, so it imports nothing of lakemill, and has a name that will not clash.
"""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def generate(
    model: Any, tokenizer: Any, prompt: str, max_new_tokens: int = 64, temperature: float = 0.8, seed: int = 0
) -> str:
    """The continuation of `prompt`, without the prompt. Temperature 0 is greedy."""
    ids = tokenizer(prompt, add_special_tokens=False, split_special_tokens=True)["input_ids"]
    ids = ids or [tokenizer.eos_token_id]
    limit = model.config.max_position_embeddings
    sampling = {"do_sample": True, "temperature": temperature, "top_k": 50} if temperature else {"do_sample": False}
    new: list[int] = []
    with torch.random.fork_rng(), torch.inference_mode():
        torch.manual_seed(seed)
        while len(new) < max_new_tokens and tokenizer.eos_token_id not in new[-1:]:
            recent = ids + new
            if len(recent) >= limit:  # the context is full: go on from its later half
                recent = recent[-max(limit // 2, 1) :]
            window = torch.tensor([recent], device=model.device)
            output = model.generate(
                window,
                attention_mask=torch.ones_like(window),
                max_new_tokens=max(min(max_new_tokens - len(new), limit - len(recent)), 1),
                eos_token_id=tokenizer.eos_token_id,
                pad_token_id=tokenizer.eos_token_id,
                **sampling,
            )
            new += output[0, len(recent) :].tolist()
    # Decoded together, since some tokenizers drop the space that begins a text.
    head = tokenizer.decode(ids, skip_special_tokens=True)
    return tokenizer.decode(ids + new, skip_special_tokens=True)[len(head) :]


class _Generator:
    def __init__(self, folder: str) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(folder)
        on_gpu = torch.cuda.is_available()
        dtype = torch.bfloat16 if on_gpu and torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32
        self._model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        self._model.to("cuda" if on_gpu else "cpu").eval()

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> list[str]:
        prompts = model_input.iloc[:, 0] if hasattr(model_input, "iloc") else model_input
        prompts = [prompts] if isinstance(prompts, str) else prompts
        return [generate(self._model, self._tokenizer, str(prompt), **(params or {})) for prompt in prompts]


def _load_pyfunc(data_path: str) -> _Generator:
    return _Generator(data_path)
