"""A local stage. Its one argument is the descriptor of its connection."""

import os
import socket
import sys

from samebits.pipeline.stage import serve_stage

serve_stage(socket.socket(fileno=int(sys.argv[1])))
os._exit(0)
