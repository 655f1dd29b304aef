"""What the server tells Prometheus. No label holds anything that a client chose."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily

from lakemill_serving.server.served import ServedModels

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)


class Metrics:
    def __init__(self, models: ServedModels) -> None:
        self._models = models
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"lakemill_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str, buckets: tuple[float, ...] = _SECONDS) -> Histogram:
            return Histogram(f"lakemill_{name}", meaning, buckets=buckets, registry=registry)

        self.requests = counter("requests", "Completion requests, by HTTP status; 499 is a disconnect", "status")
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens of accepted requests")
        self.completion_tokens = counter("completion_tokens", "Tokens generated")
        self.loads = counter("model_loads", "Versions loaded from the registry", "result")
        self.pushes = counter("weight_pushes", "Weights received from a trainer", "result")
        self.registry_errors = counter("registry_errors", "Polls that the registry did not answer")
        self.request_seconds = histogram("request_seconds", "From a request's arrival to its last token")
        self.first_token_seconds = histogram("first_token_seconds", "From a request's arrival to its first token")
        self.batch_size = histogram("batch_size", "Completions in one forward pass", (1, 2, 4, 8, 16, 32, 64, 128))
        self.running = Gauge("lakemill_running", "Completions that hold a slot", registry=registry)
        self.waiting = Gauge("lakemill_waiting", "Completions that wait for a slot", registry=registry)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        family = GaugeMetricFamily("lakemill_model_info", "The weights behind each name", labels=("name", "weights"))
        for name, served in self._models.by_name.items():
            family.add_metric((name, served.label), 1)
        yield family
