"""Judges answers against plain servers, one for each checkpoint, that run one request at a time."""

from typing import NamedTuple

from soak.load import ask


class Answer(NamedTuple):
    kind: str
    body: dict
    choices: list
    allowed: range  # From the version that all workers had at the start, to the last one sent by the end.

    @property
    def versions(self):
        return sorted({version for choice in self.choices for version in _versions(choice)})


class Reference:
    def __init__(self, servers):
        self._servers = servers

    def fault(self, answer):
        """What is wrong with an answer, or None."""
        for versions in map(_versions, answer.choices):
            if versions != sorted(versions) or not set(versions) <= set(answer.allowed):
                return f"its weight versions are {versions}, and should rise within {answer.allowed}"
        if answer.kind == "scoring" and len(answer.versions) != 1:
            return f"its scores have the weight versions {answer.versions}, and must have exactly one"
        if len(answer.versions) <= 1:
            return self._check_whole(answer)
        return self._check_beams(answer) if answer.kind == "beams" else self._check_runs(answer)

    def _ask(self, version, body):
        return ask(self._servers[version % len(self._servers)], body)

    def _check_whole(self, answer):
        expected = self._ask((answer.versions or answer.allowed)[0], answer.body)
        for found, wanted in zip(answer.choices, expected, strict=False):
            for key in sorted((found.keys() | wanted.keys()) - {"weight_versions", "prompt_weight_versions"}):
                if found.get(key) != wanted.get(key):
                    return f"{key} of choice {found['index']} is {found.get(key)}, not {wanted.get(key)}"
        return None if len(answer.choices) == len(expected) else "a choice is missing or extra"

    def _check_runs(self, answer):
        """Each run of one version is what those weights give, when handed the tokens before it."""
        for version in answer.versions:
            spans = [_span(choice, version) for choice in answer.choices]
            before = [c["token_ids"][: span.start] for c, span in zip(answer.choices, spans, strict=True)]
            expected = self._ask(version, answer.body | {"resume_token_ids": before})
            for found, span, wanted in zip(answer.choices, spans, expected, strict=True):
                run, rest = _records(found)[span], _records(wanted)
                is_last = _versions(found)[-1:] == [version]
                if run != (rest if is_last else rest[: len(run)]):
                    return f"choice {found['index']} differs in its run of version {version}"
                if is_last and found["finish_reason"] != wanted["finish_reason"]:
                    return f"choice {found['index']} ends with {found['finish_reason']}"
        return None

    def _check_beams(self, answer):
        """No one server would make this search, but each token has the score that its weights give it."""
        prompt = answer.body["prompt"]
        for found in answer.choices:
            if len(found["token_ids"]) != answer.body["max_tokens"]:
                return f"beam {found['index']} is cut short"
            body = {"prompt": prompt + found["token_ids"], "echo": True, "logprobs": 1, "max_tokens": 0}
            for version in answer.versions:
                [scored], span = self._ask(version, body | {"stream": False}), _span(found, version)
                if _entries(found)[span] != _entries(scored)[len(prompt) :][span]:
                    return f"beam {found['index']} differs in its run of version {version}"
        return None


def _versions(choice):
    """A scoring request has versions only for its prompt, and any other only for its output."""
    return list(map(int, choice.get("prompt_weight_versions") or choice["weight_versions"]))


def _span(choice, version):
    versions = _versions(choice)
    start = sum(other < version for other in versions)
    return slice(start, start + versions.count(version))


def _entries(choice):
    """Each token's logprobs, in either route's form."""
    match choice["logprobs"]:
        case None:
            return [None] * len(choice["token_ids"])
        case {"content": entries}:
            return entries
        case columns:
            return list(zip(columns["token_logprobs"], columns["top_logprobs"], strict=True))


def _records(choice):
    return list(zip(choice["token_ids"], _entries(choice), strict=True))
