import assert from "node:assert/strict";
import { Sandbox, Snapshot } from "sandbox-1";
import { act, bytes, credentials, server, visit } from "./common.mjs";

const source = { type: "tarball", url: process.env.TARBALL };
const box = await Sandbox.create({ ...credentials, source, ports: [3000], timeout: 120_000, runtime: "node24", env: { A: "1" } });
assert.equal(box.status, "running");

const done = await box.runCommand({ cmd: "sh", args: ["-c", "cat /vercel/sandbox/seeded; echo $A$B; echo é >&2; exit 3"], env: { B: "2" } });
assert.deepEqual([done.exitCode, await done.stdout(), await done.stderr()], [3, "from the tarball\n12\n", "é\n"]);

await box.mkDir("made/deep");
await box.writeFiles([{ path: "made/deep/bytes", content: bytes }, { path: "/tmp/run", content: Buffer.from("echo ran"), mode: 0o755 }]);
assert.deepEqual(await box.readFileToBuffer({ path: "deep/bytes", cwd: "made" }), bytes);
assert.equal(await box.readFileToBuffer({ path: "missing" }), null);
await assert.rejects(box.readFileToBuffer({ path: "made" }), "an error must not be taken for the file");
assert.equal(await (await box.runCommand("sh", ["-c", "/tmp/run"])).stdout(), "ran\n");

const app = await box.runCommand({ cmd: "node", args: ["-e", server], detached: true });
for await (const line of app.logs()) {
  assert.deepEqual([line.stream, line.data], ["stdout", "up\n"]);
  break;
}
assert.equal(visit(box.routes[0].url), "served");
await (await box.getCommand(app.cmdId)).kill();
assert.equal((await app.wait()).exitCode, 143);

await box.extendTimeout(60_000);
assert.ok(box.timeout > 180_000);
assert.equal(await box.updateNetworkPolicy("allow-all"), "allow-all");
await assert.rejects(box.updateNetworkPolicy("deny-all"), (error) => error.response.status === 400);
await act(box.sandboxId, "park");
await assert.rejects(box.runCommand("true"), (error) => error.response.status === 409);
await act(box.sandboxId, "resume");

const snapshot = await box.snapshot();
assert.equal((await Sandbox.get({ ...credentials, sandboxId: box.sandboxId })).status, "stopped");
assert.equal((await Snapshot.get({ ...credentials, snapshotId: snapshot.snapshotId })).status, "created");
assert.deepEqual((await Snapshot.list(credentials)).json.snapshots.map(({ id }) => id), [snapshot.snapshotId]);
{
  await using copy = await Sandbox.create({ ...credentials, source: { type: "snapshot", snapshotId: snapshot.snapshotId } });
  assert.equal(copy.sourceSnapshotId, snapshot.snapshotId);
  assert.deepEqual(await copy.readFileToBuffer({ path: "made/deep/bytes" }), bytes);
  assert.equal(String(await copy.readFileToBuffer({ path: "/tmp/run" })), "echo ran");
  assert.deepEqual((await Sandbox.list(credentials)).json.sandboxes.map(({ id }) => id), [copy.sandboxId]);
  assert.equal((await copy.stop({ blocking: true })).status, "stopped");
}
await snapshot.delete();
assert.equal(snapshot.status, "deleted");
