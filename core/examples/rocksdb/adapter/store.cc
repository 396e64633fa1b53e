#include "store.h"

#include <rocksdb/snapshot.h>

#include <algorithm>
#include <map>

#include "records.h"
#include "support.h"

namespace rocksfeed {
namespace {

// How many records a purge looks at before it lets writers in.
constexpr int kPurgeStep = 1024;
constexpr const char* kRecordsFamily = "seqfeed";

using Iterator = std::unique_ptr<rocksdb::Iterator>;

// False past the last key with this prefix. An iterator that fails also just stops, and taking
// that for the end would lose changes.
bool IsWithin(const Iterator& it, std::string_view prefix) {
  Check(it->status());
  return it->Valid() && it->key().starts_with(prefix);
}

records::Change ChangeAt(const Iterator& it) {
  return records::Change::Parse(it->key().ToStringView(), it->value().ToStringView());
}

bool IsEmpty(rocksdb::DB& db, rocksdb::ColumnFamilyHandle* family) {
  const Iterator it(db.NewIterator({}, family));
  it->SeekToFirst();
  return !IsWithin(it, "");
}

std::runtime_error UnfedKeys(const std::string& path) {
  return std::runtime_error(path + " has keys that the feed would miss; copy them in through it");
}

// Read-only, since a database that has got our column family fails a plain `DB::Open`.
void RefuseUnfedKeys(const std::string& path) {
  std::vector<std::string> names;
  const rocksdb::Status listed = rocksdb::DB::ListColumnFamilies({}, path, &names);
  if (listed.IsPathNotFound()) return;
  Check(listed);
  if (std::find(names.begin(), names.end(), kRecordsFamily) != names.end()) return;
  rocksdb::DB* opened = nullptr;
  Check(rocksdb::DB::OpenForReadOnly({}, path, &opened));
  const std::unique_ptr<rocksdb::DB> db(opened);
  if (!IsEmpty(*db, db->DefaultColumnFamily())) throw UnfedKeys(path);
}

// No exception may cross into the engine.
template <typename Work>
seqfeed_status Guard(void* context, Work work) noexcept {
  try {
    work(*static_cast<Store*>(context));
    return SEQFEED_OK;
  } catch (const std::exception& error) {
    return seqfeed_store_fail(error.what());
  }
}

}  // namespace

struct Store::View {
  View(rocksdb::DB* db, uint32_t id) : snapshot(db), partition(id) {
    options.snapshot = snapshot.snapshot();
    options.fill_cache = false;
  }

  rocksdb::ManagedSnapshot snapshot;
  rocksdb::ReadOptions options;
  uint32_t partition;
};

Store::Store(const std::string& path) {
  RefuseUnfedKeys(path);
  rocksdb::DBOptions options;
  options.create_if_missing = true;
  options.create_missing_column_families = true;
  // A buffered commit then makes no system call, and even a killed process loses it.
  options.manual_wal_flush = true;
  const std::vector<rocksdb::ColumnFamilyDescriptor> families = {
      {rocksdb::kDefaultColumnFamilyName, {}}, {kRecordsFamily, {}}};
  std::vector<rocksdb::ColumnFamilyHandle*> handles;
  rocksdb::DB* opened = nullptr;
  Check(rocksdb::DB::Open(options, path, families, &handles, &opened));
  db_.reset(opened);
  data_.reset(handles[0]);
  records_.reset(handles[1]);
  if (IsEmpty(*db_, records_.get()) && !IsEmpty(*db_, data_.get())) throw UnfedKeys(path);
}

seqfeed_store Store::Callbacks() {
  auto table = Sized<seqfeed_store>();
  table.context = this;
  table.load_state = [](void* self, seqfeed_states* states) {
    return Guard(self, [&](const Store& store) { store.LoadState(states); });
  };
  table.save_state = [](void* self, const uint32_t* ids, const seqfeed_bytes* states, size_t n) {
    return Guard(self, [&](Store& store) { store.SaveState(ids, states, n); });
  };
  table.sync = [](void* self) { return Guard(self, [](Store& store) { store.Sync(); }); };
  table.open_view = [](void* self, uint32_t partition, seqfeed_view* view) {
    return Guard(self, [&](const Store& store) { store.OpenView(partition, view); });
  };
  table.scan = [](void* self, void* view, uint64_t after, seqfeed_chunk* chunk) {
    seqfeed_status scanned = SEQFEED_OK;
    const seqfeed_status status = Guard(self, [&](const Store& store) {
      scanned = store.Scan(*static_cast<View*>(view), after, chunk);
    });
    return status == SEQFEED_OK ? scanned : status;
  };
  table.close_view = [](void* /*self*/, void* view) { delete static_cast<View*>(view); };
  table.purge = [](void* self, uint32_t partition, uint64_t through, uint64_t* purged) {
    return Guard(self, [&](Store& store) { *purged = store.Purge(partition, through); });
  };
  return table;
}

rocksdb::WriteBatch Store::Prepare(const std::vector<Staged>& changes) const {
  rocksdb::WriteBatch batch;
  // A key may come twice, and the database does not have this batch yet.
  std::map<std::string, uint64_t> latest;
  std::map<uint32_t, uint64_t> high;
  for (const auto& [partition, change] : changes) {
    const std::string_view key = ToView(change.key);
    Check(change.op == SEQFEED_OP_PUT ? batch.Put(data_.get(), key, ToView(change.value))
                                      : batch.Delete(data_.get(), key));

    const auto [entry, is_first] =
        latest.try_emplace(records::Key(records::kLatest, partition, key));
    const uint64_t replaced = is_first ? ReadSeqno({}, entry->first) : entry->second;
    if (replaced != 0) Check(batch.Delete(records_.get(), records::ChangeKey(partition, replaced)));
    const records::Change record{change.seqno, change.op, key};
    Check(batch.Put(records_.get(), records::ChangeKey(partition, change.seqno), record.Value()));
    entry->second = high[partition] = change.seqno;
  }
  for (const auto& [key, seqno] : latest) {
    Check(batch.Put(records_.get(), key, records::Encode(seqno)));
  }
  for (const auto& [partition, seqno] : high) {
    Check(
        batch.Put(records_.get(), records::Key(records::kHigh, partition), records::Encode(seqno)));
  }
  return batch;
}

// A write that fails can be in the log and not in the memtable, and so appear at the next open.
// Until then the store cannot say what it holds. Refusing to sync keeps the partitions fenced.
template <typename Write>
void Store::WriteOrPoison(Write write) {
  if (poisoned_) throw std::runtime_error("a write has failed; open the database again");
  const rocksdb::Status status = write();
  if (!status.ok()) poisoned_ = true;
  Check(status);
}

void Store::Commit(rocksdb::WriteBatch& batch, seqfeed_durability durability) {
  rocksdb::WriteOptions options;
  options.sync = durability == SEQFEED_SYNCED;
  WriteOrPoison([&] { return db_->Write(options, &batch); });
}

void Store::Sync() {
  WriteOrPoison([&] { return db_->FlushWAL(/*sync=*/true); });
}

void Store::LoadState(seqfeed_states* states) const {
  const std::string prefix(1, records::kState);
  const Iterator it(db_->NewIterator({}, records_.get()));
  for (it->Seek(prefix); IsWithin(it, prefix); it->Next()) {
    const auto partition = records::Decode(it->key().ToStringView().substr(prefix.size()));
    Check(seqfeed_states_add(states, static_cast<uint32_t>(partition),
                             ToBytes(it->value().ToStringView())));
  }
}

void Store::SaveState(const uint32_t* partitions, const seqfeed_bytes* states, size_t count) {
  rocksdb::WriteBatch batch;
  for (size_t i = 0; i < count; i++) {
    Check(
        batch.Put(records_.get(), records::Key(records::kState, partitions[i]), ToView(states[i])));
  }
  Commit(batch, SEQFEED_SYNCED);
}

void Store::OpenView(uint32_t partition, seqfeed_view* view) const {
  auto opened = std::make_unique<View>(db_.get(), partition);
  // From the snapshot, since a purge or a write may have come after it.
  view->high_seqno = ReadSeqno(opened->options, records::Key(records::kHigh, partition));
  view->purge_seqno = ReadSeqno(opened->options, records::Key(records::kPurged, partition));
  view->handle = opened.release();
}

seqfeed_status Store::Scan(const View& view, uint64_t after, seqfeed_chunk* chunk) const {
  const std::string prefix = records::Key(records::kChange, view.partition);
  const Iterator it(db_->NewIterator(view.options, records_.get()));
  for (it->Seek(records::ChangeKey(view.partition, after + 1)); IsWithin(it, prefix); it->Next()) {
    const records::Change record = ChangeAt(it);
    // The record is the key's newest, so the snapshot's value is the one that goes with it.
    rocksdb::PinnableSlice value;
    if (record.op == SEQFEED_OP_PUT) Check(db_->Get(view.options, data_.get(), record.key, &value));

    auto change = Sized<seqfeed_change>();
    change.seqno = record.seqno;
    change.op = record.op;
    change.key = ToBytes(record.key);
    change.value = ToBytes(value.ToStringView());
    if (Check(seqfeed_chunk_push(chunk, &change)) == SEQFEED_FULL) return SEQFEED_FULL;
  }
  return SEQFEED_OK;
}

uint64_t Store::Purge(uint32_t partition, uint64_t through) {
  const std::string prefix = records::Key(records::kChange, partition);
  const std::string purged_key = records::Key(records::kPurged, partition);
  for (uint64_t after = ReadSeqno({}, purged_key);;) {
    const auto lock = LockWrites();
    uint64_t purged = ReadSeqno({}, purged_key);
    rocksdb::WriteBatch batch;
    const Iterator it(db_->NewIterator({}, records_.get()));
    int seen = 0;
    for (it->Seek(records::ChangeKey(partition, after + 1));
         seen < kPurgeStep && IsWithin(it, prefix) && ChangeAt(it).seqno <= through;
         it->Next(), seen++) {
      const records::Change record = ChangeAt(it);
      after = record.seqno;
      if (record.op == SEQFEED_OP_PUT) continue;
      Check(batch.Delete(records_.get(), it->key()));
      Check(batch.Delete(records_.get(), records::Key(records::kLatest, partition, record.key)));
      purged = std::max(purged, record.seqno);
    }
    // In the same batch, so that no view lacks a tombstone without saying so.
    Check(batch.Put(records_.get(), purged_key, records::Encode(purged)));
    Commit(batch, SEQFEED_BUFFERED);
    if (seen < kPurgeStep) return purged;
  }
}

uint64_t Store::ReadSeqno(const rocksdb::ReadOptions& options, const std::string& key) const {
  std::string value;
  const rocksdb::Status status = db_->Get(options, records_.get(), key, &value);
  if (status.IsNotFound()) return 0;
  Check(status);
  return records::Decode(value);
}

}  // namespace rocksfeed
