# A stream reads "closed" after its look, so a last publish can come in between.
# Files: stream.rs
# Models: publish_then_close
s/Found::Nothing if closed =>/Found::Nothing if (if MUTATED { table.is_closed() } else { closed }) =>/
