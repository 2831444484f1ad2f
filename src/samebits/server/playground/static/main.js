// The page's controls. One thing runs at a time: an answer or a rerun.

import { hideAlternatives } from "./alternatives.js";
import { Answer } from "./answer.js";
import { get, setKey } from "./api.js";
import { Card } from "./card.js";
import { byId, element } from "./dom.js";
import { watchGauges } from "./gauges.js";

const PLACEHOLDERS = { chat: "Write a message", completion: "Write the start of a text" };

let mode = "chat";
let messages = [];
let running = null; // The AbortController of what runs.

async function run(work) {
  const origin = document.activeElement;
  setRunning(new AbortController());
  if (origin.matches("button")) byId("stop").focus(); // That button is now off, and would lose the focus.
  byId("error").hidden = true;
  try {
    await work(running.signal);
    showModel().catch(() => {}); // The weights may have changed. The gauges tell if the server is gone.
  } catch (error) {
    if (!running.signal.aborted) showError(error);
  } finally {
    const isOnStop = document.activeElement === byId("stop");
    setRunning(null);
    if (isOnStop) origin.focus();
  }
}

function setRunning(controller) {
  running = controller;
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
  for (const control of document.querySelectorAll("#modes, #clear, .rerun")) control.disabled = Boolean(running);
}

function showError(error) {
  byId("error").textContent = error.message;
  byId("error").hidden = false;
  if (error.status === 401) askForKey();
}

function askForKey() {
  byId("unlock").hidden = false;
  byId("status").textContent = "needs a key";
  byId("key").select();
}

async function showModel() {
  const { name, fingerprint } = await get("server_info");
  byId("model").textContent = `${name} · fingerprint ${fingerprint.slice(0, 12)}`;
  byId("model").title = fingerprint;
}

/** A model with no chat template can only complete. */
async function connect() {
  await showModel();
  const info = await get("tokenizer_info").catch(() => null); // A server may have no tokenizer.
  if (info && !info.chat_template) byId("modes").querySelector("[value=completion]").click();
}

/** An empty field leaves the choice to the server. */
function settings() {
  const fields = [...byId("settings").querySelectorAll("input")].filter(({ value }) => value);
  return Object.fromEntries(fields.map(({ id, valueAsNumber }) => [id, valueAsNumber]));
}

async function send(signal) {
  const text = byId("prompt").value;
  const input = mode === "chat" ? { messages: [...messages, { role: "user", content: text }] } : { prompt: text };
  const answer = new Answer({ ...input, ...settings() });
  const card = new Card(answer);
  const nodes = [...(input.messages ? [element("p", "question", text)] : []), card.node];
  card.button.onclick = () => run((rerunSignal) => card.rerun(rerunSignal));
  byId(mode).append(...nodes);
  byId("prompt").value = "";
  isFollowing = true;
  try {
    await card.generate(signal);
  } finally {
    if (!answer.tokens.length) takeBack(text, nodes);
    else if (input.messages) messages = [...input.messages, { role: "assistant", content: answer.text }];
  }
}

/** A request that gave nothing leaves no trace, and its text is there to be sent again. */
function takeBack(text, nodes) {
  for (const node of nodes) node.remove();
  byId("prompt").value ||= text;
}

// The newest text stays in view, unless the reader has scrolled up from it.
const threads = byId("threads");
let isFollowing = true;
let lastTop = 0;
threads.onscroll = () => {
  const isAtEnd = threads.scrollHeight - threads.scrollTop - threads.clientHeight < 8;
  isFollowing = isAtEnd || (isFollowing && threads.scrollTop >= lastTop);
  lastTop = threads.scrollTop;
};
const follower = new ResizeObserver(() => isFollowing && threads.scrollTo(0, threads.scrollHeight));
for (const name of Object.keys(PLACEHOLDERS)) follower.observe(byId(name));

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  if (!running) run(send);
};

byId("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("composer").requestSubmit();
};

byId("stop").onclick = () => running.abort();

byId("clear").onclick = () => {
  hideAlternatives();
  byId(mode).replaceChildren();
  byId("error").hidden = true;
  if (mode === "chat") messages = [];
};

byId("modes").onchange = ({ target }) => {
  byId(mode).hidden = true;
  mode = target.value;
  byId(mode).hidden = false;
  byId("prompt").placeholder = PLACEHOLDERS[mode];
};

byId("unlock").onsubmit = (event) => {
  event.preventDefault();
  setKey(byId("key").value.trim());
  connect().then(() => {
    byId("unlock").hidden = byId("error").hidden = true;
    byId("prompt").focus();
  }, showError);
};

await connect().catch((error) => (error.status === 401 ? askForKey() : showError(error)));
watchGauges(() => byId("unlock").hidden);
