from functools import cache

from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers

from lakemill_serving.server.text import Detokenizer, StopFilter
from support.serving import tokenizer

TEXT = st.text("the mil 0日本語漢é😀𐀀\u200d\n")


@cache
def sentencepiece():
    """As Llama 2's: bytes for unknown characters, and no space at the start of a text."""
    pieces = ["▁", *"themil", *(f"<0x{byte:02X}>" for byte in range(256))]
    core = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, [], byte_fallback=True))
    core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    core.decoder = decoders.Sequence(steps)
    return core


@given(st.sampled_from(["bytes", "sentencepiece"]), TEXT.filter(bool), TEXT)
def test_pieces_are_whole_characters_that_add_up_to_the_text(kind, prompt, text):
    core = sentencepiece() if kind == "sentencepiece" else tokenizer().backend_tokenizer
    before = core.encode(prompt).ids
    after = core.encode(prompt + text).ids[len(before) :] if kind == "sentencepiece" else core.encode(text).ids
    detokenizer = Detokenizer(core, before)
    assert "".join(map(detokenizer.add, after)) == text
    assert detokenizer.rest() == ""


@given(st.lists(st.integers(1, 280)))
def test_any_tokens_give_what_decoding_them_at_once_gives(ids):
    core = tokenizer().backend_tokenizer
    detokenizer = Detokenizer(core)
    assert "".join(map(detokenizer.add, ids)) + detokenizer.rest() == core.decode(ids)


def test_a_character_that_the_prompt_began_is_completed():
    core = tokenizer().backend_tokenizer
    *before, last = core.encode("a😀").ids
    assert Detokenizer(core, before).add(last) == "😀"


@given(st.sampled_from(["bytes", "sentencepiece"]), TEXT, st.data())
def test_a_prompt_that_is_cut_at_any_token_is_followed_by_the_rest_of_the_text(kind, text, data):
    core = sentencepiece() if kind == "sentencepiece" else tokenizer().backend_tokenizer
    ids = core.encode(text).ids
    cut = data.draw(st.integers(0, len(ids)))
    detokenizer = Detokenizer(core, ids[:cut])
    streamed = "".join(map(detokenizer.add, ids[cut:])) + detokenizer.rest()
    assert text.endswith(streamed)
    assert len(streamed) >= len(text) - len(core.decode(ids[:cut]))


def test_a_stray_byte_after_a_whole_character_is_replaced_and_the_text_goes_on():
    core = sentencepiece()
    ids = [core.token_to_id(piece) for piece in ("t", "<0xC3>", "<0xA9>", "<0xFF>", "h", "▁", "e")]
    assert core.decode(ids) == "t\ufffd\ufffd\ufffdh e"  # the byte spoils its whole run, but "é" has already left
    assert list(map(Detokenizer(core).add, ids)) == ["t", "", "é", "", "\ufffd\ufffd\ufffdh", " ", "e"]


@given(st.lists(st.integers(0, 262)))
def test_text_comes_whole_again_after_any_bytes_under_byte_fallback(ids):
    core = sentencepiece()
    detokenizer = Detokenizer(core)
    assert "".join(map(detokenizer.add, ids + core.encode("the mil").ids)).endswith("the mil")
    assert detokenizer.rest() == ""


@given(st.lists(st.text("ab", max_size=3), min_size=1), st.text("ab", min_size=1, max_size=4))
def test_the_text_before_a_stop_string_is_the_same_however_it_arrives(pieces, stop):
    stops, passed = StopFilter([stop]), ""
    for number, piece in enumerate(pieces, 1):
        passed += "" if stops.stopped else stops.add(piece, last=number == len(pieces))
    before, found, _ = "".join(pieces).partition(stop)
    assert (passed, stops.stopped) == (before, bool(found))
