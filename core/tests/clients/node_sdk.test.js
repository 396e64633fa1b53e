// Couchbase's Node SDK against two nodes, which test_node_sdk.py starts and names in the environment.

const assert = require("node:assert/strict");
const { execFileSync } = require("node:child_process");
const { after, before, test } = require("node:test");
const couchbase = require("couchbase");

const { SEQFEED, SEQFEED_USER, SEQFEED_PASSWORD, SEQFEED_TLS_CA, NODE_A, NODE_B } = process.env;
const PATIENCE_MS = 60_000;
const MAJORITY = { durabilityLevel: couchbase.DurabilityLevel.Majority };

const seqfeed = (...args) => execFileSync(SEQFEED, args, { encoding: "utf8" });

const connect = (password) =>
  couchbase.connect(`couchbases://${NODE_A}`, {
    username: SEQFEED_USER,
    password,
    security: { trustStorePath: SEQFEED_TLS_CA },
    timeouts: { kvTimeout: PATIENCE_MS, kvDurableTimeout: PATIENCE_MS },
  });

let cluster, bucket, documents;

before(async () => {
  cluster = await connect(SEQFEED_PASSWORD);
  bucket = cluster.bucket("default");
  documents = bucket.defaultCollection();
});

after(() => cluster.close());

test("documents are written, read and removed, with CAS and in a collection", async () => {
  const { cas } = await documents.insert("one", { n: 1 });
  await assert.rejects(documents.insert("one", {}), couchbase.DocumentExistsError);
  await documents.replace("one", { n: 2 }, { cas, ...MAJORITY });
  await assert.rejects(documents.replace("one", {}, { cas }), couchbase.CasMismatchError);
  await bucket.collection("orders").upsert("one", [3]);
  assert.deepEqual((await documents.get("one")).content, { n: 2 });
  assert.equal(seqfeed("get", NODE_A, "one", "--collection", "orders"), "[3]");
  await documents.remove("one");
  await assert.rejects(documents.get("one"), couchbase.DocumentNotFoundError);
});

test("counters, sub-documents and time to live are refused by name, and change nothing", async () => {
  await documents.upsert("kept", { n: 1 }, { preserveExpiry: true });
  for (const [reason, request] of [
    [/no time to live/, () => documents.upsert("kept", { n: 2 }, { expiry: 60 })],
    [/no time to live/, () => documents.replace("kept", { n: 2 }, { expiry: 60 })],
    [/no time to live/, () => documents.touch("kept", 60)],
    [/no time to live/, () => documents.getAndTouch("kept", 60)],
    [/no counters/, () => documents.binary().increment("kept", 1)],
    [/no sub-document/, () => documents.lookupIn("kept", [couchbase.LookupInSpec.get("n")])],
    [/no sub-document/, () => documents.mutateIn("kept", [couchbase.MutateInSpec.upsert("n", 2)])],
  ]) {
    await assert.rejects(request, (error) => {
      assert.ok(error instanceof couchbase.UnsupportedOperationError);
      assert.match(error.cause.enhanced_error_info.context, reason);
      return true;
    });
  }
  assert.deepEqual((await documents.get("kept")).content, { n: 1 });
});

test("a ping reaches the REST routes of both nodes", async () => {
  const { services } = await cluster.ping({ serviceTypes: [couchbase.ServiceType.Management] });
  const reached = services.mgmt.filter((it) => it.state === couchbase.PingState.Ok);
  assert.deepEqual(reached.map((it) => it.remote).sort(), [NODE_A, NODE_B].sort());
});

test("a move is followed", async () => {
  await documents.upsert("moved", "before");
  seqfeed("move", NODE_A, NODE_B);
  assert.equal((await documents.get("moved")).content, "before");
  await documents.upsert("moved", "after", MAJORITY);
  assert.equal(seqfeed("get", NODE_B, "moved"), "after");
});

test("a wrong password is refused", async () => {
  await assert.rejects(connect("wrong"), couchbase.AuthenticationFailureError);
});
