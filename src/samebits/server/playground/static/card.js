// One answer on the page: its tokens, a summary, and the verdict of its last rerun.

import { count, element } from "./dom.js";
import { rerunUnderLoad } from "./rerun.js";
import { TokenView } from "./tokens.js";
import { judge } from "./verdict.js";

const ENDINGS = { stop: "finished", length: "reached its limit" };

export class Card {
  #answer;
  #view;
  #summary = element("small", "summary");
  #verdict = element("p", "notice");
  button = element("button", "rerun", "Rerun under load");

  constructor(answer) {
    this.#answer = answer;
    this.#view = new TokenView(answer.request.prompt ?? "");
    this.#verdict.setAttribute("role", "status");
    this.#verdict.hidden = this.button.hidden = true;
    const footer = element("footer", "row spread", this.#summary, this.button);
    this.node = element("article", "answer card", this.#view.node, footer, this.#verdict);
  }

  async generate(signal) {
    const answer = this.#answer;
    this.#view.node.ariaBusy = "true";
    try {
      await answer.generate(signal, (tokens) => {
        for (const token of tokens) this.#view.add(token);
        this.#summary.textContent = count(answer.tokens.length, "token");
      });
    } finally {
      this.#view.node.ariaBusy = "false";
      if (answer.finishReason === "stop") this.#view.markEnd();
      const ending = ENDINGS[answer.finishReason] ?? (signal.aborted ? "stopped" : "failed");
      this.#summary.textContent = `${count(answer.tokens.length, "token")} · seed ${answer.seed} · ${ending}`;
      this.button.hidden = false;
    }
  }

  async rerun(signal) {
    const total = count(this.#answer.tokens.length, "token");
    const showProgress = (done) => this.#tell({ title: "Rerunning under load", detail: `${done} of ${total}` });
    this.#verdict.ariaBusy = "true"; // Or a screen reader would read out every step.
    showProgress(0);
    try {
      this.#tell(judge(this.#answer, await rerunUnderLoad(this.#answer, signal, showProgress)));
    } catch (error) {
      this.#tell({ title: "Nothing was compared", detail: `The rerun ${signal.aborted ? "was stopped" : "failed"}.` });
      throw error;
    } finally {
      this.#verdict.ariaBusy = "false";
    }
  }

  #tell({ tone = "", title, detail }) {
    this.#verdict.className = `notice ${tone}`;
    this.#verdict.replaceChildren(element("strong", "", title), detail);
    this.#verdict.hidden = false;
  }
}
