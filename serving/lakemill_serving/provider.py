"""What this package offers core, beside its stages. Each method imports what it needs, since torch is slow to load."""

from lakemill.config import Config
from lakemill.providers.serving import Continuation, Interpreter, LazyConfig, Serving


class ServingProvider(Serving):
    def generate(
        self, ref: str, config: LazyConfig, prompt: str, *, max_tokens: int, temperature: float, seed: int
    ) -> Continuation:
        from lakemill_serving.lakemill_generation import generate
        from lakemill_serving.loading import best_device, load_model

        loaded = load_model(ref, config, device=best_device())
        text = generate(loaded.model, loaded.tokenizer, prompt, max_tokens, temperature, seed)
        return Continuation(model=loaded.name, version=loaded.version, prompt=prompt, text=text)

    def serve(self, ref: str, config: Config | None, host: str, port: int) -> None:
        from lakemill_serving.server.running import serve

        serve(ref, config, host, port)

    def interpreter(self) -> Interpreter:
        from lakemill_serving import interpret

        return interpret
