"""What is loaded with a model beside its drafters: its adapters, and its projector for images."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from ggplug.engine.drafting import draft_settings
from ggplug.engine.fitting import fit_tower
from ggplug.engine.settings import LayerCount, Settings, adapter_scales
from ggplug.errors import DeviceError, InputError, ModelError
from ggplug.formats.gguf_reader import GgufFile
from ggplug.graph import Extent
from ggplug.models import Checkpoint, pooling_of
from ggplug.models.kit.adapters import Adapter
from ggplug.scheduler.fit import Fit
from ggplug.scheduler.machine import Machine

if TYPE_CHECKING:
    from ggplug.vision import Projector

log = logging.getLogger("ggplug")


class Attachments(NamedTuple):
    pooling: str | None = None
    adapters: tuple[Adapter, ...] = ()
    tower: Fit[Projector] | None = None

    def attach(self, model: Checkpoint) -> Checkpoint:
        model.pooling, model.adapters = self.pooling, self.adapters
        model.image_levels = self.tower.step.levels if self.tower else 0
        return model


def read_attachments(file: GgufFile, settings: Settings) -> Attachments:
    """All but the tower, which has to be fitted to a machine."""
    pooling = pooling_of(file, settings.pooling)
    if pooling and (settings.lora or settings.mmproj):
        raise InputError("an embedding or reranking model takes no adapter and no projector")
    if not settings.lora:
        return Attachments(pooling)
    from ggplug.models.lora import read_adapter

    given = enumerate(adapter_scales(settings.lora))
    adapters = (read_adapter(path, scale, file, index) for index, (path, scale) in given)
    return Attachments(pooling, tuple(adapters))


def encoder_settings(settings: Settings, model: Checkpoint, machine: Machine) -> Settings:
    """A text must fit in the table of positions, and in one step of every device."""
    most = min(model.context, machine.limits().get(Extent.TOKENS, model.context))
    if (settings.context or 0) > most:
        log.warning("the model takes texts of %d tokens, not %d", most, settings.context)
    context = min(settings.context, most) if settings.context else None
    return replace(
        settings, speculation="none", context=context or (most if most < model.context else None)
    )


def fitted_tower(
    file: GgufFile, mmproj: GgufFile, settings: Settings, machine: Machine
) -> Fit[Projector] | None:
    """A projector that nobody asked for is never the reason that a model is refused."""
    from ggplug.vision import open_projector

    try:
        bounds = settings.image_min_tokens, settings.image_max_tokens
        projector = open_projector(mmproj, min_tokens=bounds[0], max_tokens=bounds[1])
        name = file.metadata.text("general.architecture")
        width = file.metadata.integer(f"{name}.embedding_length")
        levels = 1 + file.metadata.integer(f"{name}.n_deepstack_layers", 0)
        if (projector.text_width, projector.levels) != (width, levels):
            raise ModelError(
                f"it gives {projector.levels} × {projector.text_width:,} values for a token, and "
                f"the model takes {levels} × {width:,}; get the one that was published with it"
            )
        if any(projector.limits.get(key, 0) > most for key, most in machine.limits().items()):
            # A picture's patches attend to each other, so they cannot be cut into steps.
            settings = replace(settings, device=machine.host)
            machine = Machine(machine.pool, machine.host)
        layers: LayerCount = "auto" if settings.gpu_layers else 0
        own = replace(draft_settings(settings), device=settings.device, gpu_layers=layers)
        return fit_tower(projector, own, machine)
    except (ModelError, DeviceError) as error:
        cause = f"the projector {mmproj.paths[0].name} cannot be used: {error}"
        if settings.mmproj:
            raise ModelError(cause) from None
        log.warning("%s", cause)
        return None
