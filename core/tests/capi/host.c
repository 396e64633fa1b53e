#include "host.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "check.h"

seqfeed_config small_config(void) {
  return (seqfeed_config){
      .size = sizeof(seqfeed_config), .partitions = PARTITIONS, .memory_budget_bytes = 64 << 10};
}

static void start(test_host* host) {
  const seqfeed_store callbacks = store_callbacks(host->store);
  seqfeed_config config = small_config();
  // The tests count open views, which must not expire meanwhile.
  config.view_timeout_ms = UINT32_MAX;
  OK(seqfeed_engine_open(&callbacks, &config, &host->engine));
}

test_host host_open(void) {
  test_host host = {.store = store_new()};
  start(&host);
  return host;
}

void host_restart(test_host* host) {
  OK(seqfeed_engine_free(host->engine));
  store_crash(host->store);
  start(host);
}

void host_close(test_host* host) {
  OK(seqfeed_engine_free(host->engine));
  store_free(host->store);
}

void* allocate(size_t bytes) {
  void* memory = calloc(1, bytes);
  CHECK(memory != NULL);
  return memory;
}

seqfeed_bytes append(char** space, seqfeed_bytes bytes) {
  const seqfeed_bytes copy = {*space, bytes.len};
  if (bytes.len > 0) memcpy(*space, bytes.data, bytes.len);
  *space += bytes.len;
  return copy;
}

int compare(seqfeed_bytes left, seqfeed_bytes right) {
  const size_t common = left.len < right.len ? left.len : right.len;
  const int order = common == 0 ? 0 : memcmp(left.data, right.data, common);
  return order != 0 ? order : (left.len > right.len) - (left.len < right.len);
}

seqfeed_bytes text(const char* string) { return (seqfeed_bytes){string, strlen(string)}; }

seqfeed_change put(const char* key, const char* value) {
  return (seqfeed_change){
      .size = sizeof(seqfeed_change), .key = text(key), .value = text(value), .op = SEQFEED_OP_PUT};
}

seqfeed_change deletion(const char* key) {
  seqfeed_change change = put(key, "");
  change.op = SEQFEED_OP_DELETE;
  return change;
}

seqfeed_txn* stage(const test_host* host, uint32_t partition, seqfeed_change* change) {
  seqfeed_txn* txn;
  OK(seqfeed_txn_begin(host->engine, partition, &txn));
  OK(seqfeed_txn_stage(txn, change, &change->seqno));
  return txn;
}

void commit(const test_host* host, uint32_t partition, seqfeed_change change,
            seqfeed_durability durability) {
  seqfeed_txn* txn = stage(host, partition, &change);
  store_commit(host->store, partition, &change, 1, durability);
  OK(seqfeed_txn_publish(txn, durability));
}

void fill(const test_host* host, int count) {
  for (int i = 0; i < count; i++) {
    char key[MAX_TEXT];
    snprintf(key, sizeof key, "key%d", i);
    commit(host, 0, put(key, "value"), SEQFEED_SYNCED);
  }
}

seqfeed_request first_partition(uint64_t flags) {
  static const uint32_t first = 0;
  return (seqfeed_request){
      .size = sizeof(seqfeed_request), .flags = flags, .partitions = &first, .partition_count = 1};
}

seqfeed_subscription* subscribe(const test_host* host, seqfeed_request request) {
  seqfeed_subscription* subscription;
  OK(seqfeed_subscribe(host->engine, &request, &subscription));
  return subscription;
}

seqfeed_subscription* subscribe_at(const test_host* host, const saved_position* saved) {
  const seqfeed_bytes position = bytes_of(saved);
  seqfeed_request request = first_partition(0);
  request.positions = &position;
  request.position_count = 1;
  return subscribe(host, request);
}

seqfeed_event expect(seqfeed_subscription* subscription, seqfeed_event_kind kind) {
  seqfeed_event event = {.size = sizeof event};
  OK(seqfeed_recv(subscription, DEADLINE_MS, &event));
  CHECK(event.kind == kind && (event.batch != NULL) == (kind == SEQFEED_EVENT_BATCH));
  return event;
}

void expect_changes(seqfeed_subscription* subscription, const char* expected) {
  while (*expected != '\0') {
    seqfeed_batch* batch = expect(subscription, SEQFEED_EVENT_BATCH).batch;
    seqfeed_change change = {.size = sizeof change};
    seqfeed_status status;
    while ((status = seqfeed_batch_next(batch, &change)) == SEQFEED_OK) {
      const bool is_put = change.op == SEQFEED_OP_PUT;
      char got[4 * MAX_TEXT];
      snprintf(got, sizeof got, "%s%.*s%s%.*s@%" PRIu64 " ", is_put ? "" : "-", (int)change.key.len,
               (const char*)change.key.data, is_put ? "=" : "", (int)change.value.len,
               (const char*)change.value.data, change.seqno);
      if (strncmp(got, expected, strlen(got)) != 0) check_failed(got, 0, expected);
      expected += strlen(got);
    }
    CHECK(status == SEQFEED_DONE);
    OK(seqfeed_batch_free(batch));
  }
}

seqfeed_status poll_once(seqfeed_subscription* subscription) {
  seqfeed_event event = {.size = sizeof event};
  return seqfeed_recv(subscription, 0, &event);
}

saved_position save(seqfeed_subscription* subscription, uint32_t partition) {
  seqfeed_bytes position;
  OK(seqfeed_subscription_position(subscription, partition, &position));
  saved_position saved = {.len = position.len};
  CHECK(position.len <= sizeof saved.bytes);
  memcpy(saved.bytes, position.data, position.len);
  return saved;
}

seqfeed_bytes bytes_of(const saved_position* saved) {
  return (seqfeed_bytes){saved->bytes, saved->len};
}
