"""Lists a Hugging Face repository's files, and says why when it cannot."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ggplug.errors import HubError, ModelError
from ggplug.hub.names import HubName

_TIMEOUT_SECONDS = 30
_LOG_IN = "run `hf auth login` or set HF_TOKEN"


@dataclass(frozen=True)
class Repository:
    """The files at one commit, so that a push during a download cannot mix two versions."""

    asked_as: HubName
    commit: str | None
    files: tuple[str, ...]
    folder: Path | None = None
    """Where all of them are, if they are a snapshot in the cache."""

    @property
    def name(self) -> str:
        return self.asked_as.repository


def list_repository(name: HubName) -> Repository:
    """Asks the hub what that revision holds now."""
    from huggingface_hub import HfApi

    with explained(str(name._replace(quant=""))):
        info = HfApi().model_info(name.repository, revision=name.revision, timeout=_TIMEOUT_SECONDS)
    files = sorted(file.rfilename for file in info.siblings or ())
    return Repository(name, info.sha, tuple(files))


def hub_cache() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).absolute()


def repository_folder(repository: str, cache: Path | None = None) -> Path:
    return (cache or hub_cache()) / f"models--{repository.replace('/', '--')}"


@contextmanager
def explained(what: str) -> Iterator[None]:
    # The library lets its HTTP client's errors through, and changes that client between versions.
    try:
        yield
    except ModelError:
        raise
    except Exception as error:
        raise HubError(f"cannot fetch {what}: {_cause(error)}") from error


def _cause(error: BaseException) -> str:
    from huggingface_hub import constants, errors

    # This one says "check your connection" whatever went wrong.
    if isinstance(error, errors.LocalEntryNotFoundError):
        error = error.__cause__ or error
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "that needs the hub, and HF_HUB_OFFLINE is set"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror} (downloads go to {constants.HF_HUB_CACHE})"
    if not isinstance(error, errors.HfHubHTTPError):
        return f"the request to {constants.ENDPOINT} failed ({type(error).__name__}: {error})"

    status = error.response.status_code
    answer = f"the hub answered {status} ({error.server_message or error.response.reason_phrase})"
    if isinstance(error, errors.GatedRepoError):
        return f"{answer}. The model is gated: accept its terms on its page, and {_LOG_IN}"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{answer}. It has no such branch, tag or commit"
    if status == 404 or isinstance(error, errors.RepositoryNotFoundError):
        return f"{answer}. Check the name; if the repository is private, {_LOG_IN}"
    if status in (401, 403):
        return f"{answer}. Access is refused; if it takes another token, {_LOG_IN}"
    return answer
