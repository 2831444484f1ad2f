"""From settings to a running engine."""

import logging
from contextlib import ExitStack
from importlib.metadata import version
from typing import NamedTuple

from samebits.backends.canonical_graph import serialize_graph
from samebits.backends.device import ALONE, Device, Seat
from samebits.backends.program import Attention, Program
from samebits.config import KvCacheConfig, Settings
from samebits.core.kv_cache import KvCache
from samebits.core.ngram import NGramProposer
from samebits.core.plan import Runner, Weights
from samebits.core.scheduler import Scheduler
from samebits.core.speculation import Speculator
from samebits.core.step import Limits
from samebits.devices import open_device, with_device_defaults
from samebits.engine.controls import Controls
from samebits.engine.draft_model import DraftModel
from samebits.engine.engine import Engine
from samebits.engine.loading import Loader
from samebits.engine.loop import Loop
from samebits.engine.model_info import ModelInfo
from samebits.engine.model_text import check_same_tokens, find_eos_ids, load_text, sampling_defaults
from samebits.engine.pool_plan import DRAFT_SPARE_TOKENS, PoolPlan, plan_pool
from samebits.engine.updates import Stager
from samebits.errors import StartupError
from samebits.identity import Identity
from samebits.machine import cache_folder
from samebits.models.checkpoint import RandomWeights
from samebits.models.files import ModelFiles
from samebits.models.pretrained import PretrainedModel
from samebits.pipeline.device import Pipeline
from samebits.text.revision import TEXT_REVISION
from samebits.transfer.cluster_key import ClusterKey
from samebits.transfer.exchange import Exchange
from samebits.transfer.tcp import TcpTransport

logger = logging.getLogger(__name__)


class Started(NamedTuple):
    engine: Engine
    model: ModelInfo
    controls: Controls


class _Model(NamedTuple):
    files: ModelFiles
    program: Program
    pretrained: PretrainedModel


def start_engine(settings: Settings, seat: Seat = ALONE) -> Started:
    files, program, pretrained = target = _record(ModelFiles(settings.model, settings.revision), settings)
    draft = _find_draft(settings, target)
    settings = with_device_defaults(settings)
    with ExitStack() as undo:
        device = _open_device(settings, program, seat, undo)
        pool = _plan_pool(settings, device, target, draft)
        tokenizer = load_text(settings, files)
        eos_ids = find_eos_ids(files, tokenizer, program.vocab_size)
        defaults = sampling_defaults(settings, files)
        # Weights are downloaded and read only from here on, after the settings have been validated.
        untied = _untie_head(settings, target), draft and _untie_head(settings, draft)
        if untied[0] is not target or untied[1] is not draft:
            target, draft = untied
            program, pool = target.program, _plan_pool(settings, device, target, draft)
        settings = _with_pool_defaults(settings, pool)
        loader, digests = _load(settings, target, device, pool, undo)
        draft_model = _draft_model(settings, device, seat, program, draft, undo) if draft else None
        speculator = _speculator(settings, device, draft_model)
        parts = {
            "kernels": device.numerics,
            "dtype": settings.dtype,
            "weights": digests,
            "model configuration": serialize_graph(program.ops),
            "tokenizer": tokenizer and (tokenizer.digest, tokenizer.special_tokens),
            "chat template": tokenizer and tokenizer.template and tokenizer.template.identity,
            "grammars": tokenizer and version("llguidance"),
            "text processing": tokenizer and TEXT_REVISION,
            "end-of-sequence ids": sorted(eos_ids),
            "sampling defaults": defaults,
        }
        identity = Identity(parts)
        stager, exchange = Stager(pretrained.family, program, loader), _exchange(settings, pool, identity)
        if exchange:
            undo.callback(exchange.close)
        loop = _assemble(settings, program, pool, identity.fingerprint, loader.runner, speculator, exchange)
        undo.pop_all()

    engine = Engine(loop)
    if isinstance(device, Pipeline):
        device.on_loss = engine.lose_device
    if exchange:
        exchange.transport.serve(engine.leases)
    sizes = (program.vocab_size, pool.max_seq_len, pool.geometry)
    model = ModelInfo(settings, *sizes, eos_ids, defaults, tokenizer, identity, exchange)
    return Started(engine, model, Controls(engine, loop, loader.runner, draft_model, stager, identity))


def _record(files: ModelFiles, settings: Settings, is_draft: bool = False) -> _Model:
    pretrained = PretrainedModel(files, settings.dtype)
    program = pretrained.family.record()
    if windows := settings.kv_cache_config.max_attention_window:
        if len(windows) > (count := sum(isinstance(op, Attention) for op in program.ops)) and not is_draft:
            raise StartupError(f"setting kv_cache_config.max_attention_window: there are only {count} layers")
        program.narrow_windows(windows)
    return _Model(files, program, pretrained)


def _untie_head(settings: Settings, model: _Model) -> _Model:
    """Returns `model` itself, unless its checkpoint overrides `tie_word_embeddings`."""
    if settings.load_format == "dummy":
        return model
    if (program := model.pretrained.untie_distinct_head(model.program)) is model.program:
        return model
    if windows := settings.kv_cache_config.max_attention_window:
        program.narrow_windows(windows)
    return model._replace(program=program)


def _plan_pool(settings: Settings, device: Device, target: _Model, draft: _Model | None) -> PoolPlan:
    room = device.room([model.program for model in (target, draft) if model])
    return plan_pool(settings, target.program, room, draft.program if draft else None)


def _open_device(settings: Settings, program: Program, seat: Seat, undo: ExitStack) -> Device:
    if settings.pipeline_parallel_size == 1:
        if settings.orchestrator_type:
            logger.warning("orchestrator_type has no effect: the one stage runs in this process")
        return open_device(settings, seat)
    pipeline = Pipeline(settings)
    undo.callback(pipeline.close)
    pipeline.start(program, seat)
    return pipeline


def _with_pool_defaults(settings: Settings, pool: PoolPlan) -> Settings:
    cache = settings.kv_cache_config.model_copy(update={"max_tokens": pool.num_tokens})
    return settings.model_copy(update={"max_seq_len": pool.max_seq_len, "kv_cache_config": cache})


def _load(
    settings: Settings, model: _Model, device: Device, pool: PoolPlan, undo: ExitStack
) -> tuple[Loader, dict[str, str]]:
    assert settings.num_threads
    is_dummy = settings.load_format == "dummy"
    source = RandomWeights() if is_dummy else model.pretrained.open_weights(model.program)
    runner = device.open(model.program, pool.geometry)
    undo.callback(runner.close)
    loader = Loader(runner, settings.dtype, settings.num_threads * settings.pipeline_parallel_size)
    digests = loader.stage(source, model.program.weights())
    runner.seal()
    runner.commit()
    return loader, digests


def _exchange(settings: Settings, pool: PoolPlan, identity: Identity) -> Exchange | None:
    if not (config := settings.cache_transceiver_config).backend:
        return None
    key, timeout = ClusterKey(cache_folder()), config.kv_transfer_timeout_ms / 1000
    try:
        transport = TcpTransport(key, config.host, config.port, timeout, pool.block_bytes)
    except OSError as error:
        raise StartupError(f"setting cache_transceiver_config: cannot listen for KV: {error}") from None
    return Exchange(transport, key, config.advertise_host or config.host, timeout, identity)


def _assemble(
    settings: Settings,
    program: Program,
    pool: PoolPlan,
    fingerprint: str,
    runner: Runner,
    speculator: Speculator | None = None,
    exchange: Exchange | None = None,
) -> Loop:
    tiers = pool.open_tiers(fingerprint, exchange)
    cache = KvCache(
        pool.geometry, fingerprint, settings.kv_cache_config.enable_block_reuse, tiers.keeps_blocks
    )
    costs = (program.keys_per_token(), max(pool.geometry.windows))
    limits = Limits(settings.max_batch_size, settings.max_num_tokens, *costs, settings.pipeline_parallel_size)
    scheduler = Scheduler(cache, limits, speculator, Weights(fingerprint=fingerprint))
    return Loop(scheduler, runner, tiers, settings.plans_in_flight)


def _find_draft(settings: Settings, target: _Model) -> _Model | None:
    if not (settings.speculative_config and settings.speculative_config.speculative_model):
        return None
    files = ModelFiles(settings.speculative_config.speculative_model)
    check_same_tokens(settings, target.files, files)
    draft = _record(files, settings, is_draft=True)
    if (size := draft.program.vocab_size) != target.program.vocab_size:
        raise StartupError(
            f"the draft model has {size} token ids, and the target {target.program.vocab_size}"
        )
    return draft


def _speculator(settings: Settings, device: Device, draft_model: DraftModel | None) -> Speculator | None:
    if not (config := settings.speculative_config):
        return None
    proposer = draft_model or NGramProposer(config.max_matching_ngram_size)
    return Speculator(proposer, config.max_draft_len, device.rows_per_pass)


def _draft_model(
    settings: Settings, device: Device, seat: Seat, target: Program, draft: _Model, undo: ExitStack
) -> DraftModel:
    assert settings.max_seq_len
    device = device.beside_first_stage(seat) if isinstance(device, Pipeline) else device
    program, room = draft.program, device.room([draft.program])
    # A small pool will do: a busy step has no room for drafts, and those that do not fit draft nothing.
    num_tokens = min(settings.kv_cache_config.max_tokens or 0, 4 * settings.max_seq_len, room.default)
    num_tokens += DRAFT_SPARE_TOKENS
    max_seq_len = min(settings.max_seq_len, program.max_positions, num_tokens - num_tokens % 32)
    own = {"kv_cache_config": KvCacheConfig(max_tokens=num_tokens), "max_seq_len": max_seq_len}
    settings = settings.model_copy(update=own | {"pipeline_parallel_size": 1})
    pool = plan_pool(settings, program, room)
    runner = _load(settings, draft, device, pool, undo)[0].runner
    loop = _assemble(settings, program, pool, "draft", runner)
    return DraftModel(loop, runner, max_seq_len, cost=program.num_weights() / target.num_weights())
