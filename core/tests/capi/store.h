// A store in memory that a test can crash, and make fail.
#ifndef STORE_H
#define STORE_H

#include <pthread.h>

#include "seqfeed.h"

enum { PARTITIONS = 2, MAX_ROWS = 256, MAX_TEXT = 32, MAX_STATE = 1024 };

typedef struct {
  char key[MAX_TEXT];
  char value[MAX_TEXT];
  uint64_t seqno;
  seqfeed_op op;
} row;

// A table holds every version, in seqno order. A view is a copy of it.
typedef struct {
  row rows[MAX_ROWS];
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
} store_quirk;

// A test changes the fields only while the engine has no reason to call the store.
typedef struct {
  pthread_mutex_t lock;
  table tables[PARTITIONS];
  table synced[PARTITIONS];
  unsigned char states[PARTITIONS][MAX_STATE];
  size_t state_bytes[PARTITIONS];
  int open_views;
  // The name of a callback that fails, or null.
  const char* failing;
  store_quirk quirk;
} test_store;

test_store* store_new(void);
void store_free(test_store* store);
seqfeed_store store_callbacks(test_store* store);
void store_commit(test_store* store, uint32_t partition, const seqfeed_change* change,
                  seqfeed_durability durability);
// Loses all that has not been synced.
void store_crash(test_store* store);

#endif
