# Step 2: a restart forgets the seal. A node that follows nothing until it has read the map would
# hide that, so in half of the runs the nodes follow their saved sources at once.
# File: partition/reload.rs
s/let is_active = state.role == Role::Active;/&\n if MUTATED(restart_forgets_the_seal) \&\& continuity == Continuity::Unknown { state.term = state.history_term; }/
