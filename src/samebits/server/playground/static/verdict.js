// Compares an answer with its rerun, and says what was compared.

import { bitsOf } from "./answer.js";
import { count } from "./dom.js";
import { NUM_OTHERS } from "./rerun.js";

export function judge(first, { second, numLoadTokens }) {
  if (new Set([...first.fingerprints, ...second.fingerprints]).size > 1) {
    const detail = "The server's fingerprint has changed, as it does with new weights. The promise holds for one fingerprint.";
    return { tone: "", title: "Not comparable", detail };
  }
  const load = numLoadTokens
    ? `Meanwhile the server generated ${count(numLoadTokens, "token")} for ${NUM_OTHERS} other prompts.`
    : "But no other prompt got a token meanwhile, so it may have run alone.";
  const method = `The rerun had the same request and seed, and reused no cached KV. ${load}`;
  const difference = firstDifference(first.tokens, second.tokens);
  if (difference) return { tone: "bad", title: "The bits differ", detail: `${difference} ${method}` };
  const numLogprobs = first.tokens.reduce((sum, token) => sum + 1 + others(token).length, 0);
  const compared =
    `${count(first.tokens.length, "token id")} and ${count(numLogprobs, "logprob")} ` +
    "(each token's and its alternatives') are equal in all 32 bits.";
  return { tone: "good", title: "Same bits", detail: `${compared} ${method}` };
}

const others = (token) => token.alternatives.filter(({ name }) => name !== token.name);

function firstDifference(before, after) {
  for (const [index, token] of before.slice(0, after.length).entries()) {
    const [was, is] = [token, after[index]].map(facts);
    const aspect = Object.keys(was).find((name) => was[name] !== is[name]);
    if (aspect) return `At token ${index + 1}, the ${aspect} was ${was[aspect]} and is now ${is[aspect]}.`;
  }
  if (before.length === after.length) return null;
  return `The answer had ${count(before.length, "token")} and now has ${after.length}.`;
}

function facts({ id, name, logprob, alternatives }) {
  return {
    token: `${JSON.stringify(name)} (id ${id})`,
    logprob: bitsOf(logprob),
    "list of alternatives": alternatives.map((each) => `${JSON.stringify(each.name)} ${bitsOf(each.logprob)}`).join(", "),
  };
}
