// A map in memory that a test can crash, and make fail.
#ifndef MAP_H
#define MAP_H

#include <pthread.h>

#include "seqfeed.h"

// A row never changes, and lives as long as its map.
typedef struct map_row {
  const char* table;
  seqfeed_bytes key;
  seqfeed_bytes value;
  struct map_row* older;
} map_row;

// The rows of all tables, sorted by table and key. A snapshot is a copy of it.
typedef struct {
  const map_row** rows;
  size_t count;
} map_contents;

typedef enum {
  MAP_WORKS,
  APPLY_IS_REFUSED,
  APPLY_FAILS_AFTER_COMMITTING,
  APPLY_SKIPS_DELETIONS,
  SYNC_DOES_NOTHING,
  SCAN_IGNORES_A_STOP,
  SCAN_IGNORES_ITS_START,
  SCAN_IGNORES_A_BAD_ROW,
} map_quirk;

// The feed's threads may call the map at any time, so the fields are used under the lock.
typedef struct {
  pthread_mutex_t lock;
  map_contents contents;
  map_contents synced;
  map_row* newest;
  int open_snapshots;
  int deleted_tables;
  const char* failing;
  map_quirk quirk;
  pthread_t faulty_thread;
  // Set this before attaching, to have `map_break` apply to every thread.
  bool is_faulty_everywhere;
} test_map;

test_map* map_new(void);
void map_free(test_map* map);
// Has every optional callback. It refuses tables whose names start with "!", and empty unfed keys.
seqfeed_map map_callbacks(test_map* map);
// Makes the callback `failing` fail, unless that is null. It and the quirk apply only to this
// thread's calls, so that background work cannot meet them first.
void map_break(test_map* map, const char* failing, map_quirk quirk);
// Writes around the feed. A null value deletes the key.
void map_put(test_map* map, const char* table, const char* key, const char* value);
// A null value stands for no row.
bool map_has(test_map* map, const char* table, const char* key, const char* value);
size_t map_bytes(test_map* map, const char* table);
// Loses all that has not been synced.
void map_crash(test_map* map);

#endif
