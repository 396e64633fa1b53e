// A store in memory that a test can crash, and make fail.
#ifndef STORE_H
#define STORE_H

#include <pthread.h>

#include "seqfeed.h"

// The conformance suite uses all of a store's partitions, and the other tests only two.
enum { PARTITIONS = 2, STORE_PARTITIONS = 4, MAX_STATE = 20 << 10 };

// A row never changes, and lives as long as its store.
typedef struct row {
  seqfeed_change change;
  struct row* older;
} row;

// A table has each key's newest change, in seqno order. A view is a copy of it.
typedef struct {
  const row** rows;
  size_t count;
  uint64_t high_seqno;
  uint64_t purge_seqno;
} table;

typedef enum {
  NO_QUIRK,
  FAILS_WITHOUT_A_MESSAGE,
  SCAN_IGNORES_A_FULL_CHUNK,
  SCAN_IGNORES_A_BAD_CHANGE,
  SCAN_REPEATS_A_SEQNO,
  SCAN_IS_FULL_OF_NOTHING,
  LOAD_IGNORES_A_REPEATED_STATE,
  HOST_KEEPS_DELETED_ROWS,
  HOST_ABORTS_WHEN_IN_DOUBT,
} store_quirk;

// A test changes the fields only while the engine has no reason to call the store.
typedef struct {
  pthread_mutex_t lock;
  table tables[STORE_PARTITIONS];
  table synced[STORE_PARTITIONS];
  row* newest;
  unsigned char states[STORE_PARTITIONS][MAX_STATE];
  size_t state_bytes[STORE_PARTITIONS];
  int open_views;
  // The name of a callback that fails, or null.
  const char* failing;
  store_quirk quirk;
  enum { COMMIT_WORKS, COMMIT_FAILS_BEFORE, COMMIT_FAILS_AFTER } next_commit;
} test_store;

test_store* store_new(void);
void store_free(test_store* store);
seqfeed_store store_callbacks(test_store* store);
// Returns false if `next_commit` has made it fail.
bool store_commit(test_store* store, uint32_t partition, const seqfeed_change* changes,
                  size_t count, seqfeed_durability durability);
// Loses all that has not been synced.
void store_crash(test_store* store);

#endif
