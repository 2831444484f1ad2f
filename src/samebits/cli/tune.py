"""`samebits tune`"""

import click

from samebits.config import Settings
from samebits.devices import open_cuda_device, with_device_defaults
from samebits.models.files import ModelFiles
from samebits.models.pretrained import PretrainedModel


@click.command()
@click.argument("model")
@click.option("--revision", help="The branch, tag or commit on the hub.")
@click.option("--dtype", type=click.Choice(["bfloat16", "float32"]), default="bfloat16", show_default=True)
@click.option("--max_num_tokens", type=int, help="The largest step to tune for.  [default: 8192]")
def tune(**options: object) -> None:
    """Find the fastest CUDA kernel configurations for MODEL on this GPU, among those that give the same bits.

    Later starts on the same GPU model use them. Only config.json is read.
    """
    settings = Settings.parse(
        {name: value for name, value in options.items() if value is not None} | {"device": "cuda"}
    )
    program = PretrainedModel(ModelFiles(settings.model, settings.revision), settings.dtype).family.record()
    for line in open_cuda_device(with_device_defaults(settings)).tune_kernels(program):
        click.echo(line)
