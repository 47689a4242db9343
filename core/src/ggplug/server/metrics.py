"""What /metrics reports."""

from collections.abc import Callable, Iterable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from ggplug.api.model import Model
from ggplug.api.reply import Reply
from ggplug.engine.driver import Status

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100)


class Metrics:
    def __init__(self, model: Model) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"ggplug_{name}", meaning, labels, registry=registry)

        def gauge(name: str, meaning: str, read: Callable[[Status], float]) -> None:
            made = Gauge(f"ggplug_{name}", meaning, registry=registry)
            made.set_function(lambda: read(model.status()))

        self.errors = counter("errors", "Requests that got an error's status", "status")
        self._replies = counter("replies", "Replies, by how they ended", "finish_reason")
        self._prompt = counter("prompt_tokens", "Tokens of prompts")
        self._cached = counter("cached_tokens", "Tokens of prompts that came from the cache")
        self._completion = counter("completion_tokens", "Generated tokens")
        self._drafted = counter("drafted_tokens", "Guesses at tokens that were verified")
        self._accepted = counter("accepted_tokens", "Guesses at tokens that were right")
        self.first_token = Histogram(
            "ggplug_time_to_first_token_seconds",
            "From a request's arrival to the start of its reply",
            buckets=_SECONDS,
            registry=registry,
        )
        gauge("replies_running", "Replies in the batch", lambda status: status.running)
        gauge(
            "replies_waiting", "Replies that wait for a place in it", lambda status: status.waiting
        )
        gauge(
            "pages_in_use", "Cache pages that open replies hold", lambda status: status.pages_in_use
        )
        gauge("pages", "Cache pages in all", lambda status: status.pages)

    def count(self, replies: Iterable[Reply]) -> None:
        for reply in replies:
            self._replies.labels(reply.finish_reason or "unfinished").inc()
            self._prompt.inc(reply.prompt_tokens)
            self._cached.inc(reply.cached_tokens)
            self._completion.inc(reply.completion_tokens)
            self._drafted.inc(reply.drafted_tokens)
            self._accepted.inc(reply.accepted_tokens)
