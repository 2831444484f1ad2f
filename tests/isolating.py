"""What `isolated` starts in the new network namespace: pytest, with loopback up and a scratch home."""

import fcntl
import os
import secrets
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

from huggingface_hub.constants import HF_HOME

from samebits.machine import cache_folder

SIOCSIFFLAGS, IFF_UP = 0x8914, 1

with socket.socket() as any_socket:  # `ip link set lo up`, which needs no iproute2 this way.
    fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))

# In /tmp, since Ray keeps Unix sockets there, whose paths must be short.
with tempfile.TemporaryDirectory(dir="/tmp") as home:
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | {
        "HOME": home,
        "HF_HOME": HF_HOME,
        "HF_HUB_OFFLINE": "1",
        "SAMEBITS_CACHE_DIR": str(cache_folder()),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_TMPDIR": home,
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    sys.exit(subprocess.call([sys.executable, "-m", "pytest", *sys.argv[1:]], env=environment))
