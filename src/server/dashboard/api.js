// The server's API and its key, and the one way in which text enters the page. The three scripts are one module.

// A proxy may have put the page under a prefix.
const ROOT = location.pathname.replace(/\/+dashboard\/*$/, "");

/** @type {(id: string) => any} */
const byId = (id) => document.getElementById(id);

/** @type {(tag: string, className: string, text?: string) => HTMLElement} */
const element = (tag, className, text = "") => Object.assign(document.createElement(tag), { className, textContent: text });

class Refusal extends Error {
  status = 0;
}

/** @type {(route: string, options?: RequestInit) => Promise<Response>} */
async function call(route, options = {}) {
  const key = sessionStorage.getItem("key");
  const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
  const response = await fetch(location.origin + ROOT + route, { ...options, headers, cache: "no-store" });
  if (response.ok) return response;
  const reply = await response.json().catch(() => ({}));
  const message = reply.error?.message ?? `the server answered ${response.status}`;
  throw Object.assign(new Refusal(message), { status: response.status });
}

/**
 * Streams a chat completion to `onChoice`, and returns its `tensorfold` block with the count of its tokens.
 * @type {(request: object, signal: AbortSignal, onChoice?: (choice: any) => void) => Promise<any>}
 */
async function complete(request, signal, onChoice = () => {}) {
  const body = JSON.stringify({ ...request, stream: true });
  const response = await call("/chat/completions", { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: {"))) {
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      chunk.choices.forEach(onChoice);
      if (chunk.tensorfold) return { ...chunk.tensorfold, tokens: chunk.usage.completion_tokens };
    }
  }
  throw new Error("the stream ended before the reply did");
}

