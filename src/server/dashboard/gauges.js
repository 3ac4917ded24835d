// Polls /stats, and draws it.

const POLL_MS = 1000;
const SAMPLES = 120;
const speeds = Array(SAMPLES).fill(0);
let previous = null;

/** @type {(id: string, text: string | number) => void} */
const show = (id, text) => void (byId(id).textContent = text);

/** @type {(part: number, whole: number) => string} */
const share = (part, whole) => (whole ? `${Math.round((100 * part) / whole)}%` : "–");

/** @type {(count: number) => string} */
const bytes = (count) => (count >= 1e9 ? `${(count / 1e9).toFixed(1)} GB` : `${(count / 1e6).toFixed(1)} MB`);

/** @type {(tokens: number) => void} */
function drawSpeed(tokens) {
  const now = performance.now();
  // A restart sets the totals back.
  const speed = previous ? Math.max(0, (1000 * (tokens - previous.tokens)) / (now - previous.now)) : 0;
  previous = { tokens, now };
  speeds.push(speed);
  speeds.shift();
  const peak = Math.max(...speeds);
  const points = speeds.map((speed, at) => `${at},${100 - (100 * speed) / (peak || 1)}`);
  byId("history").setAttribute("points", `0,100 ${points.join(" ")} ${SAMPLES - 1},100`);
  show("speed", speed.toFixed(0));
  show("peak", `up to ${peak.toFixed(0)} tok/s`);
}

/** @type {(memory: Record<string, number>) => void} */
function drawMemory(memory) {
  const labels = { model: "Weights and workspace", requests: "Running requests", cache: "Kept prefixes" };
  for (const [part, label] of Object.entries(labels)) {
    byId(`${part}-bar`).style.width = `${(100 * memory[part]) / memory.budget}%`;
    show(`${part}-bytes`, `${label}: ${bytes(memory[part])}`);
  }
  show("budget", `${bytes(memory.model + memory.requests + memory.cache)} of ${bytes(memory.budget)}`);
}

/** @type {(stats: any) => void} */
function draw(stats) {
  const { completion_tokens_total: tokens, rounds_total: rounds, finished_prompt_tokens_total: prompted } = stats;
  drawSpeed(tokens);
  drawMemory(stats.memory);
  show("model", stats.model);
  show("acceptance", share(stats.accepted_total, stats.drafted_total));
  show("per-round", rounds ? `${(tokens / rounds).toFixed(2)} tokens a round, since the start` : "no rounds yet");
  show("streams", stats.requests_running);
  show("waiting", `${stats.requests_waiting} waiting, ${stats.requests_total.toLocaleString()} ended`);
  show("cached", share(stats.cached_tokens_total, prompted));
  show("prompted", `of ${prompted.toLocaleString()} tokens in finished requests`);
  // Drawing it again would drop a selection.
  const setup = Object.entries({ ...stats.setup, fingerprint: stats.system_fingerprint });
  if (byId("setup").textContent !== setup.flat().join("")) {
    byId("setup").replaceChildren(...setup.flatMap(([label, words]) => [element("dt", "", label), element("dd", "", words)]));
  }
}

/** @type {(state: string) => void} */
function showState(state) {
  show("state", state);
  byId("state").className = state === "running" ? "ok" : "";
}

/** @type {(refused: boolean) => void} */
function askForKey(refused) {
  sessionStorage.removeItem("key");
  showState("locked");
  show("model", "");
  show("refused", refused ? "The server does not know that key." : "");
  [byId("live").hidden, byId("unlock").hidden] = [true, false];
  byId("key").focus();
}

// It stops while the page is locked, since each refusal is a line in the server's log.
/** @type {() => Promise<void>} */
async function poll() {
  try {
    const stats = await (await call("/stats", { signal: AbortSignal.timeout(10 * POLL_MS) })).json();
    draw(stats);
    showState(stats.fault ? `stopped: ${stats.fault}` : "running");
    byId("live").hidden = false;
  } catch (error) {
    if (error.status === 401) return askForKey(sessionStorage.getItem("key") !== null);
    showState(error instanceof Refusal ? error.message : "the server cannot be reached");
  }
  setTimeout(poll, POLL_MS);
}

byId("unlock").onsubmit = (event) => {
  event.preventDefault();
  const key = byId("key").value.trim();
  byId("key").value = "";
  // A header could not carry any other.
  if (!/^[ -~]+$/.test(key)) return askForKey(true);
  sessionStorage.setItem("key", key);
  byId("unlock").hidden = true;
  poll();
};
poll();

