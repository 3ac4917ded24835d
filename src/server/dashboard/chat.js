// The chat box, and the replay of a reply without drafts.

let messages = [];
let running = null;

/** @type {(report: any) => string} */
const receipt = ({ token_sha, tokens, rounds, tokens_per_second }) =>
  `${token_sha} · ${tokens} tokens in ${rounds} rounds · ${tokens_per_second.toFixed(1)} tok/s`;

// Follows new text, unless the reader has scrolled away from it.
/** @type {(change: () => void) => void} */
function following(change) {
  const turns = byId("turns");
  const atEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40;
  change();
  if (atEnd) turns.scrollTop = turns.scrollHeight;
}

/**
 * Runs one request at a time, and writes to `note` why it failed. Returns whether it ended.
 * @type {(note: HTMLElement, work: (signal: AbortSignal) => Promise<void>) => Promise<boolean>}
 */
async function alone(note, work) {
  const setBusy = (busy) => {
    [byId("send").hidden, byId("stop").hidden] = [busy, !busy];
    document.querySelectorAll(".replay, #clear").forEach((button) => (button.disabled = busy));
  };
  running = new AbortController();
  setBusy(true);
  try {
    await work(running.signal);
    return true;
  } catch (error) {
    note.className = "receipt error";
    note.textContent = running.signal.aborted ? "Stopped." : error.message;
    return false;
  } finally {
    running = null;
    setBusy(false);
  }
}

// The replay shares nothing with the first reply: no drafts, and no cached prompt.
/** @type {(request: object, first: any) => HTMLElement[]} */
function replayOf(request, first) {
  const [button, note] = [element("button", "quiet replay", "Replay without drafts"), element("p", "receipt")];
  button.onclick = () =>
    alone(note, async (signal) => {
      [note.className, note.textContent] = ["receipt", "Decoding one token a round…"];
      const plain = await complete({ ...request, draft: false, cache_prompt: false }, signal);
      const same = plain.token_sha === first.token_sha;
      note.className = same ? "receipt same" : "receipt error";
      following(() => (note.textContent = `${receipt(plain)} · ${same ? "the same tokens" : "OTHER TOKENS"}`));
      button.remove();
    });
  return [button, note];
}

/** @type {(question: string) => Promise<boolean>} */
function ask(question) {
  const number = (id) => (byId(id).value === "" ? undefined : byId(id).valueAsNumber);
  // The server's own seeds have more bits than a script's numbers keep.
  const [seed] = crypto.getRandomValues(new Uint32Array(1));
  const asked = [...messages, { role: "user", content: question }];
  const request = { messages: asked, seed, temperature: number("temperature"), max_tokens: number("limit") };
  const [reasoning, answer, note] = ["reasoning", "answer", "receipt"].map((part) => element("p", part));
  byId("turns").append(element("p", "question", question), reasoning, answer, note);
  byId("turns").scrollTop = byId("turns").scrollHeight;
  const write = ({ delta, drafted }) =>
    following(() => {
      for (const [part, text] of [[reasoning, delta.reasoning_content], [answer, delta.content]]) {
        if (text) part.append(drafted ? element("mark", "", text) : text);
      }
    });
  return alone(note, async (signal) => {
    const report = await complete({ ...request, return_drafted: true }, signal, write);
    messages = [...asked, { role: "assistant", content: answer.textContent, reasoning_content: reasoning.textContent }];
    following(() => {
      note.textContent = receipt(report);
      note.after(...replayOf(request, report));
    });
  });
}

byId("ask").onsubmit = async (event) => {
  event.preventDefault();
  const question = byId("question").value;
  if (running || !question.trim()) return;
  byId("question").value = "";
  // A turn that failed is not in the history, so its question comes back.
  if (!(await ask(question))) byId("question").value ||= question;
};
byId("question").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("ask").requestSubmit();
};
byId("stop").onclick = () => running?.abort();
byId("clear").onclick = () => {
  messages = [];
  byId("turns").replaceChildren();
};
