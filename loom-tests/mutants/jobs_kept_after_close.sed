# The close leaves jobs in the queue, so their tickets never yield.
# Files: partition/table.rs
# Models: job_vs_close
s/let jobs = self.jobs.lock().take();$/let jobs = self.jobs.lock().take_if(|_| !MUTATED);/
