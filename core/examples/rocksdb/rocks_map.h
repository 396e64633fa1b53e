// RocksDB as a `seqfeed_map`: each table is the column family of its name. This is all that a feed
// needs, and the file to copy.
#pragma once

#include <rocksdb/db.h>
#include <rocksdb/version.h>

#include <map>
#include <memory>
#include <mutex>
#include <stdexcept>

#include "seqfeed.h"

inline seqfeed_bytes ToBytes(rocksdb::Slice slice) { return {slice.data(), slice.size()}; }

inline rocksdb::Slice ToSlice(seqfeed_bytes bytes) {
  return {static_cast<const char*>(bytes.data), bytes.len};
}

class RocksMap {
 public:
  // Opens or creates the database, with all its column families. Throws on an error.
  // `options` must keep the bytewise comparator.
  explicit RocksMap(const std::string& path, rocksdb::Options options = {})
      : options_(std::move(options)) {
    options_.create_if_missing = true;
    std::vector<std::string> names;
    // The list fails for a new database. If it fails for another reason, so does the open.
    if (!rocksdb::DB::ListColumnFamilies(options_, path, &names).ok()) names = {"default"};
    std::vector<rocksdb::ColumnFamilyDescriptor> families;
    families.reserve(names.size());
    for (const std::string& name : names) families.emplace_back(name, options_);
    std::vector<Family*> handles;
#if ROCKSDB_MAJOR >= 10
    const auto status = rocksdb::DB::Open(options_, path, families, &handles, &db_);
#else
    rocksdb::DB* opened = nullptr;
    const auto status = rocksdb::DB::Open(options_, path, families, &handles, &opened);
    db_.reset(opened);
#endif
    if (!status.ok()) throw std::runtime_error(status.ToString());
    for (Family* handle : handles) tables_[handle->GetName()].reset(handle);
  }

  // Read through this. While a feed is attached, write to fed tables only through the feed.
  rocksdb::DB& db() const { return *db_; }

  // Returns null if there is no such table.
  rocksdb::ColumnFamilyHandle* Find(std::string_view table) {
    const std::lock_guard lock(mutex_);
    const auto found = tables_.find(table);
    return found == tables_.end() ? nullptr : found->second.get();
  }

  seqfeed_map Callbacks() {
    seqfeed_map map{};
    map.size = sizeof map;
    map.context = this;
    map.open_snapshot = [](void* self, void** snapshot) {
      *snapshot = const_cast<rocksdb::Snapshot*>(Of(self).db_->GetSnapshot());
      return *snapshot != nullptr ? SEQFEED_OK : seqfeed_store_fail("there are no snapshots");
    };
    map.close_snapshot = [](void* self, void* snapshot) {
      Of(self).db_->ReleaseSnapshot(static_cast<rocksdb::Snapshot*>(snapshot));
    };
    map.get = Get;
    map.scan = Scan;
    map.last = Last;
    map.apply = Apply;
    map.sync = [](void* self) { return Report(Of(self).db_->FlushWAL(/*sync=*/true)); };
    return map;
  }

 private:
  using Family = rocksdb::ColumnFamilyHandle;

  static RocksMap& Of(void* self) { return *static_cast<RocksMap*>(self); }

  static seqfeed_status Report(const rocksdb::Status& status) {
    return status.ok() ? SEQFEED_OK : seqfeed_store_fail(status.ToString().c_str());
  }

  static rocksdb::ReadOptions At(void* snapshot, const rocksdb::Slice* start = nullptr,
                                 const rocksdb::Slice* end = nullptr) {
    rocksdb::ReadOptions options;
    options.snapshot = static_cast<rocksdb::Snapshot*>(snapshot);
    options.total_order_seek = true;  // A scan must cross the prefixes of a `prefix_extractor`.
    options.iterate_lower_bound = start;
    options.iterate_upper_bound = end;
    return options;
  }

  static seqfeed_status Get(void* self, void* snapshot, const char* table, seqfeed_bytes key,
                            seqfeed_rows* rows) noexcept {
    Family* family = Of(self).Find(table);
    if (family == nullptr) return SEQFEED_OK;
    rocksdb::PinnableSlice value;
    const auto status = Of(self).db_->Get(At(snapshot), family, ToSlice(key), &value);
    if (status.ok()) return seqfeed_rows_push(rows, key, ToBytes(value));
    return status.IsNotFound() ? SEQFEED_OK : Report(status);
  }

  static seqfeed_status Scan(void* self, void* snapshot, const char* table, seqfeed_bytes start,
                             const seqfeed_bytes* end, seqfeed_rows* rows) noexcept {
    Family* family = Of(self).Find(table);
    if (family == nullptr) return SEQFEED_OK;
    const rocksdb::Slice bound = end != nullptr ? ToSlice(*end) : "";
    const auto options = At(snapshot, nullptr, end != nullptr ? &bound : nullptr);
    const std::unique_ptr<rocksdb::Iterator> row(Of(self).db_->NewIterator(options, family));
    for (row->Seek(ToSlice(start)); row->Valid(); row->Next()) {
      const auto status = seqfeed_rows_push(rows, ToBytes(row->key()), ToBytes(row->value()));
      if (status != SEQFEED_OK) return status;
    }
    return Report(row->status());
  }

  static seqfeed_status Last(void* self, void* snapshot, const char* table, seqfeed_bytes start,
                             seqfeed_bytes end, seqfeed_rows* rows) noexcept {
    Family* family = Of(self).Find(table);
    if (family == nullptr) return SEQFEED_OK;
    const rocksdb::Slice lower = ToSlice(start), upper = ToSlice(end);
    const auto options = At(snapshot, &lower, &upper);
    const std::unique_ptr<rocksdb::Iterator> row(Of(self).db_->NewIterator(options, family));
    row->SeekToLast();
    if (!row->Valid()) return Report(row->status());
    return seqfeed_rows_push(rows, ToBytes(row->key()), ToBytes(row->value()));
  }

  // A batch cannot create a column family, but an empty one that a crash leaves does no harm.
  rocksdb::Status FindOrCreate(const char* table, Family** family) {
    const std::lock_guard lock(mutex_);
    std::unique_ptr<Family>& known = tables_[table];
    *family = known.get();
    if (known) return {};
    auto status = db_->CreateColumnFamily(options_, table, family);
    known.reset(*family);
    return status;
  }

  static seqfeed_status Apply(void* self, const seqfeed_table_writes* tables,
                              size_t count) noexcept {
    rocksdb::WriteBatch batch;
    for (const auto* table = tables; table < tables + count; table++) {
      Family* family = nullptr;
      auto status = Of(self).FindOrCreate(table->table, &family);
      for (size_t i = 0; i < table->write_count && status.ok(); i++) {
        const auto& [key, value, is_delete] = table->writes[i];
        status = is_delete ? batch.Delete(family, ToSlice(key))
                           : batch.Put(family, ToSlice(key), ToSlice(value));
      }
      if (!status.ok()) return seqfeed_store_refuse(status.ToString().c_str());
    }
    return Report(Of(self).db_->Write({}, &batch));
  }

  rocksdb::Options options_;
  std::unique_ptr<rocksdb::DB> db_;
  std::mutex mutex_;
  // After `db_`, so that the handles are destroyed first.
  std::map<std::string, std::unique_ptr<Family>, std::less<>> tables_;
};
