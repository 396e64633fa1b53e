// Runs the conformance suite on the test map and the test store, with and without planted faults.
// The library must have the feature `testing`.
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "check.h"
#include "host.h"
#include "map.h"

#ifndef WITH_CONFORMANCE
void conformance_tests(void) { puts("skipped the conformance tests; define WITH_CONFORMANCE"); }
#else

// ASan makes the map's whole suite six times as slow. Its faulty maps make each kind of call.
#ifdef __SANITIZE_ADDRESS__
enum { IS_SANITIZED = 1 };
#else
enum { IS_SANITIZED = 0 };
#endif

// Stands in for the files of the suite's folders, of which two at most are in use.
typedef struct {
  struct {
    char folder[4096];
    test_map* map;
    test_store* store;
  } slots[2];
  map_quirk map_fault;
  store_quirk store_fault;
} test_disk;

static void empty_slot(test_disk* disk, size_t index) {
  if (disk->slots[index].map != NULL) map_free(disk->slots[index].map);
  if (disk->slots[index].store != NULL) store_free(disk->slots[index].store);
  memset(&disk->slots[index], 0, sizeof disk->slots[index]);
}

// Returns the folder's slot. A new folder takes that of one that has been removed.
static size_t slot_of(test_disk* disk, const char* folder) {
  for (size_t i = 0; i < 2; i++) {
    if (strcmp(disk->slots[i].folder, folder) == 0) return i;
  }
  const size_t index = access(disk->slots[0].folder, F_OK) == 0;
  CHECK(access(disk->slots[index].folder, F_OK) != 0);
  empty_slot(disk, index);
  snprintf(disk->slots[index].folder, sizeof disk->slots[index].folder, "%s", folder);
  return index;
}

// This counts what is open, to show that the suite closes or crashes each exactly once.
static int open_count;

static void close_any(void* context) {
  (void)context;
  open_count--;
}

static seqfeed_status finish(test_disk* disk, seqfeed_status status) {
  CHECK(open_count == 0);
  empty_slot(disk, 0);
  empty_slot(disk, 1);
  return status;
}

static seqfeed_status open_map(void* context, const char* folder, seqfeed_map* callbacks) {
  test_disk* disk = context;
  test_map** map = &disk->slots[slot_of(disk, folder)].map;
  if (*map == NULL) *map = map_new();
  (*map)->is_faulty_everywhere = true;
  map_break(*map, NULL, disk->map_fault);
  CHECK(callbacks->size == sizeof *callbacks && callbacks->get == NULL);
  *callbacks = map_callbacks(*map);
  // RocksDB has a `last`, so this checks the feed's way of doing without.
  callbacks->last = NULL;
  callbacks->limits = (seqfeed_limits){.key_bytes = 511, .value_bytes = 1 << 16, .no_empty_key = 1};
  open_count++;
  return SEQFEED_OK;
}

static seqfeed_status crash_map(void* map, const char* folder) {
  CHECK(access(folder, F_OK) == 0);
  map_crash(map);
  close_any(map);
  return SEQFEED_OK;
}

static seqfeed_status check_map(map_quirk fault) {
  test_disk disk = {.map_fault = fault};
  const seqfeed_map_harness harness = {sizeof harness, &disk, open_map, close_any, crash_map};
  return finish(&disk, seqfeed_check_map(&harness));
}

static void the_map_conforms(void) { OK(check_map(MAP_WORKS)); }

static void a_faulty_map_is_caught(void) {
  FAILS(check_map(APPLY_SKIPS_DELETIONS), SEQFEED_ERR_STORE, "MapRows: ");
  FAILS(check_map(SYNC_DOES_NOTHING), SEQFEED_ERR_STORE, "`a_crash_keeps_what_was_synced`");
}

static seqfeed_status open_store(void* context, const char* folder, seqfeed_store* callbacks) {
  test_disk* disk = context;
  test_store** store = &disk->slots[slot_of(disk, folder)].store;
  if (*store == NULL) *store = store_new();
  (*store)->quirk = disk->store_fault;
  *callbacks = store_callbacks(*store);
  callbacks->limits.value_bytes = 1 << 16;
  open_count++;
  return SEQFEED_OK;
}

static seqfeed_status crash_store(void* store, const char* folder) {
  (void)folder;
  store_crash(store);
  close_any(store);
  return SEQFEED_OK;
}

static seqfeed_status commit_path(void* context, const seqfeed_engine* engine, uint32_t partition,
                                  const seqfeed_change* changes, size_t count) {
  test_store* store = context;
  seqfeed_txn* txn;
  FAILS(seqfeed_txn_begin(engine, partition + 1, &txn), SEQFEED_ERR_INVALID, "the suite's engine");
  seqfeed_status status = seqfeed_txn_begin(engine, partition, &txn);
  if (status != SEQFEED_OK) return status;
  seqfeed_change* staged = allocate(count * sizeof *staged);
  for (size_t i = 0; i < count && status == SEQFEED_OK; i++) {
    staged[i] = changes[i];
    status = seqfeed_txn_stage(txn, &staged[i], &staged[i].seqno);
  }
  if (status != SEQFEED_OK) {
    OK(seqfeed_txn_abort(txn));
  } else if (store_commit(store, partition, staged, count, SEQFEED_BUFFERED)) {
    OK(seqfeed_txn_publish(txn, SEQFEED_BUFFERED));
  } else {
    OK(store->quirk == HOST_ABORTS_WHEN_IN_DOUBT ? seqfeed_txn_abort(txn)
                                                 : seqfeed_txn_abandon(txn));
    status = seqfeed_store_fail("the commit failed");
  }
  free(staged);
  return status;
}

static seqfeed_status host_rows(void* context, seqfeed_host_rows* rows) {
  test_store* store = context;
  pthread_mutex_lock(&store->lock);
  for (const table* data = store->tables; data < store->tables + STORE_PARTITIONS; data++) {
    for (size_t i = 0; i < data->count; i++) {
      const seqfeed_change* found = &data->rows[i]->change;
      if (found->op != SEQFEED_OP_PUT && store->quirk != HOST_KEEPS_DELETED_ROWS) continue;
      OK(seqfeed_host_rows_add(rows, found->collection, found->key, found->value));
    }
  }
  pthread_mutex_unlock(&store->lock);
  return SEQFEED_OK;
}

static void fail_next_commit(void* context, bool commits) {
  ((test_store*)context)->next_commit = commits ? COMMIT_FAILS_AFTER : COMMIT_FAILS_BEFORE;
}

static seqfeed_status check_store(store_quirk fault, const char* waived) {
  test_disk disk = {.store_fault = fault};
  const seqfeed_store_harness harness = {.size = sizeof harness,
                                         .context = &disk,
                                         .open = open_store,
                                         .close = close_any,
                                         .crash = crash_store,
                                         .commit = commit_path,
                                         .rows = host_rows,
                                         .fail_next_commit = fail_next_commit,
                                         .waived = &waived,
                                         .waived_count = waived != NULL};
  return finish(&disk, seqfeed_check_store(&harness));
}

static void the_store_conforms(void) { OK(check_store(NO_QUIRK, NULL)); }

static void a_faulty_host_is_caught_unless_it_waives_the_duty(void) {
  FAILS(check_store(HOST_KEEPS_DELETED_ROWS, NULL), SEQFEED_ERR_STORE, "the host's own table");
  FAILS(check_store(HOST_ABORTS_WHEN_IN_DOUBT, NULL), SEQFEED_ERR_STORE, "FailedCommit: ");
  OK(check_store(HOST_ABORTS_WHEN_IN_DOUBT, "FailedCommit"));
}

static seqfeed_status open_nothing(void* fails, const char* folder, seqfeed_map* callbacks) {
  (void)folder;
  (void)callbacks;
  if (fails != NULL) return seqfeed_store_fail("the disk is on fire");
  open_count++;
  return SEQFEED_OK;
}

static void a_bad_harness_is_an_error(void) {
  seqfeed_map_harness harness = {.size = sizeof harness, .open = open_nothing};
  const seqfeed_store_harness empty = {.size = sizeof empty};
  IS_NULL(seqfeed_check_map(NULL), "harness");
  IS_NULL(seqfeed_check_store(NULL), "harness");
  IS_NULL(seqfeed_check_store(&empty), "harness.open");
  IS_NULL(seqfeed_host_rows_add(NULL, 0, text(""), text("")), "rows");
  IS_NULL(seqfeed_check_map(&harness), "harness.close");
  harness.close = close_any;
  FAILS(seqfeed_check_map(&harness), SEQFEED_ERR_STORE, "`map.open_snapshot` is null");
  harness.context = &harness;
  FAILS(seqfeed_check_map(&harness), SEQFEED_ERR_STORE, "in `open`, the disk is on fire");
  CHECK(open_count == 0);
}

void conformance_tests(void) {
  RUN(a_bad_harness_is_an_error);
  RUN(the_store_conforms);
  RUN(a_faulty_host_is_caught_unless_it_waives_the_duty);
  RUN(a_faulty_map_is_caught);
  // On a loaded machine this may need more time than other tests get. The suite has deadlines.
  if (!IS_SANITIZED) RUN_FOR(the_map_conforms, 600);
}
#endif
