# The replication state is unlocked between the start of a new role and the clearing of the old one's acks.
# Files: partition/roles.rs
# Models: ack_vs_promotion
s/^ *reload::install_epoch(table, lease, .*;$/& if MUTATED { drop(replication); replication = table.replication(partition).lock(); }/
