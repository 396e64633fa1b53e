#include "map.h"

#include <stdlib.h>

#include "check.h"
#include "host.h"

test_map* map_new(void) {
  test_map* map = allocate(sizeof *map);
  pthread_mutex_init(&map->lock, NULL);
  map->faulty_thread = pthread_self();
  return map;
}

void map_free(test_map* map) {
  CHECK(map->open_snapshots == 0);
  while (map->newest != NULL) {
    map_row* freed = map->newest;
    map->newest = freed->older;
    free(freed);
  }
  free(map->contents.rows);
  free(map->synced.rows);
  pthread_mutex_destroy(&map->lock);
  free(map);
}

// Replaces `to` with a copy of `from` that has room for `extra` more rows.
static void copy_contents(map_contents* to, map_contents from, size_t extra) {
  const map_row** rows = allocate((from.count + extra + 1) * sizeof(map_row*));
  if (from.count > 0) memcpy(rows, from.rows, from.count * sizeof(map_row*));
  free(to->rows);
  *to = (map_contents){rows, from.count};
}

// Returns the index of the first row at or above the key.
static size_t seek(const map_contents* contents, const char* table_name, seqfeed_bytes key) {
  size_t low = 0;
  for (size_t high = contents->count; low < high;) {
    const size_t middle = (low + high) / 2;
    const int order = strcmp(contents->rows[middle]->table, table_name);
    if (order < 0 || (order == 0 && compare(contents->rows[middle]->key, key) < 0)) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

static const map_row* row_at(const map_contents* contents, const char* table_name, size_t index) {
  if (index >= contents->count) return NULL;
  return strcmp(contents->rows[index]->table, table_name) == 0 ? contents->rows[index] : NULL;
}

static const map_row* find(const map_contents* contents, const char* table_name,
                           seqfeed_bytes key) {
  const map_row* found = row_at(contents, table_name, seek(contents, table_name, key));
  return found != NULL && compare(found->key, key) == 0 ? found : NULL;
}

// The contents must have room for one more row.
static void write_row(test_map* map, const char* table_name, const seqfeed_row_write* write) {
  map_contents* contents = &map->contents;
  const size_t index = seek(contents, table_name, write->key);
  const map_row** place = contents->rows + index;
  if (find(contents, table_name, write->key) != NULL) {
    memmove(place, place + 1, (--contents->count - index) * sizeof(map_row*));
  }
  if (write->is_delete) return;
  const seqfeed_bytes name = {table_name, strlen(table_name) + 1};
  map_row* added = allocate(sizeof *added + name.len + write->key.len + write->value.len);
  char* space = (char*)(added + 1);
  added->table = append(&space, name).data;
  added->key = append(&space, write->key);
  added->value = append(&space, write->value);
  added->older = map->newest;
  map->newest = added;
  memmove(place + 1, place, (contents->count++ - index) * sizeof(map_row*));
  *place = added;
}

void map_put(test_map* map, const char* table_name, const char* key, const char* value) {
  const seqfeed_row_write write = {text(key), text(value == NULL ? "" : value), value == NULL};
  pthread_mutex_lock(&map->lock);
  copy_contents(&map->contents, map->contents, 1);
  write_row(map, table_name, &write);
  pthread_mutex_unlock(&map->lock);
}

bool map_has(test_map* map, const char* table_name, const char* key, const char* value) {
  pthread_mutex_lock(&map->lock);
  const map_row* found = find(&map->contents, table_name, text(key));
  pthread_mutex_unlock(&map->lock);
  return value == NULL ? found == NULL : found != NULL && compare(found->value, text(value)) == 0;
}

size_t map_bytes(test_map* map, const char* table_name) {
  size_t bytes = 0;
  pthread_mutex_lock(&map->lock);
  size_t index = seek(&map->contents, table_name, text(""));
  for (const map_row* next; (next = row_at(&map->contents, table_name, index++)) != NULL;) {
    bytes += next->key.len + next->value.len;
  }
  pthread_mutex_unlock(&map->lock);
  return bytes;
}

void map_crash(test_map* map) { copy_contents(&map->contents, map->synced, 0); }

void map_break(test_map* map, const char* failing, map_quirk quirk) {
  pthread_mutex_lock(&map->lock);
  map->failing = failing;
  map->quirk = quirk;
  map->faulty_thread = pthread_self();
  pthread_mutex_unlock(&map->lock);
}

// Fails if the callback is to. Otherwise it sets `quirk`, unless that is null.
static seqfeed_status enter(test_map* map, const char* callback, map_quirk* quirk) {
  pthread_mutex_lock(&map->lock);
  const bool is_faulty =
      map->is_faulty_everywhere || pthread_equal(map->faulty_thread, pthread_self());
  const bool fails = is_faulty && map->failing != NULL && strcmp(map->failing, callback) == 0;
  if (quirk != NULL) *quirk = is_faulty ? map->quirk : MAP_WORKS;
  pthread_mutex_unlock(&map->lock);
  return fails ? seqfeed_store_fail("the disk is on fire") : SEQFEED_OK;
}

static void add(test_map* map, int* counter, int amount) {
  pthread_mutex_lock(&map->lock);
  *counter += amount;
  pthread_mutex_unlock(&map->lock);
}

static seqfeed_status open_snapshot(void* context, void** snapshot) {
  test_map* map = context;
  if (enter(map, "open_snapshot", NULL) != SEQFEED_OK) return SEQFEED_ERR_STORE;
  *snapshot = allocate(sizeof(map_contents));
  pthread_mutex_lock(&map->lock);
  copy_contents(*snapshot, map->contents, 0);
  map->open_snapshots++;
  pthread_mutex_unlock(&map->lock);
  return SEQFEED_OK;
}

static void close_snapshot(void* context, void* snapshot) {
  test_map* map = context;
  free(((map_contents*)snapshot)->rows);
  free(snapshot);
  add(map, &map->open_snapshots, -1);
}

static seqfeed_status push(seqfeed_rows* rows, const map_row* found) {
  return found == NULL ? SEQFEED_DONE : seqfeed_rows_push(rows, found->key, found->value);
}

static seqfeed_status get(void* context, void* snapshot, const char* table_name, seqfeed_bytes key,
                          seqfeed_rows* rows) {
  if (enter(context, "get", NULL) != SEQFEED_OK) return SEQFEED_ERR_STORE;
  return push(rows, find(snapshot, table_name, key));
}

static seqfeed_status scan(void* context, void* snapshot, const char* table_name,
                           seqfeed_bytes start, const seqfeed_bytes* end, seqfeed_rows* rows) {
  (void)end;
  map_quirk quirk;
  seqfeed_status status = enter(context, "scan", &quirk);
  if (quirk == SCAN_IGNORES_A_BAD_ROW) seqfeed_rows_push(rows, start, (seqfeed_bytes){NULL, 1});
  size_t index = seek(snapshot, table_name, quirk == SCAN_IGNORES_ITS_START ? text("") : start);
  while (status == SEQFEED_OK && row_at(snapshot, table_name, index) != NULL) {
    status = push(rows, row_at(snapshot, table_name, index++));
    if (quirk == SCAN_IGNORES_A_STOP || quirk == SCAN_IGNORES_A_BAD_ROW) status = SEQFEED_OK;
  }
  return status;
}

static seqfeed_status last(void* context, void* snapshot, const char* table_name,
                           seqfeed_bytes start, seqfeed_bytes end, seqfeed_rows* rows) {
  if (enter(context, "last", NULL) != SEQFEED_OK) return SEQFEED_ERR_STORE;
  const size_t after = seek(snapshot, table_name, end);
  if (after <= seek(snapshot, table_name, start)) return SEQFEED_OK;
  return push(rows, row_at(snapshot, table_name, after - 1));
}

static seqfeed_status apply(void* context, const seqfeed_table_writes* tables, size_t count) {
  test_map* map = context;
  map_quirk quirk;
  if (enter(map, "apply", &quirk) != SEQFEED_OK) return SEQFEED_ERR_STORE;
  if (quirk == APPLY_IS_REFUSED) return seqfeed_store_refuse("the disk is full");
  pthread_mutex_lock(&map->lock);
  for (const seqfeed_table_writes* next = tables; next < tables + count; next++) {
    copy_contents(&map->contents, map->contents, next->write_count);
    for (size_t i = 0; i < next->write_count; i++) {
      if (quirk == APPLY_SKIPS_DELETIONS && next->writes[i].is_delete) continue;
      write_row(map, next->table, &next->writes[i]);
    }
  }
  pthread_mutex_unlock(&map->lock);
  return quirk == APPLY_FAILS_AFTER_COMMITTING ? seqfeed_store_fail("no reply") : SEQFEED_OK;
}

static seqfeed_status sync_all(void* context) {
  test_map* map = context;
  map_quirk quirk;
  if (enter(map, "sync", &quirk) != SEQFEED_OK) return SEQFEED_ERR_STORE;
  pthread_mutex_lock(&map->lock);
  if (quirk != SYNC_DOES_NOTHING) copy_contents(&map->synced, map->contents, 0);
  pthread_mutex_unlock(&map->lock);
  return SEQFEED_OK;
}

static seqfeed_status check_table(void* context, const char* table_name) {
  (void)context;
  return table_name[0] == '!' ? seqfeed_store_fail("that name is too loud") : SEQFEED_OK;
}

static seqfeed_status check_unfed_write(void* context, const char* table_name, seqfeed_bytes key,
                                        seqfeed_bytes value) {
  (void)value;
  return key.len == 0 ? seqfeed_store_fail("the key is empty") : check_table(context, table_name);
}

static seqfeed_status delete_table(void* context, const char* table_name) {
  test_map* map = context;
  CHECK(map_bytes(map, table_name) == 0);
  add(map, &map->deleted_tables, 1);
  return SEQFEED_OK;
}

static seqfeed_status check_integrity(void* context) {
  return enter(context, "check_integrity", NULL);
}

seqfeed_map map_callbacks(test_map* map) {
  return (seqfeed_map){.size = sizeof(seqfeed_map),
                       .context = map,
                       .open_snapshot = open_snapshot,
                       .close_snapshot = close_snapshot,
                       .get = get,
                       .scan = scan,
                       .apply = apply,
                       .sync = sync_all,
                       .last = last,
                       .check_table = check_table,
                       .check_unfed_write = check_unfed_write,
                       .delete_table = delete_table,
                       .check_integrity = check_integrity};
}
