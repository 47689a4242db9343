"""The heads' logits match transformers', at every depth of real drafts."""

import copy

import numpy as np
import pytest

import ggplug
from ggplug.convert.convert import convert
from ggplug.formats.gguf_reader import read_gguf
from support.seeded_models import GEMMA4, SIZES, seed, seeded_model
from support.seeded_towers import chat_files
from support.speculating import PROMPTS, Guesser, eager, outcomes, texts_of
from support.tiny_model import rewrite, tiny_metadata

TOLERANCE = 1e-3
WORDS = {key: value for key, value in tiny_metadata().items() if key.startswith("tokenizer.")}


def converted(folder):
    convert(folder, folder / "bare.gguf", "F32")
    return rewrite(folder / "bare.gguf", folder / "model.gguf", WORDS)


def guesses(path, device, **loading):
    """For some of the head's runs: the text, how much of that was known, and the logits."""
    types = {"cache_type_k": "f32", "cache_type_v": "f32", "micro_batch": 24, "context": 2048}
    seen, prompts = [], PROMPTS[:2]
    with ggplug.load(
        path, device=device, speculation="mtp", draft_max=3, **types, **loading
    ) as model:
        texts = texts_of(outcomes(model, prompts, max_tokens=14)[0], prompts)
        (head,) = eager(model).drafters
        run, guesser, logits = (
            head.run,
            Guesser(texts),
            model._runner.step.others["head"].outputs["logits"],
        )

        def recorded(drafts):
            outputs = run(drafts, ["logits"])
            seen.extend(
                (list(it.text), it.known, row)
                for it, row in zip(drafts, outputs[logits], strict=True)
            )
            return outputs

        head.run, guess = recorded, head.guess
        # Some guesses must be right, for the cache to be tried after each length of draft.
        head.guess = lambda drafts: guess(drafts) and guesser.guess(drafts)
        assert outcomes(model, prompts, max_tokens=14)[2] > 5
    assert {len(text) - known for text, known, _ in seen} == {0, 1, 2}
    return seen


def assert_close(logits, expected):
    assert np.abs(logits - expected.numpy()).max() < TOLERANCE * expected.std()


@pytest.fixture(scope="module", params=["qwen35", "qwen35moe"])
def qwen(request, tmp_path_factory):
    """transformers has no class for the head, so it is put together from its one-layer model."""
    import torch
    from safetensors.torch import load_file, save_file

    folder = tmp_path_factory.mktemp("qwen")
    model = seeded_model(request.param)
    block = seeded_model(request.param, num_hidden_layers=1, layer_types=["full_attention"])
    width, kind = model.config.hidden_size, type(model.model.norm)
    block.fc = torch.nn.Linear(2 * width, width, bias=False)
    block.pre_fc_norm_embedding, block.pre_fc_norm_hidden = (kind(width, 0.01) for _ in range(2))
    seed(block)
    model.save_pretrained(folder)
    head = {
        "mtp." + name.removeprefix("model."): values.contiguous()
        for name, values in block.state_dict().items()
        if "embed_tokens" not in name and "lm_head" not in name
    }
    save_file(load_file(folder / "model.safetensors") | head, folder / "model.safetensors")

    @torch.no_grad()
    def expected(text, known):
        ids = torch.tensor([text])
        states = model.model(ids[:, : known - 1]).last_hidden_state
        states = torch.cat([torch.zeros(1, 1, width), states], 1)
        for length in range(known, len(text) + 1):
            tokens = block.pre_fc_norm_embedding(model.model.embed_tokens(ids[:, :length]))
            x = block.fc(torch.cat([tokens, block.pre_fc_norm_hidden(states)], 2))
            states = torch.cat([states, block.model(inputs_embeds=x).last_hidden_state[:, -1:]], 1)
        return model.lm_head(states[0, -1])

    return converted(folder), expected


def test_qwens_head(qwen, host_device):
    path, expected = qwen
    for text, known, logits in guesses(path, host_device):
        assert_close(logits, expected(text, known))


def test_qwens_head_beside_a_projector(qwen, tmp_path):
    path, expected = qwen
    projector = chat_files("qwen3_5", tmp_path)[2]
    for text, known, logits in guesses(path, "cpu", mmproj=projector)[:9]:
        assert_close(logits, expected(text, known))


def test_qwens_head_in_a_file_of_its_own(qwen, tmp_path):
    path, expected = qwen
    file = read_gguf(path)
    prefix, blocks = (
        file.metadata["general.architecture"],
        [it for it in file.weights if it.startswith("blk.")],
    )
    keys = {f"{prefix}.block_count": 3, f"{prefix}.nextn_predict_layers": None}
    model = rewrite(path, tmp_path / "m.gguf", keys, {it: None for it in blocks if "blk.3." in it})
    head = rewrite(
        path, tmp_path / "mtp-m.gguf", {}, {it: None for it in blocks if "blk.3." not in it}
    )
    for text, known, logits in guesses(model, "cpu", draft=head)[:9]:
        assert_close(logits, expected(text, known))
    with pytest.raises(ggplug.ModelError, match="give the main model, and this with -md"):
        ggplug.load(head)


@pytest.mark.parametrize("name", ["gemma4", "gemma4moe"])
def test_gemmas_head(name, host_device, tmp_path):
    import torch
    import transformers

    model = seeded_model(name)
    settings = copy.deepcopy(SIZES | GEMMA4) | {"hidden_size": 32, "final_logit_softcapping": None}
    settings |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    settings |= {
        "gemma4": {"num_key_value_heads": 1, "global_head_dim": 512},
        "gemma4moe": {
            "attention_k_eq_v": True,
            "global_head_dim": 64,
            "num_global_key_value_heads": 1,
        },
    }[name]
    config = transformers.Gemma4AssistantConfig(
        text_config=transformers.Gemma4TextConfig(**settings), backbone_hidden_size=64
    )
    assistant = seed(transformers.Gemma4AssistantForCausalLM(config))
    model.save_pretrained(tmp_path / "model")
    assistant.save_pretrained(tmp_path / "head")

    @torch.no_grad()
    def expected(text, known):
        past = model.model(
            torch.tensor([text[: known - 1]]), use_cache=False, return_shared_kv_states=True
        )
        hidden, caches = past.last_hidden_state[:, -1:], dict(past.shared_kv_states)
        # As while it generates, when its cache has kept just what the next token can see.
        reach = settings["sliding_window"] - 1
        caches["sliding_attention"] = tuple(it[:, :, -reach:] for it in caches["sliding_attention"])
        for token in text[known - 1 :]:
            x = torch.cat([model.model.embed_tokens(torch.tensor([[token]])), hidden], 2)
            out = assistant(
                inputs_embeds=x, position_ids=torch.tensor([[known - 1]]), shared_kv_states=caches
            )
            hidden = out.last_hidden_state
        return out.logits[0, 0]

    head = converted(tmp_path / "head")
    for text, known, logits in guesses(converted(tmp_path / "model"), host_device, draft=head):
        assert_close(logits, expected(text, known))
