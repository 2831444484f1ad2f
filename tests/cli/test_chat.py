import contextlib
import json
import os
import pty
import re
import select
import subprocess
import sys

import psutil
import pytest
from model_files import edit_json
from support import COMMAND, eventually, one_line, samebits

from samebits import LLM, SamplingParams
from samebits.cli.dialogue import Dialogue, TooLongError
from samebits.cli.terminal import printable

pytestmark = pytest.mark.usefixtures("single_threaded")

GREEDY = ("--temperature", "0")
CTRL_C, CTRL_D = "\x03", "\x04"
# Makes the pty its controlling terminal, so that Ctrl-C is a key and not a signal that the test sends.
ON_A_TERMINAL = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"


class Terminal:
    def __init__(self, process, descriptor):
        self.process, self._descriptor, self._unread = process, descriptor, b""

    def type(self, keys):
        os.write(self._descriptor, keys.encode())

    def read_until(self, pattern):
        def find():
            if select.select([self._descriptor], [], [], 0)[0]:
                self._unread += os.read(self._descriptor, 65536)
            return re.search(pattern.encode(), self._unread, re.S)

        eventually(find, 120)
        end = find().end()
        text, self._unread = self._unread[:end], self._unread[end:]
        return text.decode(errors="replace").replace("\r\n", "\n")

    def ask(self, message):
        self.type(f"{message}\r")
        return self.read_until("\n> ").partition("\n")[2].removesuffix("\n> ")


@contextlib.contextmanager
def chatting(*arguments):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-c", ON_A_TERMINAL, *COMMAND, "chat", *map(str, arguments)]
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    process = subprocess.Popen(command, env=os.environ | {"TERM": "dumb"}, **streams)
    try:
        terminal = Terminal(process, ours)
        terminal.read_until("Ctrl-D ends.*\n> ")
        yield terminal
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)


def answers(llm, questions, opening=(), **params):
    messages = list(opening)
    for question in questions:
        messages.append({"role": "user", "content": question})
        messages.append(llm.chat(messages, params, use_tqdm=False).outputs[0].message)
        yield messages[-1]["content"]


def test_a_conversation_on_a_terminal(model, llm):
    questions = ["My name is Zoë.", "What is my name?"]
    first, second = answers(llm, questions, max_tokens=12)
    (afresh,) = answers(llm, questions[1:], max_tokens=12)
    assert afresh != second
    with chatting(model, *GREEDY, "--max_tokens", 12) as terminal:
        assert terminal.ask(questions[0]).startswith(first)
        assert terminal.ask(questions[1]).startswith(second)
        assert "afresh" in terminal.ask("/clear")
        assert terminal.ask(questions[1]).startswith(afresh)
        terminal.type(CTRL_D)
        assert terminal.process.wait(60) == 0


def test_ctrl_c_stops_the_answer_and_not_the_program(small_copy):
    edit_json(
        small_copy / "config.json", max_position_embeddings=200_000
    )  # An answer that outlasts the test.
    with chatting(small_copy, "--seed", 0, "--temperature", 1, "--top_k", 50) as terminal:
        for _ in range(2):
            terminal.type("Go on.\r")
            terminal.read_until("Go on.\r\n.{20}")
            terminal.type(CTRL_C)
            assert not re.search("Traceback|Cut off", terminal.read_until("\n> "))
        terminal.type("half a line")
        terminal.read_until("half a line")
        eventually(
            lambda: psutil.Process(terminal.process.pid).cpu_percent(0.3) == 0
        )  # The engine stopped too.
        terminal.type(CTRL_C)
        terminal.read_until("\n> ")
        terminal.type(CTRL_D)
        assert terminal.process.wait(60) == 0


def test_a_terminal_is_told_what_does_not_fit(small_model):
    with chatting(small_model, *GREEDY, "--max_seq_len", 64) as terminal:
        assert "Cut off: the context holds 64 tokens" in terminal.ask("One.")
        assert "does not fit in the context of 64" in terminal.ask("word " * 100)
        assert "Forgot the oldest 1 of 1 turns" in terminal.ask("Two.")


def test_the_oldest_turns_go_first_and_the_system_message_stays(small_model):
    with LLM(small_model, max_seq_len=100) as llm:
        dialogue, notes = Dialogue(llm, SamplingParams(max_tokens=4), "Be brief."), []
        for number in range(9):
            with dialogue.ask(f"Question {number}", notes.append) as pieces:
                text = "".join(pieces)
        kept = [question["content"] for question, _ in dialogue.turns]
        assert 2 < len(kept) < 9
        assert kept == [f"Question {number}" for number in range(9 - len(kept), 9)]
        history = [{"role": "system", "content": "Be brief."}, *(m for turn in dialogue.turns for m in turn)]
        assert llm.chat(history[:-1], {"max_tokens": 4}, use_tqdm=False).outputs[0].text == text
        assert {note[:19] for note in notes} == {"Cut off by --max_to", "Forgot the oldest 1"}
        with pytest.raises(TooLongError), dialogue.ask("word " * 200, notes.append):
            pass
        assert len(dialogue.turns) == len(kept)


def test_piped_input_gives_only_the_answers(small_model):
    params = {"max_tokens": 5, "temperature": 0.9, "top_p": 0.9, "seed": 3}
    flags = [f"--{name}={value}" for name, value in params.items()]
    command = [*COMMAND, "chat", small_model, *flags, "--system", "Be brief.", "--max-num-tokens", "16"]
    process = subprocess.run(command, input=b"\xef\xbb\xbfOne\r\n\r\nTw\xff", capture_output=True, check=True)
    with LLM(small_model) as llm:
        expected = answers(llm, ["One", "Tw\ufffd"], [{"role": "system", "content": "Be brief."}], **params)
        assert process.stdout.decode() == "".join(f"{answer}\n" for answer in expected)


def test_a_model_cannot_command_the_terminal(small_copy):
    tokenizer = json.loads((small_copy / "tokenizer.json").read_text())
    with LLM(small_copy) as llm:
        spoken = llm.chat([{"role": "user", "content": "Hi"}], {"max_tokens": 1}, use_tqdm=False).outputs[0]
    name = next(name for name, id in tokenizer["model"]["vocab"].items() if id == spoken.token_ids[0])
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in tokenizer["model"]["merges"]]
    tokenizer["model"]["merges"] = [pair for pair in merges if name not in (*pair, "".join(pair))]
    tokenizer["model"]["vocab"]["\u011b[2J\u0107"] = tokenizer["model"]["vocab"].pop(name)  # Escape and bell.
    (small_copy / "tokenizer.json").write_text(json.dumps(tokenizer))
    with chatting(small_copy, *GREEDY, "--max_tokens", 1) as terminal:
        assert terminal.ask("Hi").startswith("\\x1b[2J\\x07\n")


def test_printable_keeps_ordinary_text():
    assert printable("é\t👩\u200d🔬 שלום\n\x00\x08\r\x7f\x9b\u202e\ud800") == (
        "é\t👩\u200d🔬 שלום\n" + r"\x00\x08\r\x7f\x9b\u202e\ud800"
    )


def test_a_mistake_gives_one_line(small_copy):
    def failure(*flags, text="Hi"):
        return one_line(samebits("chat", small_copy, *flags, input=text), 1)

    assert "temperature" in failure("--temperature", "hot")
    assert "does not fit" in failure("--max_seq_len", 64, text="word " * 100)
    edit_json(small_copy / "tokenizer_config.json", chat_template=None)
    assert "no chat template" in failure()
