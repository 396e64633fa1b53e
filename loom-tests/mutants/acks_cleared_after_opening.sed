# The board is free between the start of a new role and the clearing of the old one's acks.
# Files: partition/roles.rs
# Models: ack_vs_promotion
s/^ *self.open(lease, .*;$/& if MUTATED { drop(replication); replication = self.replication(partition); }/
