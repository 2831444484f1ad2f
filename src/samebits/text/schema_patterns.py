"""Translates a JSON Schema `pattern` into patterns that llguidance compiles, which have no look-around."""

import functools
import itertools
import re
from collections.abc import Iterable

from llguidance import LLMatcher, LLTokenizer, regex_to_lark

ANY_CHARACTER = r"[\s\S]"
MAX_EXCLUDED_LENGTH = 64  # Characters of one alternative in a negative lookahead. Each nests a group.
MAX_TRIE_DEPTH = 32

# An escape, a character class, the opening of a group, or one character.
_TOKEN = re.compile(
    r"\\(?:[pPu]\{[\w=]*+\}|u\w{4}|x\w\w|.)|\[(?:\\.|[^\]\\])*+\]?|\(\?(?:<?[=!]|:)|.", re.DOTALL
)
_LOOKAROUNDS = ("(?=", "(?!", "(?<=", "(?<!")
_ECMA_TOKENS = {".": r"[^\n\r\u2028\u2029]", "[^]": ANY_CHARACTER, r"\S": r"[^\s\uFEFF]"}
_ECMA_WILDCARDS = (_ECMA_TOKENS["."], ANY_CHARACTER)
# llguidance reads these as ASCII, and pydantic as Unicode. A negated class then matches too much.
_UNICODE_TOKENS = {r"\D": r"\P{Nd}", r"\W": r"[^\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\p{Join_Control}]"}
_ANCHORS = {r"\A": "^", r"\Z": "$", r"\z": "$"}
_OPERATORS = {*"^$|()*+?{}", r"\b", r"\B", "(?:", *_LOOKAROUNDS}


def translate_pattern(pattern: str, is_ecma: bool) -> list[str]:
    """A string that matches all of the results matches `pattern`. Other look-arounds are left in place."""
    tokens = _TOKEN.findall(pattern)
    if is_ecma:
        tokens = list(itertools.starmap(_translate_ecma_token, itertools.pairwise([*tokens, ""])))
    else:
        tokens = [_UNICODE_TOKENS.get(token, token) for token in tokens]
    if r"\Z" in tokens or any(token in _LOOKAROUNDS for token in tokens):
        tokens = [_ANCHORS.get(token, token) for token in tokens]
        if len(_split_alternatives(tokens)) == 1:
            return _split_lookarounds(tokens)
    return ["".join(tokens)]


def _translate_ecma_token(token: str, next_token: str) -> str:
    if (translated := _ECMA_TOKENS.get(token, token)) in _ECMA_WILDCARDS and next_token not in ("*", "+"):
        return rf"[{translated}&&[\x00-\uFFFF]]"  # JavaScript counts any other code point as two characters.
    if token.startswith("[") and token != "[^]":  # Rust reads a [ in a class as the start of another.
        return "[" + re.sub(r"(\\.)|\[", lambda match: match[1] or r"\[", token[1:], flags=re.DOTALL)
    return translated


def _get_depths(tokens: list[str]) -> Iterable[int]:
    """The number of open groups after each token."""
    return itertools.accumulate(token.startswith("(") - (token == ")") for token in tokens)


def _split_alternatives(tokens: list[str]) -> list[list[str]]:
    alternatives: list[list[str]] = [[]]
    for token, depth in zip(tokens, _get_depths(tokens), strict=True):
        if token == "|" and depth == 0:
            alternatives.append([])
        else:
            alternatives[-1].append(token)
    return alternatives


def _split_lookarounds(tokens: list[str]) -> list[str]:
    """Lookaheads at the start, and a one-character lookbehind at the end, become patterns of their own."""
    patterns = []
    match tokens:
        case [*head, "(?<!", character, ")", "$"] if character not in _OPERATORS:
            tokens = [*head, "$"]
            patterns.append(f"^$|{_negate_character(character)}$")
    if tokens[0] in _LOOKAROUNDS[:2]:
        tokens = ["^", *tokens]  # A match at index 0 is a match.
    if tokens[0] != "^":
        return ["".join(tokens), *patterns]
    start = 1
    for end in (index for index, depth in enumerate(_get_depths(tokens)) if index and not depth):
        body = tokens[start + 1 : end]
        if tokens[start] not in _LOOKAROUNDS[:2] or tokens[end + 1 : end + 2] in (["?"], ["*"], ["{"]):
            break
        if tokens[start] == "(?=":
            patterns.append(f"^(?:{''.join(body)})")
        elif all(negations := list(map(_negate_prefix, _split_alternatives(body)))):
            patterns += negations
        else:
            break
        start = end + 1
    return ["^" + "".join(tokens[start:]), *patterns]


def _negate_character(token: str) -> str:
    if token == ".":
        return r"\n"
    return f"[^{re.escape(token) if len(token) == 1 else token}]"


def _negate_prefix(tokens: list[str]) -> str:
    """A pattern for strings that do not start with a match of `tokens`. Empty for an unsupported form."""
    tokens = tokens[1:] if tokens[:1] == ["^"] else tokens
    is_search = tokens[1:2] == ["*"] and tokens[0] in (".", *_ECMA_WILDCARDS)
    match tokens[2:] if is_search else None:
        case [first] if first not in _OPERATORS:
            return f"^{_negate_character(first)}*$"
        case [first, "$"] if first not in _OPERATORS:
            return f"^$|{_negate_character(first)}$"
        case [first, second] if not {first, second} & _OPERATORS:
            not_first = _negate_character(first)
            return f"^(?:{not_first}|{first}[{not_first}&&{_negate_character(second)}])*{first}?$"
    match tokens:
        case [character, "*", "$"] if character not in _OPERATORS:
            return _negate_character(character)
        case [character, "+", "$"] if character not in _OPERATORS:
            return f"^$|{_negate_character(character)}"
    is_whole = tokens[-1:] == ["$"]
    characters = tokens[:-1] if is_whole else tokens
    if _OPERATORS.intersection(characters) or len(characters) > MAX_EXCLUDED_LENGTH:
        return ""
    rest = ANY_CHARACTER if is_whole else ""
    for character in reversed(characters):
        rest = f"(?:$|{_negate_character(character)}{f'|{character}{rest}' if rest else ''})"
    return rest and f"^{rest}"


def build_trie_pattern(words: Iterable[str]) -> str:
    """Matches exactly `words`. With common prefixes merged, a lexer step does not visit every word."""

    def build_node(suffixes: list[str], depth: int) -> str:
        if len(suffixes) == 1 or depth == MAX_TRIE_DEPTH:
            branches = list(map(re.escape, suffixes))
        else:
            groups = itertools.groupby(suffixes, lambda suffix: suffix[:1])
            branches = [
                re.escape(first) + build_node([suffix[1:] for suffix in group], depth + 1)
                for first, group in groups
            ]
        return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"

    return build_node(sorted(set(words)), 0)


@functools.cache
def _get_byte_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte")


def is_subset(inner: str, outer: str) -> bool:
    """Whether every full match of `inner` is provably a full match of `outer`."""
    inner, outer = regex_to_lark(inner, "dw"), regex_to_lark(outer, "dw")
    source = f'start: DIFFERENCE\nDIFFERENCE: (/{inner}/ & ~/{outer}/) "."'
    matcher = LLMatcher(_get_byte_tokenizer(), source, log_level=0)
    matcher.compute_bitmask()
    return matcher.get_error().startswith("NoExtension")
