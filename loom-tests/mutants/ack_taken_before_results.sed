# A consumer decides on its buffer ack before it takes the results that release credit.
# Files: dcp/consumer/mod.rs
# Models: credit_vs_apply
s/^\( *\)let notices = Vec::from_iter(/\1let mut early = MUTATED.then(|| self.window.take_ack(now)); &/
s/while let Some(bytes) = \(self.window.take_ack(now)\) {$/while let Some(bytes) = early.as_mut().map_or_else(|| \1, Option::take) {/
