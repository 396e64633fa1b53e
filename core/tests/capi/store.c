#include "store.h"

#include <stdlib.h>

#include "check.h"
#include "host.h"

// No release has this status.
enum { NOT_A_STATUS = 12345 };

test_store* store_new(void) {
  test_store* store = calloc(1, sizeof *store);
  CHECK(store != NULL);
  pthread_mutex_init(&store->lock, NULL);
  return store;
}

void store_free(test_store* store) {
  CHECK(store->open_views == 0);
  pthread_mutex_destroy(&store->lock);
  free(store);
}

void store_commit(test_store* store, uint32_t partition, const seqfeed_change* change,
                  seqfeed_durability durability) {
  pthread_mutex_lock(&store->lock);
  table* data = &store->tables[partition];
  CHECK(data->count < MAX_ROWS && change->key.len < MAX_TEXT && change->value.len < MAX_TEXT);
  row added = {.seqno = change->seqno, .op = change->op};
  memcpy(added.key, change->key.data, change->key.len);
  memcpy(added.value, change->value.data, change->value.len);
  data->rows[data->count++] = added;
  data->high_seqno = change->seqno;
  if (durability == SEQFEED_SYNCED) store->synced[partition] = *data;
  pthread_mutex_unlock(&store->lock);
}

void store_crash(test_store* store) { memcpy(store->tables, store->synced, sizeof store->tables); }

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
  for (uint32_t partition = 0; partition < PARTITIONS; partition++) {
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
    CHECK(partitions[i] < PARTITIONS && states[i].len <= MAX_STATE);
    memcpy(store->states[partitions[i]], states[i].data, states[i].len);
    store->state_bytes[partitions[i]] = states[i].len;
  }
  return leave(store, SEQFEED_OK);
}

static seqfeed_status sync_all(void* context) {
  test_store* store = context;
  seqfeed_status status = enter(store, "sync");
  if (status != SEQFEED_OK) return status;
  memcpy(store->synced, store->tables, sizeof store->synced);
  return leave(store, SEQFEED_OK);
}

static seqfeed_status open_view(void* context, uint32_t partition, seqfeed_view* view) {
  test_store* store = context;
  seqfeed_status status = enter(store, "open_view");
  if (status != SEQFEED_OK) return status;
  table* copy = malloc(sizeof *copy);
  CHECK(copy != NULL && view->size == sizeof *view);
  *copy = store->tables[partition];
  view->handle = copy;
  view->high_seqno = copy->high_seqno;
  view->purge_seqno = copy->purge_seqno;
  store->open_views++;
  return leave(store, SEQFEED_OK);
}

static bool is_in_view(const table* view, size_t index) {
  const row* candidate = &view->rows[index];
  for (size_t later = index + 1; later < view->count; later++) {
    if (strcmp(view->rows[later].key, candidate->key) == 0) return false;
  }
  return candidate->op == SEQFEED_OP_PUT || candidate->seqno > view->purge_seqno;
}

static seqfeed_status scan(void* context, void* handle, uint64_t after, seqfeed_chunk* chunk) {
  test_store* store = context;
  const table* view = handle;
  seqfeed_status status = enter(store, "scan");
  if (status != SEQFEED_OK) return status;
  const store_quirk quirk = store->quirk;
  if (quirk == SCAN_IS_FULL_OF_NOTHING) return leave(store, SEQFEED_FULL);
  for (size_t i = 0; i < view->count && status == SEQFEED_OK; i++) {
    const row* found = &view->rows[i];
    if (found->seqno <= after || !is_in_view(view, i)) continue;
    seqfeed_change change = put(found->key, found->value);
    change.seqno = found->seqno;
    change.op = quirk == SCAN_IGNORES_A_BAD_CHANGE ? 99 : found->op;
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
  memset(&store->tables[partition], 0, sizeof(table));
  store->synced[partition] = store->tables[partition];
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
