"""The components of the fingerprint that describe text processing."""

import json
import random

from text.test_continuation import load_family
from text.test_schemas import create_object, create_string
from tokenizer_files import build_backend

from samebits import SamplingParams
from samebits.conversation import Conversation
from samebits.engine.guidance import guided_watchers
from samebits.engine.prompts import encode, reply_style
from samebits.identity import digest_of
from samebits.text.chat_template import ChatTemplate
from samebits.text.detokenizer import TextRules
from samebits.text.revision import TEXT_REVISION
from samebits.text.tokenizer import Tokenizer

# If the digest changes, increment TEXT_REVISION and add an entry. Never edit an existing one.
PINNED_DIGESTS = {1: "b6d91dbc6f57e3f3cbc6c94b1ce85e6c"}

SCHEMA = create_object(day=create_string(format="date"), tags={"type": "array", "items": {"enum": ["x", 7]}})
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in "fg"]
USER = {"role": "user", "content": "Hi"}
CALL = {
    "id": "call00001",
    "type": "function",
    "function": {"name": "f", "arguments": '{"day": "2020-01-01"}'},
}
HISTORY = [
    USER,
    {"role": "assistant", "content": "", "reasoning_content": "Hm", "tool_calls": [CALL, CALL]},
    {"role": "tool", "tool_call_id": "call00001", "content": "7"},
]
CONTINUED = [USER, {"role": "assistant", "content": '{"day": "20'}]
REQUESTS = [
    ({"messages": HISTORY, "tools": TOOLS, "tool_choice": "required"}, None),
    ({"messages": CONTINUED, "continue_final_message": True}, {"json": SCHEMA}),
    ({"messages": [USER]}, {"regex": r"\d{2}\w+"}),
    ({"messages": [USER]}, {"choice": ["yes", "no"]}),
    ({"messages": [USER]}, {"grammar": 'root ::= "(" root ")" | [0-9]'}),
]


def trace_request(model, fields, guide):
    """The prompt's ids, and the masks along a seeded random walk."""
    chat, generator = Conversation.parse(fields), random.Random(0)
    prompt_ids, masks = encode(model, chat, None).ids, []
    guide, rules = (
        SamplingParams(guided_decoding=guide).guided_decoding,
        TextRules(model.tokenizer.token_bytes),
    )
    watcher = guided_watchers(model, rules, guide, chat, reply_style(model, chat, prompt_ids))()
    for _ in range(60):
        masks.append(mask := int.from_bytes(watcher.allowed([])[0], "little"))
        if watcher.push(generator.choice([token for token in range(mask.bit_length()) if mask >> token & 1])):
            break
    return [list(prompt_ids), masks]


def test_prompt_ids_and_masks_are_pinned_for_this_revision(tmp_path_factory):
    families = [(None, "none"), ("hermes", "rendered"), ("llama3_json", "none"), ("mistral", "none")]
    models = [load_family(tmp_path_factory.mktemp("model"), *family) for family in families]
    for model in models:
        model.vocab_size = len(model.tokenizer.vocabulary())
    traces = [trace_request(model, *request) for model in models for request in REQUESTS]
    assert digest_of(traces) == PINNED_DIGESTS[TEXT_REVISION]


def test_the_tokenizer_digest_ignores_whitespace_but_not_the_vocabulary():
    definition = json.loads(build_backend().to_str())
    texts = [json.dumps(definition), json.dumps(definition, indent=2) + "\r\n"]
    (expected,) = {Tokenizer(text, {}).digest for text in texts}
    vocabulary = definition["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    assert Tokenizer(json.dumps(definition), {}).digest != expected


def test_only_templates_that_can_be_selected_enter_the_identity():
    expected = ChatTemplate("a", {}).identity
    assert ChatTemplate({"default": "a", "rag": "b"}, {}).identity == expected
    assert ChatTemplate({"default": "a", "tool_use": "b"}, {}).identity != expected
