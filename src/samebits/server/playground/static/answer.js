// One answer as data, the same for both routes.

import { stream } from "./api.js";

const NUM_ALTERNATIVES = 5;

export class Answer {
  tokens = []; // Each is {id, name, logprob, alternatives: [{name, logprob}]}.
  text = "";
  fingerprints = new Set(); // More than one if the weights changed on the way.
  seed = null;
  finishReason = null;

  constructor(request) {
    this.request = request;
  }

  async generate(signal, onTokens = () => {}) {
    const logprobs = this.request.messages
      ? { logprobs: true, top_logprobs: NUM_ALTERNATIVES }
      : { logprobs: NUM_ALTERNATIVES };
    for await (const chunk of stream({ ...this.request, ...logprobs, return_token_ids: true }, signal)) {
      const [choice] = chunk.choices;
      const tokens = tokensOf(choice);
      if (tokens.length) this.fingerprints.add(chunk.system_fingerprint);
      this.tokens.push(...tokens);
      this.text += choice.text ?? choice.delta.content ?? "";
      this.seed = choice.seed;
      this.finishReason = choice.finish_reason;
      onTokens(tokens);
    }
  }
}

function tokensOf({ token_ids: ids = [], logprobs }) {
  return ids.map((id, index) => {
    const entry = logprobs.content ? fromChat(logprobs.content[index]) : fromCompletion(logprobs, index);
    entry.alternatives.sort((a, b) => b.logprob - a.logprob);
    return { id, ...entry };
  });
}

function fromChat({ token, logprob, top_logprobs: best }) {
  return { name: token, logprob, alternatives: best.map((other) => ({ name: other.token, logprob: other.logprob })) };
}

function fromCompletion({ tokens, token_logprobs: logprobs, top_logprobs: best }, index) {
  const alternatives = Object.entries(best[index]).map(([name, logprob]) => ({ name, logprob }));
  return { name: tokens[index], logprob: logprobs[index], alternatives };
}

/** The server writes each fp32 value so that it reads back exactly. */
export function bitsOf(logprob) {
  const [bits] = new Uint32Array(Float32Array.of(logprob).buffer);
  return `0x${bits.toString(16).padStart(8, "0")}`;
}
