"""The prefill half of a request. It only ever saves time, so whatever goes wrong, it is left out."""

import contextlib
import secrets
from typing import Any

import msgspec

from samebits.client_json import Json
from samebits.cluster.fleet import Fleet
from samebits.cluster.workers import WORKER_FAULTS, Worker, prefix_hashes
from samebits.server.protocol import TokenizeRequest

_TOKENIZE_FIELDS = tuple(TokenizeRequest.model_fields)
# Only the prompt's KV is wanted, so the one token that a prefill draws should cost nothing.
_PREFILL_FIELDS = (
    *_TOKENIZE_FIELDS,
    "cache_salt",
    "priority",
    "prompt_token_ids",
    "token_ids",
    "truncate_prompt_tokens",
)


class Prefill:
    def __init__(self, fleet: Fleet, path: str, body: Json, prompts: list[Any], request_id: str) -> None:
        self._fleet, self._path, self._body, self._request_id = fleet, path, body, request_id
        self._prompts, self._num_tokens = prompts, 0
        self._lease_id = secrets.randbits(52)
        self._holders: list[Worker] = []

    async def hash_prompts(self) -> list[int]:
        """The prefixes of the first prompt, if a group routes by them."""
        fleet, tokens = self._fleet, self._prompts[0]
        if "kv_cache_aware" not in (fleet.prefill.policy, fleet.decode.policy):
            return []
        if not isinstance(tokens, list):
            reply = await self._post(
                await fleet.pick_decoder([]), "/tokenize", self._only(_TOKENIZE_FIELDS) | {"prompt": tokens}
            )
            tokens = reply["tokens"] if reply else []
        self._num_tokens = len(tokens)
        return prefix_hashes(tokens, self._body.get("cache_salt")) if set(map(type, tokens)) <= {int} else []

    async def run(self, decoder: Worker, hashes: list[int]) -> Json:
        """The fields that let the decoder fetch the prompt's KV, or none."""
        # During a pause the decoder has to open the stream, and keep it alive.
        if self._fleet.controls.history.is_holding or self._is_better_local(decoder.num_cached(hashes)):
            return {}
        handoff = {"request_type": "context_only", "disagg_request_id": self._lease_id}
        body = self._only(_PREFILL_FIELDS) | {
            "max_tokens": 1,
            "temperature": 0,
            "disaggregated_params": handoff,
        }
        body["return_token_ids"] = is_chat = "messages" in body
        while worker := self._fleet.prefill.pick(hashes, avoid=self._holders):
            self._holders.append(worker)
            worker.remember(hashes)
            if reply := await self._post(worker, self._path, body):
                self._fleet.handoffs.inc()
                onward = {"request_type": "generation_only", "ctx_usage": reply["usage"]}
                handoffs = [choice["disaggregated_params"] | onward for choice in reply["choices"]]
                return {"disaggregated_params": handoffs} | (
                    {"prompt_token_ids": reply["prompt_token_ids"]} if is_chat else {}
                )
        return {}

    def release(self) -> None:
        """In case no decoder came for the lease. It would otherwise stay until its timeout."""
        while self._holders and not self._fleet.stopped:
            body = {"disagg_request_id": self._lease_id, "count": len(self._prompts)}
            self._fleet.spawn(self._post(self._holders.pop(), "/release_handoff", body))

    def _is_better_local(self, num_cached: int) -> bool:
        body, conditional = self._body, self._fleet.config.conditional_disagg_config
        scores_prompt = body.get("prompt_logprobs") is not None or (
            body.get("echo") and body.get("logprobs") is not None
        )
        if scores_prompt or body.get("max_tokens") == 0:
            return True
        return bool(
            conditional
            and num_cached
            and self._num_tokens - num_cached <= conditional.max_local_prefill_length
        )

    def _only(self, names: tuple[str, ...]) -> Json:
        return {name: self._body[name] for name in names if name in self._body}

    async def _post(self, worker: Worker, path: str, body: Json) -> Json | None:
        with contextlib.suppress(*WORKER_FAULTS):
            async with self._fleet.call(worker, path, msgspec.json.encode(body), self._request_id) as reply:
                content = await reply.read()
                return msgspec.json.decode(content, type=Json) if reply.status == 200 else None
        return None
