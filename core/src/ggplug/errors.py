"""Every error that ggplug raises on purpose. Each message names the cause and any remedy."""


class Error(Exception):
    """The base of all ggplug errors."""


class InputError(Error, ValueError):
    """An argument, setting or prompt that cannot be used."""


class PromptTooLong(InputError):
    """A prompt that leaves no room for a reply. A chat may try again with fewer turns."""


class ModelError(Error):
    """A model that is missing, damaged, or of a kind that ggplug does not know."""


class HubError(ModelError):
    """A model that could not be fetched from the hub."""


class TemplateError(Error):
    """A chat template that is invalid, oversteps its sandbox, or rejects the messages."""


class NumericError(Error):
    """A model that produced NaN or infinite logits."""


class DeviceError(Error):
    """A device that could not do what it was asked."""


class Unavailable(DeviceError):
    """A backend or device that cannot be used on this machine."""

    def __init__(self, reason: str, remedy: str) -> None:
        super().__init__(reason, remedy)
        self.reason = reason
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.reason}. {self.remedy}"


class OutOfMemory(DeviceError):
    """An allocation that does not fit. The device stays usable."""


class Crowded(DeviceError):
    """A model that needs memory which other models of its server hold."""


class DeviceLost(DeviceError):
    """A device that stopped working. All that it held is gone."""
