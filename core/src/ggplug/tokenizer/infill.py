"""Prompts for filling in the middle of a text, from the vocabulary's own marks."""

from collections.abc import Mapping

from ggplug.errors import InputError
from ggplug.tokenizer.tokenizer import Part, Tokenizer, check_text

# For each mark: its keys in a file, and its spellings in files that have none.
_MARKS = {
    "prefix": (
        ("fim_pre", "prefix"),
        "<|fim_prefix|> <fim-prefix> <fim_prefix> <｜fim▁begin｜> <PRE> ▁<PRE> <|code_prefix|>",
    ),
    "suffix": (
        ("fim_suf", "suffix"),
        "<|fim_suffix|> <fim-suffix> <fim_suffix> <｜fim▁hole｜> <SUF> ▁<SUF> <|code_suffix|>",
    ),
    "middle": (
        ("fim_mid", "middle"),
        "<|fim_middle|> <fim-middle> <fim_middle> <｜fim▁end｜> <MID> ▁<MID> <|code_middle|>",
    ),
    "repository": (("fim_rep",), "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>"),
    "file": (("fim_sep",), "<|file_sep|>"),
}


def infill_parts(
    tokenizer: Tokenizer, prefix: str, suffix: str, begun: str, files: Mapping[str, str]
) -> list[Part]:
    """`begun` is the start of the middle. Other `files` come first, as Qwen2.5-Coder has them."""
    if not isinstance(files, Mapping):
        raise InputError("files must map names to texts")
    for text in (prefix, suffix, begun, *files, *files.values()):
        check_text(text)
    found = {
        name: tokenizer.mark(roles, spellings.split())
        for name, (roles, spellings) in _MARKS.items()
    }
    marks = {name: token for name, token in found.items() if token is not None}
    if not marks.keys() >= {"prefix", "suffix", "middle"}:
        raise InputError(
            "this model cannot fill in a middle: its vocabulary has no marks such as "
            "<|fim_prefix|>; leave the suffix out, or use a model for code"
        )
    parts: list[Part] = []
    if files and "file" in marks:
        parts += [marks["repository"], "project\n"] if "repository" in marks else []
        for name, text in (*files.items(), ("file", "")):
            parts += [marks["file"], f"{name}\n{text}"]
    elif files:
        parts.append("".join(f"{text}\n\n" for text in files.values()))
    return [*parts, marks["prefix"], prefix, marks["suffix"], suffix, marks["middle"], begun]
