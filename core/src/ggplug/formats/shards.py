"""How the files of a split GGUF model are named."""

import re

_SUFFIX = re.compile(r"-([0-9]{5})-of-([0-9]{5})\.gguf\Z")


def shard_names(name: str) -> list[str]:
    """The names of all the files of the model that `name` belongs to, in order."""
    match = _SUFFIX.search(name)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        return [name]
    stem, count = name[: match.start()], int(match[2])
    return [f"{stem}-{number:05}-of-{count:05}.gguf" for number in range(1, count + 1)]


def without_shard_number(name: str) -> str:
    return _SUFFIX.sub(".gguf", name)
