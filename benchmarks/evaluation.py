"""A five-shot task through stock lm-evaluation-harness, beside its own `--model hf`.

Each question is a passage whose last word is one of four. It needs the extra `test`.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
from checkpoints import MODEL
from harness import print_table
from servers import serving
from workloads import from_file

SHOTS, CHOICES = 5, 4


def write_task(folder, texts):
    starts, _, words = zip(*(text.rpartition(" ") for text in texts), strict=True)
    rows = [
        {"text": start, "choices": words[index : index + CHOICES]}
        for index, start in enumerate(starts[:-CHOICES])
    ]
    files = {"train": rows[:SHOTS], "test": rows[SHOTS:]}
    for split, part in files.items():
        (folder / f"{split}.jsonl").write_text("\n".join(map(json.dumps, part)))
    task = {
        "task": "last_word",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {split: str(folder / f"{split}.jsonl") for split in files}},
        "output_type": "multiple_choice",
        "fewshot_split": "train",
        "fewshot_config": {"sampler": "first_n"},  # The same examples for every question, as in MMLU.
        "test_split": "test",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
    }
    (folder / "last_word.yaml").write_text(json.dumps(task))


def evaluate(folder, kind, arguments):
    """The seconds that the whole command takes, and the accuracy."""
    command = [sys.executable, "-m", "lm_eval", "--model", kind, "--model_args", arguments, "--device", "cpu"]
    command += ["--include_path", folder, "--tasks", "last_word", "--num_fewshot", str(SHOTS)]
    start = time.perf_counter()
    subprocess.run(
        [*command, "--batch_size", "16", "--output_path", folder / kind], check=True, capture_output=True
    )
    seconds, (results,) = time.perf_counter() - start, (folder / kind).rglob("results*.json")
    return [kind, seconds, f"{json.loads(results.read_text())['results']['last_word']['acc,none']:.2f}"]


@click.command(help=__doc__)
@click.option("--model", default=MODEL, show_default=True)
@click.option("--data", type=Path, required=True, help="A JSONL file of passages.")
@click.option("--questions", default=50, show_default=True)
def main(model, data, questions):
    with tempfile.TemporaryDirectory() as name, serving(model, {}) as server:
        write_task(folder := Path(name), from_file(data).texts[: SHOTS + questions + CHOICES])
        ours = f"model={model},base_url={server.url}/v1/completions,num_concurrent=4"
        rows = [evaluate(folder, "local-completions", ours), evaluate(folder, "hf", f"pretrained={model}")]
    print_table([f"{questions} questions", "Seconds", "Accuracy"], rows)


if __name__ == "__main__":
    main()
