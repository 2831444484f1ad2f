"""What every back end has to pass. `--device` chooses one. Nothing here needs the network."""

import os

import pytest
from model_files import random_model

from samebits import LLM


@pytest.fixture(scope="session")
def start(pytestconfig):
    def start(folder, pool=None, **settings):
        defaults = {"device": pytestconfig.option.device, "skip_tokenizer_init": True, "max_num_tokens": 512}
        defaults |= {"speculative_config": None, "kv_cache_config": {"max_tokens": 16_384} | (pool or {})}
        return LLM(folder, **defaults | settings)

    return start


@pytest.fixture(scope="session")
def scale():
    """The first size, or in Triton's interpreter the second."""
    return lambda full, interpreted: interpreted if os.environ.get("TRITON_INTERPRET") else full


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    random_model(folder, tokenizer=False, vocab_size=301, eos_token_id=None)
    return folder
