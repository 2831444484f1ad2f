// The box that shows what else a token could have been.

import { bitsOf } from "./answer.js";
import { byId, element } from "./dom.js";

const MARGIN = 8;
const box = byId("alternatives");
let anchor = null;

export function showAlternatives(span, token) {
  hideAlternatives();
  const isListed = token.alternatives.some(({ name }) => name === token.name);
  const rows = [...token.alternatives, ...(isListed ? [] : [token])].map((each) => row(each, each.name === token.name));
  const detail = `id ${token.id} · logprob ${token.logprob.toPrecision(5)} · ${bitsOf(token.logprob)}`;
  box.replaceChildren(...rows, element("small", "", detail));
  box.hidden = false;
  anchor = span;
  anchor.setAttribute("aria-describedby", box.id);
  place();
}

export function hideAlternatives(span = anchor) {
  if (span !== anchor) return; // The pointer has left one token, and the box is about another.
  anchor?.removeAttribute("aria-describedby");
  anchor = null;
  box.hidden = true;
}

function row({ name, logprob }, isChosen) {
  const percent = 100 * Math.exp(logprob);
  const share = percent < 0.01 ? "<0.01%" : `${percent.toFixed(2)}%`;
  const cells = [JSON.stringify(name), share].map((text) => element("span", "", text));
  const node = element("div", isChosen ? "alternative chosen" : "alternative", ...cells);
  node.style.setProperty("--share", `${percent.toFixed(2)}%`);
  return node;
}

/** Below the token if there is room, and always inside the window. */
function place() {
  if (!anchor) return;
  const { left, top, bottom } = anchor.getBoundingClientRect();
  const { clientWidth, clientHeight } = document.documentElement;
  const fitsBelow = bottom + box.offsetHeight + 2 * MARGIN < clientHeight;
  box.style.left = `${Math.max(MARGIN, Math.min(left, clientWidth - box.offsetWidth - MARGIN))}px`;
  box.style.top = `${fitsBelow ? bottom + MARGIN : Math.max(MARGIN, top - box.offsetHeight - MARGIN)}px`;
}

addEventListener("scroll", place, { capture: true });
addEventListener("keydown", ({ key }) => key === "Escape" && hideAlternatives());
