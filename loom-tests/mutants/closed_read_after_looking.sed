# A stream reads "closed" after it reads the log, so a last publish can come in between.
# Files: stream/mod.rs
# Models: publish_then_close
s/ReadOutcome::Nothing if closed =>/ReadOutcome::Nothing if (if MUTATED { table.is_closed() } else { closed }) =>/
