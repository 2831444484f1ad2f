"""Turns prompts and parameters into a job, or refuses invalid ones. The server adds memory limits."""

import bisect
import hashlib
import secrets
from array import array
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from samebits.conversation import Conversation
from samebits.core.beams import BeamSearch
from samebits.core.plan import Report, Sampling
from samebits.core.sequence import Request, Sequence
from samebits.core.step import Limits
from samebits.engine.handoffs import Role
from samebits.engine.job import Job
from samebits.engine.model_info import ModelInfo
from samebits.engine.prompts import Encoded, Prompt, encode, field_of, reply_style
from samebits.errors import InvalidRequestError
from samebits.sampling_params import LogprobMode, Placement, SamplingParams
from samebits.text.bans import BanPhrases, BanRepeats
from samebits.text.detokenizer import ALL_BANNED, Detokenizer, TextRules
from samebits.text.dialects import ReplyStyle

MAX_CHOICES = 16_384
MAX_HELD_TOKENS = 1 << 27  # Each sequence copies and hashes its prompt when it starts.
COLDEST = 1e-30  # Below this, the inverse of a temperature would overflow fp32.


def make_job(
    model: ModelInfo,
    prompts: list[Prompt],
    params: SamplingParams,
    placement: Placement,
    streaming: bool,
) -> Job:
    role = Role(model, placement.disaggregated_params, len(prompts))
    params = _with_bans(model, role.adapt(_with_defaults(model, params)))
    resumed = _resumed_tokens(model, params, len(prompts))
    job = Job(params, model.settings.stream_interval if streaming else None)
    encoded = [_encode_prompt(model, prompt, params) for prompt in prompts]
    all_ids, job.prompt_text = [prompt.ids for prompt in encoded], encoded[0].text
    _check_total(all_ids, params)
    seeds, salt = _seeds(params, placement, role, len(prompts)), _salt(placement)
    chat = prompts[0] if isinstance(prompts[0], Conversation) else None  # A chat is always alone.
    if chat:
        job.is_chat, job.style = True, reply_style(model, chat, all_ids[0])
    sampling, rules = _sampling(model, params), _text_rules(model, params, job.style)
    guided = _guided_watchers(model, rules, params, chat, job.style)
    new_watcher = guided or partial(Detokenizer, rules)
    num_sequences = 1 if params.use_beam_search else params.width
    for index, (ids, seed) in enumerate(zip(all_ids, seeds, strict=True)):
        request = _request(model, ids, params, replace(sampling, seed=(seed + 2**63) % 2**64 - 2**63))
        request.cache_salt, request.priority, request.is_guided = salt, placement.priority, guided is not None
        role.assign(request, index)
        for tokens in resumed[index * params.n : (index + 1) * params.n] if resumed else [[]] * num_sequences:
            _check_length(model, len(ids) + len(tokens), params, "resume_token_ids")
            _add_sequence(request, new_watcher(), tokens)
        if params.use_beam_search:
            _add_search(model, request, params, rules)
        job.add_request(request)
        job.seeds.append(seed)
    # Every choice repeats its prompt's logprobs, streamed or not, and the engine's speed does not limit that.
    check_entry_count(
        params.n * job.count_prompt_entries(), model.settings.max_response_entries, "prompt_logprobs"
    )
    return job


def check_entry_count(entry_count: int, max_response_entries: int, param: str) -> None:
    if entry_count > max_response_entries:
        raise InvalidRequestError(
            f"{param}: the response would hold {entry_count} entries (choices x tokens x (1 + "
            f"alternatives)), which exceeds max_response_entries={max_response_entries}; lower one of these "
            "factors, or raise the limit",
            param,
            "response_too_large",
        )


def _with_defaults(model: ModelInfo, params: SamplingParams) -> SamplingParams:
    """A validated copy, so the caller may change or reuse the original."""
    given = vars(params)
    return SamplingParams(
        **given | {key: value for key, value in model.sampling_defaults.items() if given[key] is None}
    )


def _with_bans(model: ModelInfo, params: SamplingParams) -> SamplingParams:
    """A phrase of one token is a banned id. Longer ones, and repeats, take a logits processor."""
    phrases = [model.need_tokenizer("bad").encode(phrase, add_special_tokens=False) for phrase in params.bad]
    bad_ids = [*params.bad_token_ids, *(phrase[0] for phrase in phrases if len(phrase) == 1)]
    bans: list[Callable[..., None]] = []
    if longer := tuple(model.check_ids(phrase, "bad") for phrase in phrases if len(phrase) > 1):
        bans.append(BanPhrases(longer))
    if params.no_repeat_ngram_size:
        bans.append(BanRepeats(params.no_repeat_ngram_size))
    if not (bad_ids or bans):
        return params
    processors = [*(params.logits_processor or ()), *bans]
    return params.model_copy(update={"bad_token_ids": bad_ids, "logits_processor": processors or None})


def _guided_watchers(
    model: ModelInfo, rules: TextRules, params: SamplingParams, chat: Conversation | None, style: ReplyStyle
) -> Callable[[], Detokenizer] | None:
    if not (params.guided_decoding or (chat and chat.needs_grammar)):
        return None
    from samebits.engine.guidance import guided_watchers  # Start-up need not wait for llguidance.

    return guided_watchers(model, rules, params.guided_decoding, chat, style)


def _add_sequence(request: Request, watcher: Detokenizer, resumed: list[int]) -> None:
    sequence = Sequence(request, watcher, resumed)
    if resumed and not sequence.ending and watcher.dead_end() not in (None, ALL_BANNED):
        raise InvalidRequestError("resume_token_ids: they do not follow the grammar", "resume_token_ids")


def _seeds(params: SamplingParams, placement: Placement, role: Role, num_prompts: int) -> list[int]:
    if placement.prompt_seeds is None:
        given = (role.seed(index) if params.seed is None else params.seed for index in range(num_prompts))
        return [secrets.randbits(53) if seed is None else seed for seed in given]
    if len(placement.prompt_seeds) != num_prompts or params.seed is not None:
        raise InvalidRequestError(
            "prompt_seeds: must hold one for each prompt, in place of seed", "prompt_seeds"
        )
    return placement.prompt_seeds


def _salt(placement: Placement) -> bytes:
    """A digest, since every sequence hashes it again, and it may be as long as a body."""
    salt = placement.cache_salt
    return hashlib.sha256(salt.encode(errors="surrogatepass")).digest() if salt else b""


def _resumed_tokens(model: ModelInfo, params: SamplingParams, num_prompts: int) -> list[list[int]]:
    num_choices = num_prompts * params.n
    if num_prompts * params.width > MAX_CHOICES:
        raise InvalidRequestError(f"n: prompts times n, or best_of, must not exceed {MAX_CHOICES}", "n")
    if params.resume_token_ids is None:
        return []
    if len(params.resume_token_ids) != num_choices:
        message = f"resume_token_ids: must hold one list for each choice, so {num_choices} in all"
        raise InvalidRequestError(message, "resume_token_ids")
    if params.max_tokens is not None and max(map(len, params.resume_token_ids)) > params.max_tokens:
        message = f"resume_token_ids: they count as generated, and max_tokens is {params.max_tokens}"
        raise InvalidRequestError(message, "resume_token_ids")
    return [model.check_ids(tokens, "resume_token_ids") for tokens in params.resume_token_ids]


def _encode_prompt(model: ModelInfo, prompt: Prompt, params: SamplingParams) -> Encoded:
    param = field_of(prompt)
    ids, text = encode(model, prompt, params.add_special_tokens, must_fit=not params.truncate_prompt_tokens)
    if not ids:
        raise InvalidRequestError(f"{param}: must hold at least one token", param)
    length = min(len(ids), params.truncate_prompt_tokens or len(ids))
    _check_length(model, length, params, param)  # Before the next prompt is tokenized.
    return Encoded(model.check_ids(ids[-length:], param), text)


def _check_total(all_ids: list[list[int]], params: SamplingParams) -> None:
    if params.width * sum(map(len, all_ids)) > MAX_HELD_TOKENS:
        message = f"n: prompt tokens times n, or best_of, must not exceed {MAX_HELD_TOKENS}"
        raise InvalidRequestError(message, "n")


def _check_length(model: ModelInfo, length: int, params: SamplingParams, param: str) -> None:
    # Resumed tokens may themselves have filled the context.
    needs_room = params.max_tokens != 0 and param != "resume_token_ids"
    if length + needs_room > model.max_seq_len:
        room = " and leave room for an answer" if needs_room else ""
        message = f"{param}: {length} tokens cannot fit in the context of {model.max_seq_len}{room}"
        raise InvalidRequestError(message, param, "context_length_exceeded")


def _request(model: ModelInfo, ids: list[int], params: SamplingParams, sampling: Sampling) -> Request:
    if params.prompt_ignore_length is None:
        sampling = replace(sampling, count_from=len(ids))
    else:
        ignored = min(params.prompt_ignore_length, len(ids))
        sampling = replace(sampling, repeat_from=ignored, count_from=ignored)
    scoring = None
    if params.prompt_logprobs is not None or params.return_context_logits:
        report = Report.RAW if params.logprobs_mode == LogprobMode.RAW else Report.TEMPERATURE
        # The best alternative is always found, for the later requests that reuse these scores.
        scoring = Sampling(
            temperature=sampling.temperature, report=report, num_top=params.prompt_logprobs or 1
        )
    limit = model.max_seq_len if params.max_tokens is None else len(ids) + params.max_tokens
    request = Request(array("i", ids), sampling, min(limit, model.max_seq_len), scoring)
    request.edits_logits = bool(params.logits_processor)
    first = 1 if params.return_context_logits else len(ids)
    if params.return_context_logits or params.return_generation_logits:
        request.kept_logits = range(
            first, request.max_length if params.return_generation_logits else len(ids) + 1
        )
    return request


def _add_search(model: ModelInfo, request: Request, params: SamplingParams, rules: TextRules) -> None:
    """Refused by its worst case, so that whether it runs does not depend on the load."""
    width, prompt, geometry = params.width, len(request.prompt), model.geometry
    seats = Limits(model.settings.max_batch_size, model.settings.max_num_tokens).num_seats
    if width > seats:
        raise InvalidRequestError(
            f"best_of: at most {seats} beams fit (max_batch_size, max_num_tokens)", "best_of"
        )
    if not geometry.fits_search(width, prompt, end := request.max_length):
        widest = bisect.bisect(
            range(1, width), False, key=lambda fewer: not geometry.fits_search(fewer, prompt, end)
        )
        longest = bisect.bisect(
            range(prompt + 1, end), False, key=lambda at: not geometry.fits_search(width, prompt, at)
        )
        shorter = f", or {width} with max_tokens {longest}" if longest else ""
        raise InvalidRequestError(f"best_of: the KV cache fits a width of {widest}{shorter}", "best_of")
    widths = tuple(params.beam_width_array or [width])
    request.search = BeamSearch(
        widths, params.length_penalty, params.early_stopping, params.beam_search_diversity_rate
    )
    # Enough that `width` can go on though many end, and few enough to list quickly.
    count = min(width + max(width, min(len(rules.stop_ids), 64)), model.vocab_size)
    request.sampling = replace(
        request.sampling, greedy=True, top_k=0, top_p=1.0, min_p=0.0, num_candidates=count
    )


def _sampling(model: ModelInfo, params: SamplingParams) -> Sampling:
    assert params.logprobs_mode
    sampling = Sampling(
        repetition_penalty=params.repetition_penalty or 1.0,
        presence_penalty=params.presence_penalty,
        frequency_penalty=params.frequency_penalty,
        bias_tokens=array("i", model.check_ids(list(params.logit_bias), "logit_bias")),
        bias_values=array("f", params.logit_bias.values()),
        report=Report.NOTHING
        if params.logprobs is None and not params.is_contest
        else Report[params.logprobs_mode.name],
        num_top=params.logprobs or 0,
    )
    knobs = (params.temperature, params.top_k, params.top_p, params.min_p)
    if params.temperature == 0 or all(knob is None for knob in knobs):
        return sampling
    return replace(
        sampling,
        greedy=params.top_k == 1 or params.top_p == 0 or params.min_p == 1,
        temperature=max(params.temperature or 1.0, COLDEST),
        top_k=params.top_k if params.top_k and 0 < params.top_k < model.vocab_size else 0,
        top_p=1.0 if params.top_p is None else params.top_p,
        min_p=params.min_p or 0.0,
    )


def _text_rules(model: ModelInfo, params: SamplingParams, style: ReplyStyle) -> TextRules:
    tokenizer = model.need_tokenizer("stop") if params.stop else model.tokenizer
    special = tokenizer.special_ids if tokenizer and params.skip_special_tokens else {}
    eos_ids, markers = model.eos_ids, style.markers
    if params.end_id is not None:
        eos_ids = frozenset(model.check_ids([params.end_id], "end_id") if params.end_id >= 0 else [])
    # A hidden token adds no text to match, so a stop string that spells one stops at its id.
    spelled = {
        special[stop]: stop for stop in params.stop if special.get(stop, model.vocab_size) < model.vocab_size
    }
    rules = TextRules(
        token_bytes=tokenizer.token_bytes if tokenizer and params.detokenize else lambda _: b"",
        hidden_ids=frozenset(id for text, id in special.items() if text not in markers),
        stop_ids={
            **dict.fromkeys(() if params.ignore_eos else eos_ids),
            **spelled,
            **{token: token for token in model.check_ids(params.stop_token_ids, "stop_token_ids")},
        },
        stop_strings=tuple(sorted(params.stop)),
        include_stop=params.include_stop_str_in_output,
        min_tokens=params.min_tokens,
        bad_ids=tuple(set(model.check_ids(params.bad_token_ids, "bad_token_ids"))),
    )
    if len(Detokenizer(rules).banned(0)) == model.vocab_size:
        param = "bad_token_ids" if rules.bad_ids else "stop_token_ids"
        raise InvalidRequestError(
            f"{param}: with min_tokens and all bans, they leave no token to draw", param
        )
    return rules
