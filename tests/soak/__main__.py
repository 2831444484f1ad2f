import sys
import tempfile
from pathlib import Path

import click

from soak.deployment import deployed
from soak.ledger import MIB, Ledger
from soak.reference import Reference
from soak.rounds import NUM_CLIENTS, Soak


@click.command()
@click.option("--minutes", default=30.0, type=click.FloatRange(0, min_open=True), show_default=True)
@click.option("--seed", default=0, show_default=True, help="Picks the requests and the order of the faults.")
@click.option("--round_size", default=200, type=click.IntRange(NUM_CLIENTS + 1), show_default=True)
@click.option("--log", type=click.File("w"), help="Where to keep the deployment's log.")
def main(minutes, seed, round_size, log):
    """Load a disaggregated deployment, disturb it, and check every answer. Exits with 1 on a failure."""
    ledger = Ledger(click.echo)
    with tempfile.TemporaryDirectory() as scratch, deployed(Path(scratch)) as (deployment, references):

        def show_progress(number, seconds):
            sizes = (f"{name} {size / MIB:.1f}" for name, size in deployment.resident_bytes().items())
            click.echo(f"round {number} at {seconds:.0f} s; MiB resident: {', '.join(sizes)}")

        try:
            Soak(deployment, Reference(references), ledger, seed, round_size).run(minutes, show_progress)
        finally:
            text = deployment.router.log
            if log:
                log.write(text)
    for line in text.splitlines():
        if "ERROR" in line or "Traceback" in line:
            ledger.fail(f"the deployment logged: {line}")
    if (num_ended := text.count("is started again")) != ledger.num_kills:
        ledger.fail(f"{num_ended} workers ended, and {ledger.num_kills} were killed")
    ledger.close(minutes)
    click.echo(f"Seed {seed}: {len(ledger.failures)} failures.")
    sys.exit(bool(ledger.failures))


main()
