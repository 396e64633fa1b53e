#!/usr/bin/env bash
# Shows the `complete_backfill` race. It runs the engine with the original bug put back, prints the
# schedule in which loom loses the wake-up, and then runs the engine as it ships.
#
# Exits 0 only if the first run deadlocks on that race, and the second passes.
# shellcheck source=loom-tests/scratch.sh
. "$(dirname "${BASH_SOURCE[0]}")/scratch.sh"

model=parked_bounded_stream_ends

echo "Building the engine on loom, which takes a minute or two the first time."
build

echo
echo "With the bug: the reader clears its items_ready flag after it has looked for work."
passes clear_after_looking $model && die "$model passes with the bug put back"
schedule=$(sed -n '/^The schedule:$/,/^$/ { /^ *[0-9]*\. /p }' "$log")
[[ $(first_panic) == deadlock && $schedule == *"wakes no one"*clears*parks ]] ||
    die "$model failed, but not by the lost wake-up: see $log"
echo "$schedule"
echo "Loom reports a deadlock: the stream never gets its end."

echo
echo "As shipped: the reader clears the flag before it looks."
passes none $model || die "$model fails without the bug: see $log"
schedules=$(sed -n 's/.*explored \([0-9]*\) schedules$/\1/p' "$log")
[[ $schedules ]] || die "$model did not count its schedules: see $log"
echo "The stream gets its end in all $schedules schedules."
