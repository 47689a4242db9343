"""What requests are served from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ggplug.api.model import Model
from ggplug.server.store import Store


@dataclass(frozen=True)
class Served:
    """A model, and the options that its replies take unless a request says otherwise."""

    name: str
    model: Model
    chat_defaults: Mapping[str, Any] = field(default_factory=dict)
    """Of `PromptOptions`."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Of `ReplyOptions`."""
    slots: int = 1
    normalize: bool | None = None
    """Whether embeddings get the length 1, if the model is not to decide."""
    scales: dict[str, dict[int, float]] = field(default_factory=dict)
    """The adapters' scales that each client has set for its own requests."""
    store: Store = field(default_factory=Store)

    @property
    def sees(self) -> bool:
        return "images" in self.model.abilities
