"""A new reader's path: make and pip really install, and the evaluation page runs on what they gave."""

import importlib.metadata
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from manual.pages import runs
from manual.shell import FRUIT, Shell, answer, at, copy_checkout
from support import MODEL

pytestmark = [pytest.mark.install, pytest.mark.timeout(900)]

# The harness reads a folder of a data set's name in place of the hub's. Its tasks stay as they are.
HELLASWAG = [
    {"activity_label": label, "ctx_a": first, "ctx_b": "he", "endings": [*wrong, right], "label": "3"}
    for wrong in [("moon of seven the.", "purple under why.", "of of cheese loud.")]
    for label, first, right in [
        ("Making tea", "A man boils water.", "pours it into a cup."),
        ("Football", "A boy runs to the ball.", "kicks the ball."),
    ]
]
SUM = {"question": "What is 16 + 1?", "answer": "#### 17"}  # Five shots give the answer away.
DATA = {
    "Rowan/hellaswag/train": HELLASWAG,
    "Rowan/hellaswag/validation": HELLASWAG,
    "EleutherAI/lambada_openai/test": [{"text": "He is the President of the United States"}] * 2,
    "openai/gsm8k/train": [SUM] * 5,
    "openai/gsm8k/test": [SUM] * 2,
}
GSM8K_CARD = "---\nconfigs:\n- config_name: main\n---\n"
INSTALL = "pip install ."
HARNESS = r'sh: pip install "lm-eval\[api\]"'
SERVE = f"sh: samebits serve {MODEL} --served_model_name m"


def new_shell(folder):
    """Compiling every module would take most of pip's time."""
    shell = Shell(copy_checkout(folder), PIP_COMPILE="false")
    shell.variables.pop("PYTHONPATH", None)
    return shell


@runs(
    serve="sh: make serve",
    curl="README sh: curl .*",
    verify="sh: .venv/bin/samebits verify .*",
    activate="sh: . .venv/bin/activate",
)
def test_the_readme_in_a_new_clone(tmp_path, expected, serve, curl, verify, activate):
    shell = new_shell(tmp_path)
    with shell.serving(f"{serve} PYTHON={sys.executable}", seconds=600) as server:
        assert answer(server) == expected
        reply = json.loads(shell.run(at(server, curl)))
        assert FRUIT.search(reply["choices"][0]["message"]["content"])
        assert len(re.findall(r"^\w+ +same ", shell.run(at(server, verify)), re.M)) == 7
    assert shell.run(f"{activate}; command -v samebits") == f"{tmp_path}/.venv/bin/samebits\n"


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    """The reader's own environment. Each test adds what its pip lines install."""
    shell = new_shell(tmp_path_factory.mktemp("clone"))
    subprocess.run([sys.executable, "-m", "venv", environment := tmp_path_factory.mktemp("own")], check=True)
    shell.activate(environment).run(INSTALL)
    for name, rows in DATA.items():
        shell.write(f"{name}.jsonl", "\n".join(map(json.dumps, rows)))
    shell.write("openai/gsm8k/README.md", GSM8K_CARD)
    shell.variables["HF_DATASETS_CACHE"] = str(tmp_path_factory.mktemp("datasets"))
    return shell


@runs(install=f"sh: {re.escape(INSTALL)}", extra=r"sh: pip install '\.\[plot\]'")
def test_the_command_and_then_its_plots(reader, small_model, install, extra):
    bench = f"samebits bench {small_model} --num_requests 2 --plot run.png"
    reader.run(bench, status=1)
    reader.run(f"{extra}; {bench}")
    assert (reader.folder / "run.png").read_bytes()[1:4] == b"PNG"


def score(reader, serve, command, metric):
    """The first value in the harness's table. It is offline, so that it can fetch no data set."""
    with reader.serving(serve) as server:
        output = reader.run(f"HF_HUB_OFFLINE=1 {at(server, command)}")
    return float(re.findall(rf"\|{metric} *\|. *\| *([\d.]+)\|", output)[0])


@runs(install=HARNESS, serve=SERVE, command=r"sh: lm_eval .* --tasks hellaswag --batch_size .*")
def test_scoring(reader, install, serve, command):
    reader.run(install)
    assert score(reader, serve, command, "acc") == 1


@runs(install=HARNESS, serve="sh: samebits serve openai-community/gpt2 .*", command="sh: lm_eval .*lambada.*")
def test_gpt2(reader, install, serve, command):
    reader.run(install)
    assert score(reader, serve, command, "acc") == 1


@runs(install=HARNESS, serve=SERVE, command="sh: lm_eval .* --tasks gsm8k .*")
def test_generating_through_chat(reader, install, serve, command):
    reader.run(install)
    assert score(reader, serve, command, "exact_match") == 1


@runs(
    install=HARNESS,
    more="sh: pip install transformers",
    save='sh: python -c "from transformers .*',
    serve=SERVE,
    command="sh: lm_eval .*,tokenizer=tokenizer",
)
def test_scoring_with_a_saved_tokenizer(reader, install, more, save, serve, command):
    reader.run(f"{install}; {more}; {save}")
    assert score(reader, serve, command, "acc") == 1


def link_nvidia_packages(shell):
    """PyTorch's dependencies take 3 GB, and the tests' environment has them already."""
    site_packages = Path(shell.run("python -c 'import site; print(site.getsitepackages()[0])'").strip())
    for distribution in importlib.metadata.distributions():
        if distribution.name.startswith("nvidia-"):
            for file in distribution.files:
                (link := site_packages / file).parent.mkdir(parents=True, exist_ok=True)
                link.unlink(missing_ok=True)  # Packages of one namespace share files.
                link.symlink_to(file.locate())


@runs(command=r"sh: pip install '\.\[cuda\]'")
def test_the_cuda_extra(reader, command):
    check = "python -c 'import samebits.backends.cuda.device'"
    link_nvidia_packages(reader)
    reader.run(check, status=1)
    reader.run(f"{command}; {check}")
