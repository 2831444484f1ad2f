"""Programs, plans and tokens, to and from the plain values that a channel carries."""

from typing import Any, get_args

import msgspec

from samebits.backends.program import KvGroups, Op, Program
from samebits.core.plan import Candidates, Chunk, Plan, Read, Sampling, Token, Weights

_OPS = {kind.__name__: kind for kind in get_args(Op)}


def describe_program(program: Program) -> list[Any]:
    ops = [(type(op).__name__, op) for op in program.ops]
    return [program.vocab_size, program.max_positions, ops, program.kv_groups()]


def to_program(fields: list[Any]) -> Program:
    ops = [msgspec.convert(op, _OPS[kind]) for kind, op in fields[2]]
    return Program(fields[0], fields[1], ops, msgspec.convert(fields[3], KvGroups))


def to_read(fields: list[Any]) -> Read:
    return Read(Sampling(**fields[0]), *fields[1:])


def to_plan(fields: dict[str, Any]) -> Plan:
    chunks = [
        Chunk(start, tokens, tables, list(map(to_read, reads)), history)
        for start, tokens, tables, reads, history in fields["chunks"]
    ]
    return Plan(fields["number"], Weights(), fields["copies"], chunks)


def to_token(fields: list[Any], weights: Weights) -> Token:
    return Token._make((*fields[:5], weights, fields[6] and Candidates(*fields[6]), fields[7]))
