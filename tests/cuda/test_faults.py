"""After a fault in a kernel, CUDA fails every later call, so the engine has to stop at the first."""

import pytest
import torch
from model_files import random_model
from support import run

from samebits import LLM, EngineStoppedError
from samebits.backends.cuda.encoding import UploadedStep

SMALL = {"skip_tokenizer_init": True, "max_num_tokens": 16, "kv_cache_config": {"max_tokens": 256}}
EDITED = {"max_tokens": 1, "logits_processor": lambda *_: None}


def fault(*_):
    raise torch.AcceleratorError("an illegal memory access was encountered")


@pytest.mark.parametrize("where", ["launch", "collect", "redraw"])
def test_a_fault_is_a_lost_device(tmp_path, monkeypatch, where):
    random_model(tmp_path, tokenizer=False, vocab_size=301, num_hidden_layers=1)
    download = UploadedStep.download
    downloads = {"launch": [fault], "collect": [lambda _: fault], "redraw": [download, fault]}[where]
    with LLM(tmp_path, device="cuda", **SMALL) as llm:
        monkeypatch.setattr(UploadedStep, "download", lambda step: downloads.pop(0)(step))
        with pytest.raises(EngineStoppedError, match="the GPU has failed: an illegal"):
            run(llm, [1, 2], **EDITED)
