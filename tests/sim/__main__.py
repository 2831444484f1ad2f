import logging
from collections import Counter

import click

from sim.world import simulate


@click.command()
@click.option("--first", default=0, show_default=True)
@click.option("--count", default=20_000, show_default=True)
def main(first, count):
    """Run the simulator on COUNT seeds."""
    logging.disable()
    happened = Counter(event for seed in range(first, first + count) for event in simulate(seed))
    print(
        f"{count} seeds are clean. Those with:",
        *(f"{n:7} {name}" for name, n in sorted(happened.items())),
        sep="\n",
    )


main()
