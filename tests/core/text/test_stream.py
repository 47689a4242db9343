import random

import pytest

from ggplug.errors import InputError
from ggplug.tokenizer.stream import TextStream


def spelled_in_bytes(tokenizer, text):
    token_of = {tokenizer.piece(token): token for token in range(tokenizer.size)}
    return [token_of[bytes([byte])] for byte in text.encode()]


def test_an_emoji_over_four_tokens(tokenizer):
    stream = TextStream(tokenizer)
    assert list(map(stream.push, spelled_in_bytes(tokenizer, "🦙"))) == ["", "", "", "🦙"]


def test_a_stop_string_over_three_tokens(tokenizer):
    stream = TextStream(tokenizer, ["END"])
    shown = list(map(stream.push, spelled_in_bytes(tokenizer, "aEEND!")))
    assert (shown, stream.finish(), stream.stopped) == (["a", "", "E", "", "", ""], "", "END")


def test_a_reply_that_ends_on_half_a_stop_string(tokenizer):
    stream = TextStream(tokenizer, "END")
    shown = list(map(stream.push, spelled_in_bytes(tokenizer, "aEN🦙")[:-1]))
    assert ("".join(shown), stream.finish(), stream.stopped) == ("a", "EN\ufffd", None)


def test_only_a_continuation_keeps_sentencepieces_space(tokenizer):
    ids = tokenizer.encode(" the world")
    reply, continuation = TextStream(tokenizer, starts_text=True), TextStream(tokenizer)
    assert "".join(map(reply.push, ids)) == " the world"
    assert "".join(map(continuation.push, ids)) == " " * tokenizer.adds_space + " the world"


def test_streamed_equals_unstreamed(tokenizer, mixed_text):
    rng, stops_seen = random.Random(0), 0
    source = tokenizer.encode(mixed_text)
    for _ in range(1500):
        start = rng.randrange(len(source) - 12)
        ids = [
            token if rng.random() < 0.8 else rng.randrange(tokenizer.size)
            for token in source[start : start + 12]
        ]
        text = tokenizer.decode(ids)
        # Stop strings that occur, and ones of which only a beginning does.
        starts = rng.choices(range(len(text)), k=rng.randrange(4))
        stop = [text[at : at + rng.randint(1, 8)] + rng.choice(["", "§"]) for at in starts]
        expected, stopped = text, False
        for end in range(len(text) + 1):
            if lengths := [len(s) for s in stop if text[:end].endswith(s)]:
                expected, stopped = text[: end - max(lengths)], True
                break
        stream = TextStream(tokenizer, stop, starts_text=True)
        assert "".join(map(stream.push, ids)) + stream.finish() == expected
        assert bool(stream.stopped) == stopped
        stops_seen += stopped
    assert 300 < stops_seen < 1200


@pytest.mark.parametrize("stop", [[""], [1], 5])
def test_bad_stop_strings(tokenizer, stop):
    with pytest.raises(InputError, match="stop strings"):
        TextStream(tokenizer, stop)
