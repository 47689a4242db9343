"""The ids of a vocabulary's special tokens, and the flags that put them around a text."""

from ggplug.convert.vocabulary_kinds import Json, kind_of, steps_of
from ggplug.tokenizer.frame import Frame

# GGUF has three places for tokens that end a reply.
_KEYS = {"bos": ["bos"], "eos": ["eos", "eot", "eom"], "unk": ["unknown"], "pad": ["padding"]}


def role_keys(
    tokenizer: Json, settings: Json, configs: list[Json], tokens: list[str], chat_template: str
) -> Json:
    """`configs` may name ids that `settings` does not; the earlier one wins."""
    ids = {text: id_ for id_, text in enumerate(tokens)}

    def candidates(role: str) -> list[int]:
        found = [ids.get(named_token(settings, role) or "")]
        for source in configs:
            value = source.get(f"{role}_token_id")
            found += value if isinstance(value, list) else [value]
        return [id_ for id_ in dict.fromkeys(found) if type(id_) is int and 0 <= id_ < len(tokens)]

    roles = {role: candidates(role) for role in (*_KEYS, "sep", "mask")}
    start, between, end = (
        [id_ for id_ in part if 0 <= id_ < len(tokens)] for part in _frame(tokenizer)
    )
    # llama.cpp can append only the EOS. One that a chat template spells out has to stay as it is.
    if end and end[-1:] != roles["eos"][:1] and "eos_token" in chat_template:
        end = []
    if end:
        roles["eos"] = list(dict.fromkeys([end[-1], *roles["eos"]]))
        roles["bos"] = start or roles["bos"]
    keys: Json = {
        f"{name}_token_id": id_
        for role, names in _KEYS.items()
        for name, id_ in zip(names, roles[role], strict=False)
    }
    keys["add_bos_token"] = bool(roles["bos"] and (start or settings.get("add_bos_token")))
    keys["add_eos_token"] = bool(end)

    # llama.cpp puts the EOS between a pair's texts too. A second BOS there is no separator.
    separators = [id_ for id_ in between[len(end) :] if id_ in end or id_ not in start]
    keys["add_sep_token"] = bool(separators)
    is_bert = kind_of(tokenizer["model"]) == "WordPiece"
    if separators or (end and (is_bert or end == roles["sep"][:1])):
        keys["seperator_token_id"] = (separators or end)[-1]  # llama.cpp's spelling.
        if roles["mask"]:
            keys["mask_token_id"] = roles["mask"][0]
    return keys


def named_token(settings: Json, role: str) -> str | None:
    token = settings.get(f"{role}_token")
    text: str | None = token["content"] if isinstance(token, dict) else token
    return text


def _frame(tokenizer: Json) -> Frame:
    for step in steps_of(tokenizer.get("post_processor")):
        if step["type"] in ("BertProcessing", "RobertaProcessing"):
            start, end = (step["cls"][1],), (step["sep"][1],)
            return Frame(start, end * 2 if step["type"] == "RobertaProcessing" else end, end)
        if step["type"] == "TemplateProcessing":
            single, pair = _gaps(step, "single"), _gaps(step, "pair")
            return Frame(single[0], pair[1] if len(pair) == 3 else (), single[-1])
    return Frame((), (), ())


def _gaps(processor: Json, template: str) -> list[tuple[int, ...]]:
    """The ids before, between and after a template's texts."""
    gaps: list[tuple[int, ...]] = [()]
    for item in processor.get(template, ()):
        if "SpecialToken" in item:
            gaps[-1] += tuple(processor["special_tokens"][item["SpecialToken"]["id"]]["ids"])
        else:
            gaps.append(())
    return gaps
