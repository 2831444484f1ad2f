"""The op graph as JSON data, for the fingerprint.

The keys and type names here are a format, and stay as they are when an op or a field is renamed.
A field at its default is omitted, so a new field changes the fingerprint only of models that use it.
"""

from typing import Any

from samebits.backends.program import (
    Activation,
    Attention,
    Embed,
    Gains,
    GatedLinear,
    Head,
    Linear,
    Mixture,
    Norm,
    Op,
    Projection,
    Value,
    Weight,
)
from samebits.core.geometry import NO_WINDOW

type Json = dict[str, Any]

_ACTIVATION_NAMES = {Activation.NONE: None, Activation.SILU: "silu", Activation.GELU: "gelu_tanh"}


def serialize_graph(ops: list[Op]) -> list[Json]:
    """Describe each op. Its input is the previous op's output, unless `input_op` has another op's index."""
    serialized: list[Json] = []
    producers: dict[Value, int] = {}
    for index, op in enumerate(ops):
        fields = _serialize_op(op)
        if not isinstance(op, Embed):
            # The input of a pipeline stage has no producer among its ops.
            producer = producers.get(op.qkv if isinstance(op, Attention) else op.x, -1)
            fields["input_op"] = None if producer == index - 1 else producer
        if not isinstance(op, Head):
            fields["adds_to_residual"] = op.out.role == "residual" and not isinstance(op, Embed)
            producers[op.out] = index
        serialized.append(_omit_defaults(fields))
    return serialized


def _serialize_op(op: Op) -> Json:
    match op:
        case Embed():
            return {
                "op": "embedding",
                "weight": _serialize_weight(op.table),
                "scale": None if op.scale == 1 else float(op.scale),
                "position_weight": _serialize_weight(op.positions),
            }
        case Norm():
            return {"op": "layer_norm" if op.centered else "rms_norm", **_serialize_norm(op.gains)}
        case Linear() | GatedLinear():
            return {
                "op": "linear" if isinstance(op, Linear) else "gated_linear",
                "projections": [_serialize_projection(projection) for projection in op.projections],
                "activation": _ACTIVATION_NAMES[op.activation],
            }
        case Mixture():
            experts = [(expert.gate, expert.up, expert.down) for expert in op.experts]
            return {
                "op": "moe",
                "router_weight": _serialize_weight(op.router),
                "expert_weights": [list(map(_serialize_weight, weights)) for weights in experts],
                "top_k": op.num_active,
                "renormalize": op.renormalize,
            }
        case Attention():
            return {
                "op": "attention",
                "num_query_heads": op.heads.num_query,
                "num_kv_heads": op.heads.num_kv,
                "head_dim": op.heads.size,
                "rope_frequencies": list(map(float, op.frequencies)),
                "scale": float(op.scale),
                "sliding_window": None if op.window == NO_WINDOW else op.window,
                "qk_norms": op.norms and list(map(_serialize_norm, op.norms)),
            }
        case Head():
            return {"op": "lm_head", "weight": _serialize_weight(op.table)}


def _serialize_weight(weight: Weight | None) -> list[Any] | None:
    return [weight.name, weight.shape] if weight else None


def _serialize_projection(projection: Projection) -> Json:
    weight, bias = _serialize_weight(projection.weight), _serialize_weight(projection.bias)
    return _omit_defaults({"weight": weight, "bias": bias})


def _serialize_norm(norm: Gains) -> Json:
    weight, bias = _serialize_weight(norm.weight), _serialize_weight(norm.bias)
    weight_offset = float(norm.offset) or None
    return _omit_defaults({"weight": weight, "bias": bias, "eps": norm.eps, "weight_offset": weight_offset})


def _omit_defaults(fields: Json) -> Json:
    return {key: value for key, value in fields.items() if value is not None and value is not False}
