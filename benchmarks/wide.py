"""Off the standard workloads: options, interfaces, odd shapes and int8."""

import random
import statistics
from dataclasses import replace
from functools import partial

from checkpoints import program_of, three_models
from harness import NO_DRAFTS, command, drive, drive_python, print_table, take_turns
from limits import Ceilings, least_seconds
from servers import serving
from workloads import WORKLOADS, Workload

from samebits import LLM

PERSON = {
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer"},
        "job": {"enum": ["cook", "pilot"]},
    },
    "required": ["name", "age", "job"],
    "additionalProperties": False,
}
# It cannot end within the workload's 128 tokens, so both runs generate as many.
PEOPLE = {"type": "array", "items": {"type": "object", **PERSON}, "minItems": 100}
SAMPLED = {"temperature": 1}
OPTIONS = {
    "Temperature 1": SAMPLED,
    "top_p 0.9": SAMPLED | {"top_p": 0.9},
    "top_k 50, min_p 0.05": SAMPLED | {"top_k": 50, "min_p": 0.05},
    "Three penalties": {"repetition_penalty": 1.1, "presence_penalty": 0.5, "frequency_penalty": 0.5},
    "300 biases": {"logit_bias": dict.fromkeys(range(100, 400), 1)},
    "5 alternatives": {"logprobs": 5},
    "100 alternatives": {"logprobs": 100},
    "16 stops": {"stop": [f"never {number} said" for number in range(16)]},
    "A JSON schema": {"response_format": {"type": "json", "schema": PEOPLE}},
    "Streamed": {"stream": True},
}
SHAPES = [(1, 8, 64), (1, 8000, 64), (3, 500, 100), (7, 77, 77), (13, 1900, 33), (50, 40, 40), (256, 8, 24)]


def options(model, repeats):
    batch = WORKLOADS["batch"]
    with serving(model, {}) as server:
        send = partial(drive, server.url)
        runs = {name: (replace(batch, options=extra), send) for name, extra in ({"": {}} | OPTIONS).items()}
        rates = take_turns(runs, repeats)
    rows = [[name, rates[name], f"{1 - rates[name] / rates['']:.0%}"] for name in OPTIONS]
    print_table(["batch through HTTP", "Tokens/s", "Cost"], rows)


def streaming(model, repeats):
    rows, extra = [], SAMPLED | {"logprobs": 5}
    with serving(model, {}) as server, LLM(model, **NO_DRAFTS) as llm:
        for shape in ((1, 128, 128), (32, 128, 128), (256, 8, 24)):
            streamed = Workload(*shape, extra | {"stream": True}), partial(drive, server.url)
            runs = {"Python": (Workload(*shape, extra), partial(drive_python, llm)), "HTTP": streamed}
            python, http = take_turns(runs, repeats).values()
            rows.append(["{} x {}/{}".format(*shape), python, http, f"{http / python:.0%}"])
    print_table(["With 5 alternatives", "Python", "HTTP, streamed", "Share"], rows)


def shapes(model, repeats):
    columns, ceilings = {}, Ceilings.measure()
    with three_models(model) as models:
        for name, (folder, settings) in models.items():
            with serving(folder, settings) as server:
                columns[name] = [
                    least_seconds(workload, program_of(folder), ceilings)
                    / statistics.median(
                        drive(server.url, workload.bodies(random.Random())).seconds for _ in range(repeats)
                    )
                    for workload in (Workload(*shape) for shape in SHAPES)
                ]
    rows = [
        ["{} x {:,}/{}".format(*shape), *(f"{share:.0%}" for share in shares)]
        for shape, *shares in zip(SHAPES, *columns.values(), strict=True)
    ]
    print_table([f"Share of the limit at {ceilings}", *columns], rows)


def int8(model, repeats):
    rows = []
    with serving(model, {}) as plain, serving(model, {"quantization": "int8"}) as quantized:
        for name in ("single", "batch", "prefill"):
            runs = {
                server.url: (WORKLOADS[name], partial(drive, server.url)) for server in (plain, quantized)
            }
            before, after = take_turns(runs, repeats).values()
            rows.append([name, before, after, f"{after / before:.2f}"])
    print_table(["Tokens/s", "bfloat16", "int8", "Ratio"], rows)


if __name__ == "__main__":
    command([options, streaming, shapes, int8], __doc__)()
