# What a copy must have heard from the others before it takes writes.
# File: cluster/survey.rs
s/others().find(|other| other.report.is_active()/& \&\& !MUTATED(leads_beside_an_active)/
s/match others().any(is_later)/& \&\& !MUTATED(leads_under_a_later_term)/
s/false => self.check_covers(copies),/false if MUTATED(leads_from_behind) => Ok(()),\n&/
