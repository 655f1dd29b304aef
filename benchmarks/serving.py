"""Tokens per second of `lakemill serve` over HTTP, against `transformers`' `generate` called one request at a time.

Both decode the same prompts greedily, in float32, and must give the same text. The server's figures include HTTP and
streaming, with the clients on the same cores. The contenders take turns, and each figure is a median of rounds.
"""

import json
import socket
import statistics
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "openai-community/gpt2"
NEW_TOKENS = 48
ROUNDS = 3
PEER = "generate, one request at a time"
PROMPTS = [
    "The river",
    "A data lake is a place where",
    "In the winter of that year, the council met to decide whether the old mill should be",
    "To install the package, open a terminal and",
    "Scientists have long wondered why some birds travel thousands of miles each autumn while others, living in the "
    "same forests and eating the same food, stay where they are. A new study suggests that",
    "She opened the letter and read:",
    "The main difference between a compiler and an interpreter is",
    "Yesterday's match ended in a draw, although the home side had led for most of the second half and",
]


@contextmanager
def server():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    process = subprocess.Popen([sys.executable, "-m", "lakemill", "serve", "--model", MODEL, "--port", str(port)])
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300) as client:
            while process.poll() is None:
                with suppress(httpx.TransportError):
                    if client.get("/ready").is_success:
                        break
                time.sleep(0.2)
            yield client
    finally:
        process.terminate()
        process.wait()


def one_round(generate, request):
    """Each contender's tokens per second."""
    seconds = Counter()

    def timed(name, function, argument):
        began = time.perf_counter()
        result = function(argument)
        seconds[name] += time.perf_counter() - began
        return result

    def concurrently(prompts):
        with ThreadPoolExecutor(len(prompts)) as clients:
            return list(clients.map(request, prompts))

    expected = []
    for prompt in PROMPTS:
        expected.append(timed(PEER, generate, prompt))
        assert timed("lakemill serve, 1 client", request, prompt) == expected[-1]
    assert timed("lakemill serve, 8 clients", concurrently, PROMPTS) == expected
    return {name: sum(tokens for _, tokens in expected) / total for name, total in seconds.items()}


def main():
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModelForCausalLM.from_pretrained(MODEL).eval()

    @torch.inference_mode()
    def generate(prompt):
        inputs = tokenizer(prompt, return_tensors="pt")
        output = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False, pad_token_id=0)
        new = output[0, inputs["input_ids"].shape[1] :]
        return tokenizer.decode(new, skip_special_tokens=True, clean_up_tokenization_spaces=False), len(new)

    with server() as client:

        def request(prompt):
            body = {"prompt": prompt, "max_tokens": NEW_TOKENS, "temperature": 0}
            body |= {"stream": True, "stream_options": {"include_usage": True}}
            with client.stream("POST", "/v1/completions", json=body) as response:
                *events, last = [json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {")]
            return "".join(event["choices"][0]["text"] for event in events), last["usage"]["completion_tokens"]

        generate(PROMPTS[0]), request(PROMPTS[0])
        rounds = [one_round(generate, request) for _ in range(ROUNDS)]

    for name in rounds[0]:
        ratios = [rates[name] / rates[PEER] for rates in rounds]
        print(
            f"{name:32}{statistics.median(rates[name] for rates in rounds):7.1f} tokens/s "
            f"{statistics.median(ratios):5.2f}x (rounds: {min(ratios):.2f} to {max(ratios):.2f})"
        )


if __name__ == "__main__":
    main()
