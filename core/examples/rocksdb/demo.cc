// Attaches a feed to a database that has rows, kills the process, and resumes a subscriber. Exits 0
// only if the subscriber's copy ends up equal to the database. docs/c.md says how to build it.
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <iostream>
#include <random>

#include "support.h"

namespace {

std::map<std::string, std::string> ReadAll(RocksMap& map, const char* table) {
  std::map<std::string, std::string> rows;
  if (map.Find(table) == nullptr) return rows;
  const std::unique_ptr<rocksdb::Iterator> row(map.db().NewIterator({}, map.Find(table)));
  for (row->SeekToFirst(); row->Valid(); row->Next()) {
    rows.emplace(row->key().ToString(), row->value().ToString());
  }
  Check(row->status());
  return rows;
}

// Makes 2,000 edits over 1,000 keys, of which one in five is a deletion.
void WriteSome(const seqfeed_feed* feed, unsigned seed, seqfeed_durability durability) {
  std::mt19937 random(seed);
  Commit(feed, durability, [&](seqfeed_write* write) {
    for (int i = 0; i < 2000; i++) {
      const std::string key = "order:" + std::to_string(random() % 1000);
      const std::string value = i % 5 == 0 ? "" : std::to_string(random()) + " cups of coffee";
      Stage(write, value.empty() ? SEQFEED_OP_DELETE : SEQFEED_OP_PUT, key, value);
    }
  });
}

// Brings the table "copy" up to date, and returns how many changes that took. Each batch commits
// together with its position, in tables that are not fed, so a crash keeps both or neither.
size_t CatchUp(RocksMap& map, const seqfeed_feed* feed) {
  const std::string saved = ReadAll(map, "reader")["position"];
  const auto subscription = Subscribe(feed, SEQFEED_UNTIL_NOW, ToBytes(saved));
  auto event = Sized<seqfeed_event>();
  size_t changes = 0;
  while (Check(seqfeed_recv(subscription.get(), SEQFEED_FOREVER, &event)) != SEQFEED_DONE) {
    Require(event.kind != SEQFEED_EVENT_ROLLBACK, "the crash lost what the subscriber had seen");
    if (event.kind != SEQFEED_EVENT_BATCH) continue;
    const Handle<seqfeed_batch> batch(event.batch, seqfeed_batch_free);
    Commit(feed, SEQFEED_BUFFERED, [&](seqfeed_write* write) {
      auto change = Sized<seqfeed_change>();
      for (; Check(seqfeed_batch_next(batch.get(), &change)) == SEQFEED_OK; changes++) {
        const seqfeed_bytes* value = change.op == SEQFEED_OP_PUT ? &change.value : nullptr;
        Check(seqfeed_write_stage_unfed(write, "copy", change.key, value));
      }
      seqfeed_bytes position{};
      Check(seqfeed_batch_position(batch.get(), &position));
      Check(seqfeed_write_stage_unfed(write, "reader", ToBytes("position"), &position));
    });
  }
  return changes;
}

void WriteAndDie(const char* path) {
  RocksMap map(path);
  Check(map.db().Put({}, "older", "than the feed"));
  const auto feed = Attach(map);
  WriteSome(feed.get(), 1, SEQFEED_SYNCED);
  CatchUp(map, feed.get());
  WriteSome(feed.get(), 2, SEQFEED_SYNCED);
  WriteSome(feed.get(), 3, SEQFEED_BUFFERED);
  raise(SIGKILL);
}

}  // namespace

int main(int argc, char** argv) try {
  Require(argc == 2 && std::filesystem::create_directory(argv[1]), "usage: demo NEW_FOLDER");
  if (fork() == 0) WriteAndDie(argv[1]);
  int status = 0;
  Require(wait(&status) > 0 && WTERMSIG(status) == SIGKILL, "the first process failed");

  RocksMap map(argv[1]);
  const auto feed = Attach(map);
  Require(ReadAll(map, "copy").count("older") == 1, "the existing row was not adopted");
  Require(ReadAll(map, "copy") != ReadAll(map, "default"), "the subscriber was not behind");
  const size_t changes = CatchUp(map, feed.get());
  Require(ReadAll(map, "copy") == ReadAll(map, "default"), "the copy differs from the database");
  Require(CatchUp(map, feed.get()) == 0, "a saved position repeated changes");
  std::cout << "after kill -9, the subscriber caught up with " << changes << " changes\n";
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
