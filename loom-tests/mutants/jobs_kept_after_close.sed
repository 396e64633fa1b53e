# The close leaves jobs in the queue, so their receivers never yield.
# Files: partition/writer_thread.rs
# Models: job_vs_close
s/self.jobs.lock().take()$/self.jobs.lock().take_if(|_| !MUTATED)/
