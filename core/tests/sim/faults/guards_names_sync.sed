# A replica confirms changes that it has not synced.
# Rare, names_confirmed_unsynced: it takes a crash of both copies, just after the answer.
# File: dcp/consumer/subscribers.rs
s/self.table.watermark(partition).1 >= high/(& || MUTATED(names_confirmed_unsynced))/
