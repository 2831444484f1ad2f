// An answer's tokens on the page: coloured by logprob, and walked with the arrow keys.

import { hideAlternatives, showAlternatives } from "./alternatives.js";
import { element } from "./dom.js";

const DARKEST_LOGPROB = Math.log(0.01); // As the legend says.

export class TokenView {
  #tokens = new Map(); // By their spans.
  #decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  #tabStop = null; // Only one, or Tab would visit every token.

  constructor(prompt) {
    this.node = element("p", "text", element("span", "given", prompt));
    const show = ({ target }) => this.#tokens.has(target) && showAlternatives(target, this.#tokens.get(target));
    for (const name of ["pointerover", "focusin"]) this.node.addEventListener(name, show);
    for (const name of ["mouseout", "focusout"]) this.node.addEventListener(name, ({ target }) => hideAlternatives(target));
    this.node.addEventListener("focusin", ({ target }) => this.#setTabStop(target));
    this.node.addEventListener("keydown", (event) => this.#walk(event));
  }

  add(token) {
    const text = this.#decoder.decode(bytesOf(token.name), { stream: true });
    const span = element("span", text.startsWith("\n") ? "token breaks" : "token", text);
    span.style.setProperty("--surprise", Math.min(1, token.logprob / DARKEST_LOGPROB).toFixed(3));
    span.tabIndex = -1;
    this.#tokens.set(span, token);
    this.node.append(span);
    if (!this.#tabStop) this.#setTabStop(span);
  }

  /** The end-of-sequence token has a logprob like any other, but is no part of the text. */
  markEnd() {
    this.node.lastChild.classList.add("end");
  }

  #setTabStop(span) {
    if (this.#tabStop) this.#tabStop.tabIndex = -1;
    this.#tabStop = span;
    span.tabIndex = 0;
  }

  #walk(event) {
    const next = {
      ArrowLeft: event.target.previousSibling,
      ArrowRight: event.target.nextSibling,
      Home: this.node.children[1],
      End: this.node.lastChild,
    }[event.key];
    if (!this.#tokens.has(next)) return;
    event.preventDefault();
    next.focus();
  }
}

/** A token that is not whole characters is named by its bytes. */
function bytesOf(name) {
  if (!/^bytes:(\\x[0-9a-f]{2})+$/.test(name)) return new TextEncoder().encode(name);
  return Uint8Array.from(name.split("\\x").slice(1), (hex) => parseInt(hex, 16));
}
