# `until_now` accepts a copy that is not whole.
# File: subscription/request.rs
s/&& !self.ends.contains_key(partition)/& \&\& !MUTATED(readable_when_behind)/
