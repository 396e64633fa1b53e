# A producer stays connected when a prepare, commit or abort is not found.
# File: dcp/producer/responses.rs
s/(_, Status::KEY_ENOENT | Status::EINVAL) if is_sync_write/& \&\& MUTATED(mb_36971_disconnect) => {} &/
