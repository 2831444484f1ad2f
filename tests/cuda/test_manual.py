from manual.pages import runs
from manual.shell import own_shell, settings_of, swap
from model_files import random_model
from support import MODEL, run

from samebits import LLM


@runs(command="sh: samebits serve .* --device cuda")
def test_serving_on_cuda(tmp_path, command):
    """With a tiny random model and pool, which Triton's interpreter can run."""
    random_model(tmp_path, tokenizer=False, vocab_size=301, eos_token_id=None)
    command = f"{swap(command, MODEL, tmp_path)} --skip_tokenizer_init --kv_cache_max_tokens 512"
    params = {"max_tokens": 3, "temperature": 0, "detokenize": False}
    with own_shell(tmp_path).serving(command) as server:
        assert settings_of(server)["device"] == "cuda"
        (choice,) = server.complete(prompt=[5, 6, 7], return_token_ids=True, **params)["choices"]
    with LLM(tmp_path, device="cuda", skip_tokenizer_init=True, kv_cache_config={"max_tokens": 512}) as llm:
        assert choice["token_ids"] == run(llm, [5, 6, 7], **params).token_ids


@runs(command="sh: make bench-gpu")
def test_the_benchmark_lists_its_options(tmp_path, command):
    """No more of it can run without a card."""
    assert "--shape [1b|8b]" in own_shell(tmp_path).become_clone().run(f"{command} ARGS=--help")
