# Step 5: the candidate trusts its report from before a crash. A restart ends no appointment.
# File: cluster/coordinator/membership.rs
s/self.registration(id, live).is_none()/& \&\& !(MUTATED(appointment_outlives_a_restart) \&\& live.contains_key(self.name(id)))/
