"""What /metrics reports."""

from collections.abc import Iterable

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Metric,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.registry import Collector

from ggplug.api.reply import Reply
from ggplug.server.models import Models

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100)
# By the attribute of a reply.
_TOKENS = {
    "prompt_tokens": "Tokens of prompts",
    "cached_tokens": "Tokens of prompts that came from the cache",
    "completion_tokens": "Generated tokens",
    "drafted_tokens": "Guesses at tokens that were verified",
    "accepted_tokens": "Guesses at tokens that were right",
}
# By the field of a model's status.
_GAUGES = {
    "running": ("replies_running", "Replies in the batch"),
    "waiting": ("replies_waiting", "Replies that wait for a place in it"),
    "pages_in_use": ("pages_in_use", "Cache pages that open replies hold"),
    "pages": ("pages", "Cache pages in all"),
}


class Metrics:
    """A model's counts go on when it is unloaded and loaded again."""

    def __init__(self, models: Models) -> None:
        self._models, self._registry = models, CollectorRegistry()
        ProcessCollector(registry=self._registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"ggplug_{name}", meaning, labels, registry=self._registry)

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(f"ggplug_{name}", meaning, ["model"], registry=self._registry)

        self.errors = counter("errors", "Requests that got an error's status", "status")
        self._replies = counter("replies", "Replies, by how they ended", "model", "finish_reason")
        self._tokens = {name: counter(name, meaning, "model") for name, meaning in _TOKENS.items()}
        self._first_token = Histogram(
            "ggplug_time_to_first_token_seconds",
            "From a request's arrival to the start of its reply",
            ["model"],
            buckets=_SECONDS,
            registry=self._registry,
        )
        self._gauges = {field: gauge(*described) for field, described in _GAUGES.items()}
        self._loaded = gauge("model_loaded", "Whether the model is loaded")
        self._loads = gauge("model_loads", "How often it has been loaded")

    def count_start(self, model: str, seconds: float) -> None:
        self._first_token.labels(_label(model)).observe(seconds)

    def count(self, model: str, replies: Iterable[Reply]) -> None:
        for reply in replies:
            self._replies.labels(_label(model), reply.finish_reason or "unfinished").inc()
            for name, counter in self._tokens.items():
                counter.labels(_label(model)).inc(getattr(reply, name))

    def text(self, model: str | None) -> bytes:
        """Of one model, with no label for it; or else of all."""
        for gauge in (*self._gauges.values(), self._loaded, self._loads):
            gauge.clear()
        for name, entry in self._models.listed.items():
            label, status = _label(name), (served := entry.served) and served.model.status()
            for unused in (*self._tokens.values(), self._first_token):
                unused.labels(label)  # It shows as 0 from here on.
            for field, gauge in self._gauges.items():
                gauge.labels(label).set(getattr(status, field, 0))
            self._loaded.labels(label).set(bool(served))
            self._loads.labels(label).set(entry.loads)
        return generate_latest(_OfOne(self._registry, _label(model)) if model else self._registry)


class _OfOne(Collector):
    def __init__(self, registry: CollectorRegistry, model: str) -> None:
        self._registry, self._model = registry, model

    def collect(self) -> Iterable[Metric]:
        for family in self._registry.collect():
            samples, family.samples = family.samples, []
            for sample in samples:
                labels = dict(sample.labels)
                if labels.pop("model", self._model) == self._model:
                    family.samples.append(sample._replace(labels=labels))
            yield family


def _label(model: str) -> str:
    """A file's name need not be UTF-8."""
    return model.encode(errors="backslashreplace").decode()
