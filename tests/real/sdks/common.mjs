// What both npm suites share. They run beside the installed SDKs, with BASE, TOKEN and TARBALL set.
import { execFileSync } from "node:child_process";

const { BASE, TOKEN, CA } = process.env;

// The SDKs have no base URL, only a `fetch` option. One call of 1.10.2 ignores that, so the global one is replaced too.
const realFetch = globalThis.fetch;
globalThis.fetch = (url, init) => {
  const { pathname, search } = new URL(url);
  return realFetch(BASE + pathname + search, { ...init, dispatcher: undefined });
};

export const credentials = { token: TOKEN, teamId: "team", projectId: "prj", fetch };
export const bytes = Buffer.from(Array.from({ length: 300_000 }, (_, index) => (index * 7) % 256));
export const server = "require('http').createServer((_, response) => response.end('served')).listen(3000); console.log('up')";

export function visit(url, ...options) {
  const curl = ["--silent", "--noproxy", "*", "--connect-to", "::127.0.0.1:", "--cacert", CA];
  return execFileSync("curl", [...curl, ...options, url], { encoding: "utf8" });
}

export function act(id, action) {
  return realFetch(`${BASE}/v1/sandboxes/${id}/${action}`, { method: "POST", headers: { authorization: `Bearer ${TOKEN}` } });
}
