import runpy

from manual.pages import EXAMPLES, ROOT, read_examples

# Some are in other runs than this one: those of Ray, CUDA, installing and the load tools.
FILES = [*ROOT.glob("tests/manual/test_*.py"), *ROOT.glob("tests/*/test_manual.py")]
PAGE = """Run `make new`, `A=1 samebits chat M` or `samebits serve`, with `max_tokens`.

```sh
one \\
  --flag  # It's a comment

# So is this
two "a # b
c"
```

  ~~~
  `make hidden`
  ~~~
"""


def test_every_example_is_run_by_a_test():
    tests = [
        test for path in FILES for name, test in runpy.run_path(path).items() if name.startswith("test_")
    ]
    claimed = {
        (example.language, example.text) for test in tests for example in getattr(test, "examples", ())
    }
    assert [str(example) for example in EXAMPLES if (example.language, example.text) not in claimed] == []


def test_blocks_of_any_kind_and_commands_in_prose_are_found():
    assert [(example.language, example.text) for example in read_examples("page", PAGE)] == [
        ("sh", "one \\\n  --flag"),
        ("sh", 'two "a # b\nc"'),
        ("", "  `make hidden`\n"),
        ("sh", "make new"),
        ("sh", "A=1 samebits chat M"),
    ]
