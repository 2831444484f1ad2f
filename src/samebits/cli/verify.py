"""`samebits verify`"""

import asyncio
import json
import random
import sys
from dataclasses import asdict
from typing import Any

import click

from samebits.audit.checks import CHECKS, Checks
from samebits.audit.comparison import Split
from samebits.audit.findings import Finding, run_check
from samebits.audit.subject import Subject
from samebits.bench.client import Endpoint, connect
from samebits.cli.remote import count_option, endpoint_options
from samebits.cli.terminal import one_line, table
from samebits.errors import SamebitsError
from samebits.progress import Bar


class _NoVerdict(click.ClickException):
    exit_code = 2  # As `diff` has it, so that a script can tell trouble from a difference.


@click.command()
@click.argument("url")
@click.option("--check", "names", type=click.Choice(CHECKS), multiple=True, help="Run only this; repeatable.")
@count_option("--prompts", "num_prompts", default=3, help="Prompts in each check.")
@count_option("--repeats", "num_repeats", default=2, help="Times that a prompt is repeated.")
@count_option("--max_tokens", default=32, help="Tokens in an answer.")
@count_option("--concurrency", type=click.IntRange(2), default=16, help="Requests open at once, under load.")
@count_option("--max_model_len", help="The context that prompts must fit.  [default: as the server lists it]")
@click.option("--json", "as_json", is_flag=True, help="Print the findings as JSON.")
def verify(
    url: str, api_key: str | None, model: str | None, timeout: float, as_json: bool, **options: Any
) -> None:
    """Audit whether the server at URL repeats its tokens and logprobs.

    It can be any OpenAI-compatible server. The exit status is 1 for a difference, and 2 if the audit failed.
    """
    try:
        model, findings = asyncio.run(_audit(Endpoint(url, api_key, model, timeout), **options))
    except SamebitsError as error:
        raise _NoVerdict(str(error)) from None
    verdict, sentence = _verdict(findings)
    if as_json:
        report = {"url": url, "model": model, "verdict": verdict, "checks": list(map(asdict, findings))}
        click.echo(json.dumps(report, indent=2))
    else:
        click.echo("\n\n".join([one_line(f"{model} at {url}"), *_describe(findings), sentence]))
    sys.exit({"same": 0, "differs": 1, "unknown": _NoVerdict.exit_code}[verdict])


verify.params += endpoint_options()


async def _audit(
    endpoint: Endpoint, names: tuple[str, ...], max_tokens: int, max_model_len: int | None, **sizes: int
) -> tuple[str | None, list[Finding]]:
    async with connect(endpoint) as client:
        subject = Subject(client, max_tokens, max_model_len)
        await subject.learn_dialect()
        checks, findings = Checks(subject, random.Random(), **sizes), []
        with Bar(dict.fromkeys(names or CHECKS), unit="check", leave=False, disable=None) as progress:
            for name in progress:
                progress.set_description(name)
                findings.append(await run_check(name, CHECKS[name](checks)))
        return client.model, findings


def _verdict(findings: list[Finding]) -> tuple[str, str]:
    results, total = [finding.result for finding in findings], len(findings)
    if differing := results.count("differs"):
        return "differs", f"Not reproducible: {differing} of {total} checks found a difference."
    if failed := results.count("failed"):
        return "unknown", f"No verdict: {failed} of {total} checks failed."
    if ran := total - results.count("cannot run"):
        return "same", f"No difference found; {ran} of {total} checks ran."
    return "unknown", "No verdict: no check could run."


def _describe(findings: list[Finding]) -> list[str]:
    rows = [["Check", "Result", "Pairs that differ", "First differing token", "Largest logprob gap"]]
    for finding in findings:
        gap, split = finding.largest_logprob_gap, finding.first_difference
        pairs = f"{finding.differing_pairs} of {finding.pairs}" if finding.pairs else "-"
        place = _place(split) if split else "none" if finding.pairs else "-"
        rows.append([finding.check, finding.result, pairs, place, "-" if gap is None else f"{gap:.2g}"])
    notes = "\n".join(one_line(f"{finding.check}: {finding.note}") for finding in findings if finding.note)
    return [table(rows, "<<><>"), *([notes] if notes else [])]


def _place(split: Split) -> str:
    expected, found = (
        "the end" if side is None else repr(side[:24]) for side in (split.expected, split.found)
    )
    return f"{split.unit} {split.index}: {expected} / {found}"
