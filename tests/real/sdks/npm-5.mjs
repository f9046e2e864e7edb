import assert from "node:assert/strict";
import { Readable } from "node:stream";
import { Sandbox, Snapshot } from "sandbox-5";
import { act, bytes, credentials, server, visit } from "./common.mjs";

let resumes = 0;
const settings = { ...credentials, name: "five", onResume: async () => void resumes++ };
const box = await Sandbox.getOrCreate({
  ...settings,
  source: { type: "tarball", url: process.env.TARBALL },
  ports: [3000],
  tags: { team: "web" },
  resources: { vcpus: 1 },
  __preview_password: "correct horse",
});
assert.deepEqual([box.status, box.persistent, box.vcpus, box.tags], ["running", true, 1, { team: "web" }]);
await assert.rejects(Sandbox.create(settings), (error) => error.response.status === 409);
await assert.rejects(Sandbox.get({ ...settings, projectId: "other" }), (error) => error.response.status === 404);
await assert.rejects(Sandbox.create({ ...credentials, networkPolicy: "deny-all" }), /only allow-all/);

const done = await box.runCommand({ cmd: "sh", args: ["-c", "cat seeded; echo é >&2; exit 3"] });
assert.deepEqual([done.exitCode, await done.stdout(), await done.stderr()], [3, "from the tarball\n", "é\n"]);
assert.equal((await box.runCommand({ cmd: "sleep", args: ["100"], timeoutMs: 100 })).exitCode, 137);
const counted = await box.runCommand({ cmd: "wc", args: ["-c"], stdin: Readable.from([bytes, bytes, bytes, bytes]) });
assert.equal(Number(await counted.stdout()), bytes.length * 4);

await box.writeFiles([{ path: "made/bytes", content: bytes }]);
assert.deepEqual(await box.readFileToBuffer({ path: "made/bytes" }), bytes);
assert.equal(await box.readFileToBuffer({ path: "missing" }), null);
await box.fs.writeFile("/vercel/sandbox/made/text", "text");
assert.deepEqual((await box.fs.readdir("made")).sort(), ["bytes", "text"]);
assert.equal((await box.fs.stat("made/bytes")).size, bytes.length);

const app = await box.runCommand({ cmd: "node", args: ["-e", server], detached: true });
await app.logs().next();
await act(box.currentSession().sessionId, "sleep");
assert.equal(visit(box.routes[0].url, "--header", "X-Wakegate-Password: correct horse"), "served");
await app.kill("SIGINT");
assert.equal((await app.wait()).exitCode, 130);

await box.extendTimeout(60_000);
await box.update({ tags: { team: "api" }, ports: [3000, 4000], timeout: 600_000 });
assert.deepEqual([box.tags, box.routes.length, box.timeout], [{ team: "api" }, 2, 600_000]);

assert.equal((await box.stop()).status, "stopped");
assert.equal(await (await box.runCommand("cat", ["made/text"])).stdout(), "text");
assert.equal(resumes, 1);

const snapshot = await box.snapshot({ expiration: 86_400_000 });
assert.ok((await Snapshot.get({ ...credentials, snapshotId: snapshot.snapshotId })).expiresAt > new Date());
assert.equal((await box.listSnapshots()).snapshots.length, 1);
await box.fs.writeFile("made/text", "later");
const fork = await Sandbox.fork({ ...credentials, sourceSandbox: "five", name: "five-fork" });
await box.update({ currentSnapshotId: snapshot.snapshotId });
assert.deepEqual([await box.fs.readFile("made/text", "utf8"), await fork.fs.readFile("made/text", "utf8")], ["text", "later"]);

const names = async (options) => (await Array.fromAsync(await Sandbox.list({ ...credentials, ...options }))).map(({ name }) => name);
assert.deepEqual(await names({ limit: 1 }), ["five-fork", "five"]);
assert.deepEqual(await names({ limit: 1, sortBy: "name", sortOrder: "asc", tags: { team: "api" } }), ["five", "five-fork"]);
assert.equal((await box.listSessions()).sessions.length, 1);

await box.delete({ deleteOrphanSnapshots: true });
await fork.delete();
assert.deepEqual([await names(), (await Snapshot.list(credentials)).snapshots], [[], []]);
