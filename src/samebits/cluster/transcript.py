"""What a client has been streamed so far, so that another worker can go on from exactly there."""

from collections import defaultdict

from samebits.client_json import Json

_PROMPT_FIELDS = ("prompt_token_ids", "prompt_logprobs")


class Transcript:
    def __init__(self, body: Json, num_prompts: int) -> None:
        self._body, self._num_prompts = body, num_prompts
        self._head: Json = {}
        self._tokens: defaultdict[int, list[int]] = defaultdict(list)
        self._greeted: set[int] = set()  # The choices that have had a chunk.
        self._finished: set[int] = set()
        self._chat_prompt: list[int] | None = None
        self._is_contest = False
        self.num_tokens = 0

    def continuation(self) -> Json:
        """The fields that make a worker go on from here. Beams and `best_of` can only start again."""
        body = self._body
        fields: Json = {"prompt_token_ids": self._chat_prompt} if self._chat_prompt else {}
        if self.num_tokens and not self._is_contest:
            before = body.get("resume_token_ids") or [[]] * (self._num_prompts * int(body.get("n") or 1))
            fields["resume_token_ids"] = [tokens + self._tokens[index] for index, tokens in enumerate(before)]
        return fields

    def edit(self, chunk: Json) -> Json | None:
        """A worker's chunk as the client should see it, or None if it says nothing new."""
        if self._head:
            self._drop(chunk, *_PROMPT_FIELDS)
        else:
            self._head = {key: chunk[key] for key in ("id", "created", "request_id") if key in chunk}
            self._chat_prompt = chunk.get("prompt_token_ids") if "messages" in self._body else None
        if chunk["choices"] and not self._take(*chunk["choices"]):
            return None
        if not self._body.get("return_token_ids"):
            for part in (chunk, *chunk["choices"]):
                self._drop(part, "prompt_token_ids", "token_ids", "weight_versions")
        if usage := chunk.get("usage"):
            usage |= {
                "completion_tokens": self.num_tokens,
                "total_tokens": usage["prompt_tokens"] + self.num_tokens,
            }
        return chunk | self._head

    def _take(self, choice: Json) -> bool:
        index, is_opening = choice["index"], "token_ids" not in choice
        if index in self._finished or (is_opening and index in self._greeted):
            return False
        if index in self._greeted:
            self._drop(choice, *_PROMPT_FIELDS)
        self._greeted.add(index)
        self._tokens[index] += choice.get("token_ids", ())
        self.num_tokens += len(choice.get("token_ids", ()))
        self._is_contest = "cumulative_logprob" in choice or self._is_contest
        if choice["finish_reason"]:
            self._finished.add(index)
        return True

    @staticmethod
    def _drop(part: Json, *keys: str) -> None:
        for key in keys:
            part.pop(key, None)
