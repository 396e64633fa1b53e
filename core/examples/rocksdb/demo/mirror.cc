#include "mirror.h"

#include <vector>

#include "../adapter/records.h"
#include "../adapter/support.h"

using rocksfeed::Check;
using rocksfeed::Handle;
using rocksfeed::Sized;
using rocksfeed::ToBytes;
using rocksfeed::ToView;
using rocksfeed::records::Key;

namespace {

// A row's key starts with its partition, so that a rollback can discard just that one's.
constexpr char kRow = 'r';
constexpr char kPosition = 'p';

}  // namespace

Contents ReadAll(rocksdb::DB& db, std::string_view prefix, size_t skipped) {
  Contents contents;
  const std::unique_ptr<rocksdb::Iterator> it(db.NewIterator({}));
  for (it->Seek(prefix); it->Valid() && it->key().starts_with(prefix); it->Next()) {
    contents.emplace(it->key().ToStringView().substr(skipped), it->value().ToStringView());
  }
  Check(it->status());
  return contents;
}

Mirror::Mirror(const std::string& path) {
  rocksdb::Options options;
  options.create_if_missing = true;
  rocksdb::DB* db = nullptr;
  Check(rocksdb::DB::Open(options, path, &db));
  db_.reset(db);
}

void Mirror::Follow(const seqfeed_engine* engine, uint64_t flags, const Observer& observe) {
  const Contents saved = ReadAll(*db_, {&kPosition, 1});
  std::vector<seqfeed_bytes> positions;
  for (const auto& entry : saved) positions.push_back(ToBytes(entry.second));
  auto request = Sized<seqfeed_request>();
  request.positions = positions.data();
  request.position_count = positions.size();
  request.flags = flags;
  seqfeed_subscription* subscription = nullptr;
  Check(seqfeed_subscribe(engine, &request, &subscription));
  const Handle<seqfeed_subscription> feed(subscription);

  auto event = Sized<seqfeed_event>();
  while (Check(seqfeed_recv(feed.get(), SEQFEED_FOREVER, &event)) != SEQFEED_DONE) {
    const Handle<seqfeed_batch> batch(event.batch);
    size_t changes = 0;
    if (event.kind == SEQFEED_EVENT_BATCH) {
      changes = Apply(event.partition, batch.get());
    } else if (event.kind == SEQFEED_EVENT_ROLLBACK) {
      // It keeps no older state, so the start is the only place that it can go back to.
      Forget(event.partition);
      Check(seqfeed_start_over(feed.get(), event.partition));
    } else if (event.end_reason == SEQFEED_END_DELETED) {
      Forget(event.partition);
    }
    observe(event, changes);
  }
}

Contents Mirror::Read() const { return ReadAll(*db_, {&kRow, 1}, Key(kRow, 0).size()); }

size_t Mirror::Apply(uint32_t partition, seqfeed_batch* batch) {
  rocksdb::WriteBatch writes;
  auto change = Sized<seqfeed_change>();
  size_t changes = 0;
  for (; Check(seqfeed_batch_next(batch, &change)) == SEQFEED_OK; changes++) {
    const std::string key = Key(kRow, partition, ToView(change.key));
    Check(change.op == SEQFEED_OP_PUT ? writes.Put(key, ToView(change.value)) : writes.Delete(key));
  }
  // With the rows, so that a crash keeps both or neither, and no sync is needed.
  seqfeed_bytes position{};
  Check(seqfeed_batch_position(batch, &position));
  Check(writes.Put(Key(kPosition, partition), ToView(position)));
  Check(db_->Write({}, &writes));
  return changes;
}

void Mirror::Forget(uint32_t partition) {
  rocksdb::WriteBatch writes;
  Check(writes.DeleteRange(Key(kRow, partition), Key(kRow, partition + 1)));
  Check(writes.Delete(Key(kPosition, partition)));
  Check(db_->Write({}, &writes));
}
