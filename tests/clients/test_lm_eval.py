"""The real lm-evaluation-harness against a real server, on small tasks of our own."""

from functools import partial

import datasets
import lm_eval
import pytest
from lm_eval.tasks import TaskManager
from support import PROSE, chosen, run
from transformers import PreTrainedTokenizerFast

QUESTIONS = [
    {"question": "The capital of France is", "choices": ["Paris", "a kind of cheese"], "answer": 0},
    {"question": "After 1998 and 1999 came the year", "choices": ["1066", "2000"], "answer": 1},
    {"question": "Snow is", "choices": ["white", "loud", "7"], "answer": 0},
]
TEXTS = [{"text": PROSE}, {"text": "Short."}]
STOPS = ["\n", ".", "<|im_end|>", "Question:", "zz", "yy"]


def task(name, rows, output_type, **fields):
    return {
        "task": name,
        "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(rows)},
        "test_split": "test",
        "output_type": output_type,
        "metric_list": [{"metric": "acc"}],
        **fields,
    }


def choose():
    fields = {"doc_to_text": "question", "doc_to_choice": "choices", "doc_to_target": "answer"}
    return task("choose", QUESTIONS, "multiple_choice", **fields)


def read():
    return task("read", TEXTS, "loglikelihood_rolling", doc_to_text="", doc_to_target="text")


def write(until=STOPS, **fields):
    fields |= {"doc_to_text": "question", "doc_to_target": "{{choices[answer]}}"}
    settings = {"until": until, "do_sample": False, "max_gen_toks": 12}
    return task("write", QUESTIONS, "generate_until", generation_kwargs=settings, **fields)


@pytest.fixture(scope="module")
def evaluate(tiny_server):
    """Gives each task's responses, one list for each row."""

    def evaluate(tasks, route="completions", arguments="", **options):
        answers = {task["task"]: [] for task in tasks}

        def record(task, _, responses):
            answers[task["task"]].append(list(responses))
            return {"acc": 0}

        lm_eval.simple_evaluate(
            "local-" + route.replace("/", "-"),
            f"model=m,base_url={tiny_server.url}/v1/{route}{arguments}",
            [task | {"process_results": partial(record, task)} for task in tasks],
            task_manager=TaskManager(include_defaults=False),
            bootstrap_iters=0,
            log_samples=False,
            **options,
        )
        return answers

    return evaluate


def score(llm, context, ending):
    """The logprob of an ending, and whether it is the greedy one."""
    entries = run(llm, context + ending, max_tokens=0, prompt_logprobs=0).prompt_logprobs
    entries = entries[len(llm.tokenizer.encode(context)) :]
    return sum(chosen(entries)), all(logprob.rank == 1 for entry in entries for logprob in entry.values())


def as_chat(row):
    return [{"role": "user", "content": row["question"]}]


@pytest.mark.parametrize(("arguments", "batch_size"), [("", 1), (",num_concurrent=3", 2)])
def test_scoring_perplexity_and_generation_given_only_the_url(evaluate, llm, arguments, batch_size):
    answers = evaluate([choose(), read(), write()], arguments=arguments, batch_size=batch_size)
    assert answers["choose"] == [
        [score(llm, row["question"], f" {choice}") for choice in row["choices"]] for row in QUESTIONS
    ]
    bos = llm.tokenizer.special_tokens["bos_token"]
    assert answers["read"] == [[score(llm, bos, row["text"])[0]] for row in TEXTS]
    assert answers["write"] == [
        [run(llm, row["question"], max_tokens=12, stop=STOPS).text] for row in QUESTIONS
    ]


@pytest.mark.parametrize(
    ("route", "prefix"), [("completions", None), ("completions", "Well,"), ("chat/completions", None)]
)
def test_generation_with_the_chat_template(evaluate, llm, route, prefix):
    answers = evaluate([write([], gen_prefix=prefix)], route, apply_chat_template=True)
    begun = [{"role": "assistant", "content": prefix}] if prefix else []
    chats = [as_chat(row) + begun for row in QUESTIONS]
    results = llm.chat(chats, {"max_tokens": 12}, False, continue_final_message=bool(prefix))
    assert answers["write"] == [[result.outputs[0].text] for result in results]


def test_scoring_with_the_chat_template_uses_the_true_ids(evaluate, llm, model, tmp_path):
    PreTrainedTokenizerFast.from_pretrained(model).save_pretrained(tmp_path)
    arguments = f",tokenizer_backend=huggingface,tokenizer={tmp_path}"
    answers = evaluate([choose()], arguments=arguments, apply_chat_template=True)
    for row, answer in zip(QUESTIONS, answers["choose"], strict=True):
        context = llm.chat(as_chat(row), {"max_tokens": 0}, False).prompt
        # The harness moves a context's last whitespace to the ending.
        assert answer == [score(llm, context.rstrip(), f"\n{choice}") for choice in row["choices"]]
