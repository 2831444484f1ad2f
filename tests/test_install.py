"""The package serves from a new environment outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from live_servers import serving
from support import MESSAGES, MODEL

CHECKOUT = Path(__file__).parents[1]


def wheel(folder):
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, CHECKOUT], check=True)
    return next(folder.glob("*.whl"))


def git_url(folder):
    return f"git+{CHECKOUT.as_uri()}"


@pytest.mark.install
@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", [wheel, git_url])
def test_it_serves_when_installed(source, tmp_path, monkeypatch):
    monkeypatch.setenv("SAMEBITS_CACHE_DIR", str(tmp_path / "cache"))
    subprocess.run(
        [os.environ.get("INSTALL_PYTHON", sys.executable), "-m", "venv", tmp_path / "env"], check=True
    )
    subprocess.run([tmp_path / "env/bin/pip", "install", "--quiet", source(tmp_path / "dist")], check=True)
    with serving(MODEL, command=[tmp_path / "env/bin/samebits"]) as server:
        reply = server.openai.chat.completions.create(
            model="m", messages=MESSAGES, temperature=0, max_tokens=60
        )
    assert "apple" in reply.choices[0].message.content.lower()
    assert not list(tmp_path.glob("env/lib/*/site-packages/torch"))
