from hypothesis import given, settings
from hypothesis import strategies as st

from samebits.text.detokenizer import Detokenizer, TextRules

TOKENS = [b"a", b"b", b"ab", b"ba", b"", b"\xc3", b"\xa9", b"\xa9a", b"b\xc3", b"\xf0\x9f"]


def first_stop(text, stops):
    for end in range(len(text) + 1):
        if matches := [stop for stop in stops if text[:end].endswith(stop)]:
            return text[: end - max(map(len, matches))]
    return None


@settings(max_examples=1000)
@given(
    st.lists(st.integers(0, len(TOKENS) - 1)), st.lists(st.text("abé", min_size=1, max_size=5), max_size=3)
)
def test_released_text_is_final_and_matches_its_tokens(tokens, stops):
    text, released, ending = (
        Detokenizer(TextRules(TOKENS.__getitem__, stop_strings=tuple(sorted(stops)))),
        [],
        None,
    )
    for token in tokens:
        if ending := text.push(token):
            break
        released.append("".join(text.pieces[: text.num_released]))
        assert released[-1] == b"".join(TOKENS[t] for t in tokens[: text.num_released]).decode(
            errors="replace"
        )
    text.close()
    whole, final = b"".join(TOKENS[token] for token in tokens).decode(errors="replace"), "".join(text.pieces)
    assert final == (first_stop(whole, stops) if ending else whole)
    assert (first_stop(whole, stops) is None) == (ending is None)
    assert all(final.startswith(part) for part in released)


def test_text_is_held_only_while_it_could_begin_a_stop():
    text, counts = Detokenizer(TextRules(TOKENS.__getitem__, stop_strings=("aab",))), []
    for token in (1, 0, 0, 0, 5, 6):
        text.push(token)
        counts.append(text.num_released)
    assert counts == [1, 1, 1, 2, 2, 6]
