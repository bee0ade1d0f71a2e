// Calls to the server. Paths are relative, so the page also works under a route prefix.

const KEY_ITEM = "podserve-api-key";

export class KeyError extends Error {}

export const hasKey = () => sessionStorage.getItem(KEY_ITEM) !== null;
export const setKey = (key) => sessionStorage.setItem(KEY_ITEM, key);
export const forgetKey = () => sessionStorage.removeItem(KEY_ITEM);

// Throws an Error with the server's own message unless the reply is a success.
export async function call(path, { body, signal }) {
  const headers = {};
  if (hasKey()) {
    // A header holds bytes, and the server compares those of UTF-8.
    const key = new TextEncoder().encode(sessionStorage.getItem(KEY_ITEM));
    headers.authorization = `Bearer ${String.fromCharCode(...key)}`;
  }
  const options = { headers, signal, cache: "no-store" };
  if (body) {
    headers["content-type"] = "application/json";
    Object.assign(options, { method: "POST", body: JSON.stringify(body) });
  }
  const response = await fetch(path, options).catch((cause) => {
    throw new Error("The server does not answer.", { cause });
  });
  if (response.ok) return response;
  const reply = await response.json().catch(() => null);
  const message = reply?.error?.message ?? `The server answered ${response.status}.`;
  throw response.status === 401 ? new KeyError(message) : new Error(message);
}

// The chunks of an OpenAI stream. Throws if it ends with an error, or without [DONE].
export async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection ended before the reply did.");
}
