# A transaction's prepares are resolved one at a time, or committed though the last are missing, or
# left half resolved by a promotion.
# Rare, transaction_half_resolved: few seeds promote a replica between two commits.
# File: partition/resolve.rs
s/^ *let Some(last) = add_resolutions(&mut update, &prepares,/let prepares = \&prepares[..if MUTATED(transaction_split) { 1 } else { prepares.len() }]; &/
s/^    is_whole && /(is_whole || MUTATED(transaction_lacks_its_end)) \&\& /
s/&& !rest\[0\].kind().part().is_first()$/& \&\& !MUTATED(transaction_half_resolved)/
