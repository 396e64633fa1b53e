# Step 4: a crashed replica is believed. Here every crashed copy is believed, since it has synced
# what it acknowledged. So the fault is that a replica may acknowledge from memory.
# File: partition/prepares.rs
s/level = DurabilityLevel::PersistOnMajority;/level = if MUTATED(crashed_replica_is_believed) { level.max(DurabilityLevel::MajorityAndPersistOnActive) } else { DurabilityLevel::PersistOnMajority };/
