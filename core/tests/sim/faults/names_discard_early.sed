# A rollback is delivered before a majority has saved that it is owed.
# Rare, names_discard_early: it takes an election between the rollback and the replica's save.
# File: stream/named.rs
s/Majority::Awaited | Majority::Absent => return Poll::Pending,/Majority::Awaited | Majority::Absent if MUTATED(names_discard_early) => {}\n&/
