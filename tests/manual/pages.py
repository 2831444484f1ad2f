"""The manual's examples, and how a test claims one. `test_coverage.py` fails on any that no test claims."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
FENCE = re.compile(r"^[ >]*(```+|~~~+)(.*)\n((?:.*\n)*?)[ >]*\1$", re.M)
# `samebits serve` with nothing after it is a name, and other engines' commands are not ours to run.
INLINE_COMMAND = re.compile(
    r"([A-Z_]+=\S* )*(make|pip|python3?|pytest|curl|lm_eval|aiperf|guidellm|\.|\S*samebits \w+) "
)


@dataclass(frozen=True)
class Example:
    page: str
    language: str
    text: str

    def __str__(self):
        return f"{self.page} {self.language}: {' '.join(self.text.split())}"


def is_whole(command):
    try:
        shlex.split(command, comments=True)
    except ValueError:  # A quote is open.
        return False
    return not command.endswith("\\\n")


def without_comment(command):
    ends = (found.start() for found in re.finditer(r"(^|\s)#|$", command))
    return next(command[:end] for end in ends if is_whole(command[:end])).strip()


def split_commands(block):
    command = ""
    for line in block.splitlines(keepends=True):
        if is_whole(command := command + line):
            if bare := without_comment(command):
                yield bare
            command = ""
    assert not command, f"this command does not end: {command}"


def read_examples(name, text):
    """Each command of a `sh` block or in the prose, and each other block whole."""
    for _, language, block in FENCE.findall(text):
        for part in split_commands(block) if language == "sh" else [block]:
            yield Example(name, language, part)
    for span in re.findall(r"`([^`]+)`", FENCE.sub("", text)):
        if span.startswith("SUITE="):
            yield Example(name, "sh", f"make bench {span}")
        elif INLINE_COMMAND.match(span):
            yield Example(name, "sh", " ".join(span.split()))


EXAMPLES = [example for page in PAGES for example in read_examples(page.stem, page.read_text())]


def find(pattern):
    """The pattern is for "[PAGE ]LANGUAGE: TEXT", on one line. A repeated text counts once."""
    found = {(e.language, e.text): e for e in EXAMPLES if re.fullmatch(rf"(\S+ )?(?:{pattern})", str(e))}
    assert found, f"the manual has no example like {pattern}"
    return list(found.values())


def runs(**patterns):
    """Runs a test with the text of each example that fits a pattern, as the argument of that name."""

    def claim(test):
        test.examples = []
        for name, pattern in patterns.items():
            examples = find(pattern)
            test.examples += examples
            cases = [pytest.param(example.text, id=f"{example!s:.50}") for example in examples]
            test = pytest.mark.parametrize(name, cases)(test)
        return test

    return claim
