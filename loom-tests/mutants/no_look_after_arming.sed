# A stream goes idle as soon as it has set its wait flag, and does not read again.
# Files: stream/mod.rs
# Models: publish_vs_sleep watermark_vs_sleep
s/^ *armed = true;$/& if MUTATED { return StreamStep::Idle; }/
