// An engine on the test store, and short ways to write and read.
#ifndef HOST_H
#define HOST_H

#include "store.h"

enum { MANY_ROWS = 256, MAX_TEXT = 32 };

typedef struct {
  test_store* store;
  seqfeed_engine* engine;
} test_host;

typedef struct {
  unsigned char bytes[128];
  size_t len;
} saved_position;

// The budget is so small that a backfill of a few dozen rows takes several chunks.
seqfeed_config small_config(void);
test_host host_open(void);
// Opens the engine again, so that all that was written is only in the store.
void host_restart(test_host* host);
void host_close(test_host* host);

// Returns zeroed memory.
void* allocate(size_t bytes);
// Copies `bytes` to `*space`, and moves that on.
seqfeed_bytes append(char** space, seqfeed_bytes bytes);
int compare(seqfeed_bytes left, seqfeed_bytes right);
seqfeed_bytes text(const char* string);
seqfeed_change put(const char* key, const char* value);
seqfeed_change deletion(const char* key);
// Begins a transaction, and stages `change`, which gets its seqno.
seqfeed_txn* stage(const test_host* host, uint32_t partition, seqfeed_change* change);
void commit(const test_host* host, uint32_t partition, seqfeed_change change,
            seqfeed_durability durability);
// Commits this many keys to partition 0.
void fill(const test_host* host, int count);

// Returns a request for partition 0 alone.
seqfeed_request first_partition(uint64_t flags);
seqfeed_subscription* subscribe(const test_host* host, seqfeed_request request);
seqfeed_subscription* subscribe_at(const test_host* host, const saved_position* saved);
seqfeed_event expect(seqfeed_subscription* subscription, seqfeed_event_kind kind);
// Reads batches until they make up `expected`, which is like "a=1@1 -b@2 ".
void expect_changes(seqfeed_subscription* subscription, const char* expected);
seqfeed_status poll_once(seqfeed_subscription* subscription);
saved_position save(seqfeed_subscription* subscription, uint32_t partition);
seqfeed_bytes bytes_of(const saved_position* saved);

#endif
