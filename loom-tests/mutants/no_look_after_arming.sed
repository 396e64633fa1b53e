# A stream goes idle as soon as it has set its mark.
# Files: stream.rs
# Models: publish_vs_sleep watermark_vs_sleep
s/^ *armed = true;$/& if MUTATED { return Step::Idle; }/
