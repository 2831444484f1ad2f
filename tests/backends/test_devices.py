import pytest
from support import ids

from samebits import LLM, StartupError, devices


def test_cuda_without_the_extra_says_what_to_install(small_model, monkeypatch):
    monkeypatch.setattr(devices, "find_spec", lambda name: name != "triton")
    with pytest.raises(StartupError, match=r"needs triton: .* pip install '\.\[cuda\]'"):
        LLM(small_model, device="cuda")


def test_auto_stays_on_the_cpu_and_says_how_to_opt_in(small_model, monkeypatch, caplog):
    monkeypatch.setattr(devices, "DRIVER_FILES", [small_model])
    with LLM(small_model) as llm:
        assert llm.args.device == "cpu"
    assert "device: cuda" in caplog.text


def test_one_step_keeps_a_bounded_number_of_logits_and_they_are_the_solo_runs(small_model):
    prompts, params = [ids(200, 1), ids(200, 2)], {"max_tokens": 1, "return_context_logits": True}
    with LLM(small_model, max_num_tokens=4096) as llm:
        results = llm.generate(prompts, params, False)
        assert max(step["numScheduledTokens"] for step in llm.get_stats()) == 256
        for prompt, result in zip(prompts, results, strict=True):
            alone = llm.generate(prompt, params, False, cache_salt="alone")
            assert [step["numScheduledTokens"] for step in llm.get_stats()] == [200]
            assert len(result.context_logits) == 200
            assert result.context_logits.tobytes() == alone.context_logits.tobytes()
