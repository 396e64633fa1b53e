# A takeover needs no permit, so a late one starts a term that is not reserved.
# File: partition/replication.rs
s/^        !self.table.is_coordinated()$/& || MUTATED(move_needs_no_permit)/
