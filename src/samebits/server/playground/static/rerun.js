// Runs an answer's request again while other requests keep the server busy.

import { Answer } from "./answer.js";
import { stream } from "./api.js";

// A browser opens six connections to a host, and the rerun and the gauges need one each.
const NUM_STREAMS = 3;
const PROMPTS_A_STREAM = 8;
export const NUM_OTHERS = NUM_STREAMS * PROMPTS_A_STREAM;

/** Returns the new answer, and how many tokens the load received while that was being made. */
export async function rerunUnderLoad(first, signal, onTokens) {
  const ending = new AbortController();
  const untilEnd = AbortSignal.any([signal, ending.signal]);
  const started = Promise.withResolvers();
  let numLoadTokens = 0;
  const onLoad = (number) => {
    numLoadTokens += number;
    started.resolve();
  };
  // It settles only by failing, and then so does the rerun, which would no longer be under load.
  const load = Promise.all(Array.from({ length: NUM_STREAMS }, () => keepBusy(untilEnd, onLoad)));
  try {
    await Promise.race([load, started.promise]);
    numLoadTokens = 0;
    const second = new Answer(requestAgain(first));
    await Promise.race([load, second.generate(untilEnd, () => onTokens(second.tokens.length))]);
    return { second, numLoadTokens };
  } finally {
    ending.abort();
  }
}

function requestAgain({ request, seed, finishReason, tokens }) {
  // A lower limit gives a prefix, so an answer that was cut off can be compared too.
  const limit = finishReason ? {} : { max_tokens: tokens.length };
  return { ...request, ...limit, seed, cache_salt: freshSalt() };
}

/** No KV is shared between salts, so the rerun has to compute everything. */
const freshSalt = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

async function keepBusy(signal, onTokens) {
  const prompt = Array.from({ length: PROMPTS_A_STREAM }, (_, index) => "Count on: 1, 2, 3. ".repeat(1 + (index % 4)));
  // The lowest priority, so that the server's other users do not wait for a demonstration.
  const body = { prompt, max_tokens: 128, ignore_eos: true, return_token_ids: true, priority: 0 };
  for (;;) {
    for await (const { choices } of stream(body, signal)) onTokens(choices[0].token_ids.length);
  }
}
