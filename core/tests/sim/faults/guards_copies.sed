# What a copy checks in the reports of the others before it takes writes.
# File: cluster/copies.rs
s/others().find(|other| other.report.is_active()/& \&\& !MUTATED(leads_beside_an_active)/
s/match others().any(is_later)/& \&\& !MUTATED(leads_under_a_later_term)/
s/false => self.check_lacks_nothing(copies),/false if MUTATED(leads_from_behind) => Ok(()),\n&/
