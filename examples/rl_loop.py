"""Teach SmolLM2-135M to answer in digits, by policy gradients, with weights pushed in mid-rollout.

    python examples/rl_loop.py

It needs PyTorch and transformers. docs/rl.md explains what it prints.
"""

import argparse
from collections.abc import Iterator
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from samebits import LLM, RequestOutput, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["It happened in", "The price is", "My answer is", "She counted to"]  # Of three tokens each.
GROUP_SIZE, LENGTH, TEMPERATURE, LEARNING_RATE = 8, 12, 0.9, 6e-5


class Batch(NamedTuple):
    """A row for each sample. All but `tokens` leave out the prompt."""

    tokens: torch.Tensor
    logprobs: torch.Tensor  # The engine's, under the weights that drew each token.
    is_fresh: torch.Tensor  # Whether those are the weights that the trainer has now.
    rewards: torch.Tensor


class Report(NamedTuple):
    reward: float
    num_stale: int
    fresh_gap: float
    stale_gap: float


def reward(text: str) -> float:
    return sum(map(str.isdigit, text)) / max(len(text), 1)


def start_rollouts(llm: LLM, step: int) -> list[RequestOutput]:
    """A group for each prompt. They are under way when this returns."""
    params = {"n": GROUP_SIZE, "max_tokens": LENGTH, "ignore_eos": True, "temperature": TEMPERATURE}
    params |= {"logprobs": 0, "logprobs_mode": "temperature", "logprobs_simple_format": True}
    groups = [
        llm.generate_async(prompt, SamplingParams(**params, seed=seed), streaming=True)
        for seed, prompt in enumerate(PROMPTS, step * len(PROMPTS))
    ]
    next(iter(groups[-1]))
    return groups


def collect(groups: list[RequestOutput], version: str) -> Batch:
    samples = [(group.prompt_token_ids, output) for group in groups for output in group.result().outputs]
    return Batch(
        torch.tensor([prompt + output.token_ids for prompt, output in samples]),
        torch.tensor([output.logprobs for _, output in samples]),
        torch.tensor([[used == version for used in output.weight_versions] for _, output in samples]),
        torch.tensor([reward(output.text) for _, output in samples]),
    )


def learn(policy: PreTrainedModel, optimizer: torch.optim.Optimizer, batch: Batch) -> Report:
    logits = policy(batch.tokens[:, :-1], logits_to_keep=LENGTH, use_cache=False).logits / TEMPERATURE
    logprobs = logits.log_softmax(-1).gather(-1, batch.tokens[:, -LENGTH:, None])[..., 0]
    difference = logprobs.detach() - batch.logprobs
    # A token of the weights before is slightly off-policy, which its importance ratio makes up for.
    ratios = torch.where(batch.is_fresh, 1, difference.exp().clamp(max=2))
    groups = batch.rewards.view(-1, GROUP_SIZE)
    advantages = (groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-6)
    loss = -(advantages.view(-1, 1) * ratios * logprobs).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    fresh, stale = difference[batch.is_fresh].abs(), difference[~batch.is_fresh].abs()
    return Report(batch.rewards.mean().item(), len(stale), fresh.mean().item(), stale.mean().item())


def train(num_steps: int, dtype: str = "float32") -> Iterator[Report]:
    policy = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    optimizer = torch.optim.Adam(policy.parameters(), LEARNING_RATE, fused=True)
    with LLM(MODEL, dtype=dtype, max_seq_len=64, kv_cache_config={"max_tokens": 4096}) as llm:
        groups = start_rollouts(llm, 0)
        for step in range(1, num_steps + 1):
            batch = collect(groups, llm.weight_version)
            groups = start_rollouts(llm, step)
            llm.pause_generation()  # Only to lend the trainer the cores. An update needs no pause.
            report = learn(policy, optimizer, batch)
            llm.update_weights(policy.state_dict(), weight_version=step)
            llm.resume_generation()  # The open rollouts go on, under the new weights.
            yield report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32", help="the engine's")
    arguments = parser.parse_args()
    print("step  reward  logprob gap  stale tokens  their gap")
    for step, report in enumerate(train(arguments.steps, arguments.dtype)):
        stale = f"{report.num_stale:12}  {report.stale_gap:9.1e}" if report.num_stale else f"{0:12}"
        print(f"{step:4}  {report.reward:6.3f}  {report.fresh_gap:11.1e}  {stale}", flush=True)


if __name__ == "__main__":
    main()
