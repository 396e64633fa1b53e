# A stream checks its epoch before it reads, and not after.
# Files: stream/mod.rs
# Models: recreate_vs_reader
s/^ *let outcome = self.read(shared);$/let early = MUTATED.then(|| table.is_current(partition, \&self.epoch)); &/
s/if !table.is_current(partition, &self.epoch) {$/if !early.unwrap_or_else(|| table.is_current(partition, \&self.epoch)) {/
