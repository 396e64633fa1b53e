#include "store.h"

#include <stdlib.h>

#include "check.h"
#include "host.h"

// No release has this status.
enum { NOT_A_STATUS = 12345 };

test_store* store_new(void) {
  test_store* store = allocate(sizeof *store);
  pthread_mutex_init(&store->lock, NULL);
  return store;
}

void store_free(test_store* store) {
  CHECK(store->open_views == 0);
  while (store->newest != NULL) {
    row* freed = store->newest;
    store->newest = freed->older;
    free(freed);
  }
  for (int partition = 0; partition < STORE_PARTITIONS; partition++) {
    free(store->tables[partition].rows);
    free(store->synced[partition].rows);
  }
  pthread_mutex_destroy(&store->lock);
  free(store);
}

// Replaces `to` with a copy of `from` that has room for `extra` more rows.
static void copy_table(table* to, table from, size_t extra) {
  const row** rows = allocate((from.count + extra + 1) * sizeof(row*));
  if (from.count > 0) memcpy(rows, from.rows, from.count * sizeof(row*));
  free(to->rows);
  *to = from;
  to->rows = rows;
}

static void copy_tables(table* to, const table* from) {
  for (int i = 0; i < STORE_PARTITIONS; i++) copy_table(&to[i], from[i], 0);
}

// The table must have room for one more row.
static void add_row(test_store* store, table* data, const seqfeed_change* change) {
  row* added = allocate(sizeof *added + change->key.len + change->value.len);
  char* space = (char*)(added + 1);
  *added = (row){*change, store->newest};
  added->change.key = append(&space, change->key);
  added->change.value = append(&space, change->value);
  store->newest = added;
  size_t kept = 0;
  for (size_t i = 0; i < data->count; i++) {
    const seqfeed_change* old = &data->rows[i]->change;
    if (old->collection != change->collection || compare(old->key, change->key) != 0) {
      data->rows[kept++] = data->rows[i];
    }
  }
  data->rows[kept] = added;
  data->count = kept + 1;
  data->high_seqno = change->seqno;
}

bool store_commit(test_store* store, uint32_t partition, const seqfeed_change* changes,
                  size_t count, seqfeed_durability durability) {
  pthread_mutex_lock(&store->lock);
  table* data = &store->tables[partition];
  copy_table(data, *data, count);
  for (size_t i = 0; i < count && store->next_commit != COMMIT_FAILS_BEFORE; i++) {
    add_row(store, data, &changes[i]);
  }
  if (durability == SEQFEED_SYNCED) copy_table(&store->synced[partition], *data, 0);
  const bool succeeds = store->next_commit == COMMIT_WORKS;
  store->next_commit = COMMIT_WORKS;
  pthread_mutex_unlock(&store->lock);
  return succeeds;
}

void store_crash(test_store* store) { copy_tables(store->tables, store->synced); }

// Locks the store, unless the callback is to fail.
static seqfeed_status enter(test_store* store, const char* callback) {
  if (store->failing != NULL && strcmp(store->failing, callback) == 0) {
    if (store->quirk == FAILS_WITHOUT_A_MESSAGE) return NOT_A_STATUS;
    return seqfeed_store_fail("the disk is on fire");
  }
  pthread_mutex_lock(&store->lock);
  return SEQFEED_OK;
}

static seqfeed_status leave(test_store* store, seqfeed_status status) {
  pthread_mutex_unlock(&store->lock);
  return status;
}

static seqfeed_status load_state(void* context, seqfeed_states* states) {
  test_store* store = context;
  seqfeed_status status = enter(store, "load_state");
  if (status != SEQFEED_OK) return status;
  for (uint32_t partition = 0; partition < STORE_PARTITIONS; partition++) {
    const seqfeed_bytes state = {store->states[partition], store->state_bytes[partition]};
    if (state.len == 0) continue;
    OK(seqfeed_states_add(states, partition, state));
    if (store->quirk == LOAD_IGNORES_A_REPEATED_STATE) {
      CHECK(seqfeed_states_add(states, partition, state) == SEQFEED_ERR_INVALID);
    }
  }
  return leave(store, SEQFEED_OK);
}

static seqfeed_status save_state(void* context, const uint32_t* partitions,
                                 const seqfeed_bytes* states, size_t count) {
  test_store* store = context;
  seqfeed_status status = enter(store, "save_state");
  if (status != SEQFEED_OK) return status;
  for (size_t i = 0; i < count; i++) {
    CHECK(partitions[i] < STORE_PARTITIONS && states[i].len <= MAX_STATE);
    memcpy(store->states[partitions[i]], states[i].data, states[i].len);
    store->state_bytes[partitions[i]] = states[i].len;
  }
  return leave(store, SEQFEED_OK);
}

static seqfeed_status sync_all(void* context) {
  test_store* store = context;
  seqfeed_status status = enter(store, "sync");
  if (status != SEQFEED_OK) return status;
  copy_tables(store->synced, store->tables);
  return leave(store, SEQFEED_OK);
}

static seqfeed_status open_view(void* context, uint32_t partition, seqfeed_view* view) {
  test_store* store = context;
  seqfeed_status status = enter(store, "open_view");
  if (status != SEQFEED_OK) return status;
  table* copy = allocate(sizeof *copy);
  CHECK(view->size == sizeof *view);
  copy_table(copy, store->tables[partition], 0);
  view->handle = copy;
  view->high_seqno = copy->high_seqno;
  view->purge_seqno = copy->purge_seqno;
  store->open_views++;
  return leave(store, SEQFEED_OK);
}

static seqfeed_status scan(void* context, void* handle, uint64_t after, seqfeed_chunk* chunk) {
  test_store* store = context;
  const table* view = handle;
  seqfeed_status status = enter(store, "scan");
  if (status != SEQFEED_OK) return status;
  const store_quirk quirk = store->quirk;
  if (quirk == SCAN_IS_FULL_OF_NOTHING) return leave(store, SEQFEED_FULL);
  for (size_t i = 0; i < view->count && status == SEQFEED_OK; i++) {
    seqfeed_change change = view->rows[i]->change;
    const bool is_purged = change.op != SEQFEED_OP_PUT && change.seqno <= view->purge_seqno;
    if (change.seqno <= after || is_purged) continue;
    if (quirk == SCAN_IGNORES_A_BAD_CHANGE) change.op = 99;
    status = seqfeed_chunk_push(chunk, &change);
    if (quirk == SCAN_REPEATS_A_SEQNO) status = seqfeed_chunk_push(chunk, &change);
    if (quirk == SCAN_IGNORES_A_FULL_CHUNK || quirk == SCAN_IGNORES_A_BAD_CHANGE) {
      status = SEQFEED_OK;
    }
  }
  return leave(store, status);
}

static void close_view(void* context, void* handle) {
  test_store* store = context;
  free(((table*)handle)->rows);
  free(handle);
  pthread_mutex_lock(&store->lock);
  store->open_views--;
  pthread_mutex_unlock(&store->lock);
}

static seqfeed_status purge(void* context, uint32_t partition, uint64_t through,
                            uint64_t* purge_seqno) {
  test_store* store = context;
  seqfeed_status status = enter(store, "purge");
  if (status != SEQFEED_OK) return status;
  table* data = &store->tables[partition];
  if (through > data->purge_seqno) data->purge_seqno = through;
  *purge_seqno = data->purge_seqno;
  return leave(store, SEQFEED_OK);
}

static seqfeed_status clear(void* context, uint32_t partition) {
  test_store* store = context;
  seqfeed_status status = enter(store, "clear");
  if (status != SEQFEED_OK) return status;
  copy_table(&store->tables[partition], (table){0}, 0);
  copy_table(&store->synced[partition], (table){0}, 0);
  return leave(store, SEQFEED_OK);
}

seqfeed_store store_callbacks(test_store* store) {
  return (seqfeed_store){.size = sizeof(seqfeed_store),
                         .context = store,
                         .load_state = load_state,
                         .save_state = save_state,
                         .sync = sync_all,
                         .open_view = open_view,
                         .scan = scan,
                         .close_view = close_view,
                         .purge = purge,
                         .clear = clear};
}
