# The close leaves jobs in the queue, so their one-shot receivers wait for ever.
# Files: partition/writer_thread.rs
# Models: job_vs_close
s/self.jobs.lock().take()$/self.jobs.lock().take_if(|_| !MUTATED)/
