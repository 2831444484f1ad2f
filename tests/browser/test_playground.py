"""The playground in Chromium, against real servers."""

import json
import re
import struct

import pytest
from live_servers import ADMIN, chunks_in, serving
from model_files import edit_json, random_model
from playwright.sync_api import expect
from support import MESSAGES, eventually

KEY = "playground-key"
PROMPT = "Once upon a time"
LONG = 8000  # Tokens that no test waits for.


@pytest.fixture(scope="module")
def small(small_model):
    with serving(small_model, *ADMIN, num_threads=1, kv_cache_config={"max_tokens": 8192}) as server:
        yield server


@pytest.fixture
def ready(page, small):
    """The page, connected and in completion mode."""
    connect(page, small)
    yield page
    page.close()
    small.await_idle()


def connect(page, server, key=None, mode="Completion"):
    page.goto(server.url)
    if key:
        page.fill("#key", key)
        page.press("#key", "Enter")
    expect(page.locator("#model")).to_contain_text("fingerprint")
    page.get_by_label(mode, exact=True).and_(page.get_by_role("radio")).check()


def send(page, text=PROMPT, **settings):
    for name, value in ({"seed": 1, "max_tokens": 12, "temperature": 1} | settings).items():
        page.fill(f"#{name}", str(value))
    page.fill("#prompt", text)
    page.press("#prompt", "Enter")


def answered(page, text=PROMPT, **settings):
    number = page.locator(".answer").count()
    send(page, text, **settings)
    card = page.locator(".answer").nth(number)
    expect(card.locator(".rerun")).to_be_visible()
    return card


def rerun(card):
    card.locator(".rerun").click()
    expect(card.locator(".notice")).to_have_attribute("aria-busy", "false")
    return card.locator(".notice").text_content()


def expected(server, **body):
    body = {"prompt": PROMPT, "seed": 1, "max_tokens": 12, "temperature": 1, "logprobs": 5} | body
    return server.complete(**body, return_token_ids=True)["choices"][0]


def bits(logprob):
    return "0x" + struct.pack(">f", logprob).hex()


def rewrite_answers(page, edit):
    """Passes the events of each answer through `edit`. The load's requests are left alone."""

    def relay(route):
        if "priority" in route.request.post_data_json:
            return route.continue_()
        response = route.fetch()
        chunks = list(chunks_in(response.text().splitlines()))
        events = [each if isinstance(each, str) else json.dumps(each) for each in edit([*chunks, "[DONE]"])]
        return route.fulfill(response=response, body="".join(f"data: {event}\n\n" for event in events))

    page.route("**/v1/completions", relay)


def test_the_page_reaches_only_its_own_server(page, small):
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    connect(page, small)
    answered(page)
    assert [url for url in urls if not url.startswith(f"{small.url}/")] == []
    policy = small.http.get("/").headers["content-security-policy"]
    assert policy.startswith("default-src 'none'")
    assert not re.search(r"unsafe|\*|:", policy)


def test_a_completion_shows_the_servers_tokens_coloured_by_logprob(ready, small):
    card, choice = answered(ready, temperature=0.1), expected(small, temperature=0.1)
    assert card.locator(".text").text_content() == PROMPT + choice["text"]
    expect(card.locator(".summary")).to_have_text("12 tokens · seed 1 · reached its limit")

    def with_logprobs(events):
        events[0]["choices"][0]["logprobs"]["token_logprobs"][0] = next(logprobs)
        return events

    logprobs = iter([0, -1, -3])
    rewrite_answers(ready, with_logprobs)
    firsts = [answered(ready, max_tokens=1).locator(".token") for _ in range(3)]
    colours = [token.evaluate("node => getComputedStyle(node).backgroundColor") for token in firsts]
    alphas = [float(re.search(r"([\d.]+)\)$", colour)[1]) for colour in colours]
    assert 0 == alphas[0] < alphas[1] < alphas[2] < 1


def test_alternatives_show_on_hover_and_on_keyboard_focus(ready, small):
    card, choice, box = answered(ready), expected(small), ready.get_by_role("tooltip")

    def check_box(index):
        best = choice["logprobs"]["top_logprobs"][index]
        expect(box).to_contain_text(f"id {choice['token_ids'][index]} ")
        expect(box).to_contain_text(bits(choice["logprobs"]["token_logprobs"][index]))
        names = box.locator(".alternative :first-child").all_text_contents()
        assert list(map(json.loads, names)) == sorted(best, key=best.get, reverse=True)
        assert (
            json.loads(box.locator(".chosen :first-child").text_content())
            == (choice["logprobs"]["tokens"][index])
        )

    card.locator(".token").nth(3).hover()
    check_box(3)
    ready.mouse.move(0, 0)
    expect(box).to_be_hidden()
    ready.focus("#clear")
    for key, index in (("Tab", 0), ("ArrowLeft", 0), ("ArrowRight", 1), ("End", 11), ("Home", 0)):
        ready.keyboard.press(key)
        check_box(index)
    ready.keyboard.press("Escape")
    expect(box).to_be_hidden()
    ready.keyboard.press("Tab")
    ready.keyboard.press("Enter")
    expect(card.locator(".notice")).to_contain_text("Same bits")
    expect(card.locator(".rerun")).to_be_focused()


def test_a_chat_keeps_its_history_until_it_is_cleared(page, small):
    def reply_to(messages):
        body = {"messages": messages, "seed": 1, "max_tokens": 12, "temperature": 1}
        return small.complete(**body)["choices"][0]["message"]["content"]

    connect(page, small, mode="Chat")
    question, first = MESSAGES[0]["content"], reply_to(MESSAGES)
    assert answered(page, question).locator(".text").text_content() == first
    history = [*MESSAGES, {"role": "assistant", "content": first}, *MESSAGES]
    card = answered(page, question)
    assert card.locator(".text").text_content() == reply_to(history) != first
    assert rerun(card).startswith("Same bits")
    page.click("#clear")
    assert answered(page, question).locator(".text").text_content() == first


def test_a_rerun_is_really_under_load_and_uncached(ready, small):
    card = answered(ready, PROMPT * 20, seed="", max_tokens=100)
    sent, errors = [], small.metric("request_error_total")
    ready.on("request", lambda request: request.method == "POST" and sent.append(request.post_data_json))
    verdict = rerun(card)
    assert re.match(r"Same bits100 token ids and [56]\d\d logprobs", verdict)
    assert re.search(r"generated [1-9][\d,]* tokens for 24 other prompts", verdict)
    [again] = [body for body in sent if "priority" not in body]
    assert f"seed {again['seed']} " in card.locator(".summary").text_content()
    assert again["cache_salt"]
    assert sum(len(body["prompt"]) for body in sent[: sent.index(again)]) >= 24
    small.await_idle()
    assert small.metric("request_error_total") == errors


def flip_last_bit(logprob):
    return struct.unpack("f", struct.pack("I", struct.unpack("I", struct.pack("f", logprob))[0] ^ 1))[0]


def another_logprob(choice):
    logprobs = choice["logprobs"]["token_logprobs"]
    logprobs[-1] = flip_last_bit(logprobs[-1])


def another_alternative(choice):
    best = choice["logprobs"]["top_logprobs"][-1]
    name = max(best, key=best.get)
    best[name] = flip_last_bit(best[name])


def another_token(choice):
    choice["token_ids"][-1] += 1


def one_token_less(choice):
    choice["token_ids"].pop()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (another_logprob, "At token 12, the logprob was 0x"),
        (another_alternative, "At token 12, the list of alternatives was"),
        (another_token, "At token 12, the token was"),
        (one_token_less, "had 12 tokens and now has 11"),
    ],
)
def test_a_rerun_notices_the_least_difference(ready, change, words):
    def edit(events):
        change([event["choices"][0] for event in events[:-1] if event["choices"][0]["token_ids"]][-1])
        return events

    card = answered(ready)
    rewrite_answers(ready, edit)
    verdict = rerun(card)
    assert verdict.startswith("The bits differ")
    assert words in verdict


def test_a_rerun_under_new_weights_is_not_compared(ready, small, small_model, tmp_path):
    card = answered(ready)
    random_model(tmp_path, seed=1)
    small.control("/update_weights", weight_dir=str(tmp_path))
    try:
        assert rerun(card).startswith("Not comparable")
    finally:
        small.control("/update_weights", weight_dir=str(small_model))


def test_an_answer_streams_and_stops_and_the_gauges_follow(ready, small):
    generated = small.metric("generation_tokens_total")
    send(ready, max_tokens=LONG)
    eventually(lambda: small.metric("generation_tokens_total") > generated)
    small.control("/pause")
    try:
        expect(ready.locator(".token").first).to_be_attached()
        expect(ready.locator("#running")).to_have_text("1")
        expect(ready.locator("#kv-detail")).to_contain_text(f"{small.metric('kv_cache_used_blocks'):.0f} of")
        ready.click("#stop")
        expect(ready.locator(".summary")).to_contain_text("stopped")
    finally:
        small.control("/resume")
    expect(ready.locator("#running")).to_have_text("0")
    expect(ready.locator("#error")).to_be_hidden()
    assert small.metric("generation_tokens_total") - generated < LONG
    assert rerun(ready.locator(".answer")).startswith("Same bits")


def test_stopping_a_rerun_ends_its_load(ready, small):
    card = answered(ready)
    small.control("/pause")
    try:
        card.locator(".rerun").click()
        ready.click("#stop")
        expect(card.locator(".notice")).to_have_text("Nothing was comparedThe rerun was stopped.")
    finally:
        small.control("/resume")
    small.await_idle()


def test_what_the_model_writes_stays_text(ready):
    markup = "<img src=x onerror=\"document.title='run'\"><b>bold</b>"
    names = [markup, "bytes:\\xf0\\x9f", "bytes:\\x99\\x82", "\n"]

    def edit(events):
        logprobs = {"tokens": names, "token_logprobs": [-1] * 4, "top_logprobs": [{markup: -1}] * 4}
        events[0]["choices"][0] |= {"token_ids": [5] * 4, "logprobs": logprobs, "finish_reason": "length"}
        return [events[0], "[DONE]"]

    rewrite_answers(ready, edit)
    card = answered(ready, markup)
    card.locator(".token").first.focus()
    assert card.locator(".text").text_content() == f"{markup}{markup}🙂\n"
    expect(ready.get_by_role("tooltip")).to_contain_text("<b>bold</b>")
    assert ready.locator("main img, main b, #alternatives img, #alternatives b").count() == 0


def test_a_refusal_is_shown_and_the_prompt_is_kept(ready, small):
    refusal = small.post({"prompt": PROMPT, "temperature": -1}).json()["error"]["message"]
    send(ready, temperature=-1)
    expect(ready.get_by_role("alert")).to_have_text(f"The server answered 400: {refusal}")
    expect(ready.locator("#prompt")).to_have_value(PROMPT)
    assert ready.locator(".answer").count() == 0
    answered(ready)
    expect(ready.locator("#error")).to_be_hidden()


@pytest.mark.parametrize(
    ("ending", "words"), [([{"error": {"message": "no luck"}}], "no luck"), ([], "ended before the answer")]
)
def test_a_stream_that_fails_is_not_taken_for_an_answer(ready, ending, words):
    def edit(events):
        events[0]["choices"][0]["finish_reason"] = None
        return events[:1] + ending

    rewrite_answers(ready, edit)
    expect(answered(ready).locator(".summary")).to_contain_text("failed")
    expect(ready.get_by_role("alert")).to_contain_text(words)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_it_fits_a_narrow_screen(ready, scheme):
    ready.set_viewport_size({"width": 320, "height": 640})
    ready.emulate_media(color_scheme=scheme)
    answered(ready, "w" * 100).locator(".token").last.hover()
    box = ready.get_by_role("tooltip").bounding_box()
    assert 0 <= box["x"] < box["x"] + box["width"] <= 320
    assert ready.evaluate("document.documentElement.scrollWidth") == 320
    red = ready.evaluate(r"Number(getComputedStyle(document.body).backgroundColor.match(/\d+/))")
    assert (red < 128) == (scheme == "dark")


def test_behind_a_router_with_a_key_and_a_tight_pool(page, small_model):
    workers, pool = ("--prefill_workers", "1", "--decode_workers", "2"), {"max_tokens": 512}
    with serving(small_model, *workers, key=KEY, num_threads=1, kv_cache_config=pool) as router:
        assert page.request.get(f"{router.url}/playground/gauges").status == 401
        page.goto(router.url)
        page.fill("#key", "wrong")
        page.press("#key", "Enter")
        expect(page.get_by_role("alert")).to_contain_text("401")
        connect(page, router, KEY)
        expect(page.locator("#status")).to_have_text("3 of 3 workers")
        info = router.http.get("/server_info").json()["settings"]["kv_cache_config"]
        expect(page.locator("#kv-detail")).to_contain_text(f"of {3 * 512 // info['tokens_per_block']} blocks")
        assert rerun(answered(page, max_tokens=300)).startswith("Same bits")
        expect(page.locator("#preemptions")).not_to_have_text("0")
        assert KEY not in page.url + page.evaluate("JSON.stringify([localStorage, sessionStorage])")
        router.process.terminate()
        eventually(lambda: router.process.poll() is not None, 60)
        expect(page.locator("#status")).to_have_text("not answering")
        send(page)
        expect(page.get_by_role("alert")).to_have_text("The server cannot be reached.")


def test_a_key_in_any_script_opens_a_model_that_cannot_chat(page, small_copy):
    edit_json(small_copy / "tokenizer_config.json", chat_template=None)
    with serving(small_copy, "--api_key", "ключ-é-鍵", num_threads=1) as server:
        page.goto(server.url)
        page.fill("#key", "неверный")
        page.press("#key", "Enter")
        expect(page.get_by_role("alert")).to_contain_text("the key is wrong")
        page.fill("#key", "ключ-é-鍵")
        page.press("#key", "Enter")
        expect(page.get_by_role("radio", name="Completion")).to_be_checked()
        expect(page.locator("#status")).to_have_text("live")
