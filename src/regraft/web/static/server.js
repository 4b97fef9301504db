// Requests to the server. They run one after another, so that actions are saved in the order in which they were made.

const TIMEOUT_MS = 20000;

// Each tab undoes only its own actions. The name is not stored, as a duplicated tab would inherit it.
const tab = crypto.getRandomValues(new Uint32Array(4)).join("-");
let queue = Promise.resolve();

/** The server has not answered, so nothing can be saved. */
export class GoneError extends Error {}

async function answerTo(path, options) {
  let response, answer;
  try {
    response = await fetch(path, { ...options, signal: AbortSignal.timeout(TIMEOUT_MS) });
    answer = await response.json();
  } catch {
    throw new GoneError();
  }
  if (response.status === 403) throw new GoneError(); // a new server has taken the port
  if (!response.ok) throw new Error(answer.error);
  return answer;
}

function inTurn(request) {
  const answer = queue.then(request);
  queue = answer.catch(() => {});
  return answer;
}

export function get(what, query) {
  return inTurn(() => answerTo(`api/${what}?${new URLSearchParams({ tab, ...query })}`));
}

export function post(what, order) {
  const options = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify({ tab, ...order }) };
  return inTurn(() => answerTo(`api/${what}`, options));
}
