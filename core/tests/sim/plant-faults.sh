#!/usr/bin/env bash
# Plants one fault at a time in the engine, and exits 0 only if every one is caught: by the
# simulation, or if its script says that it is rare, by the other tests.
#
# Usage: core/tests/sim/plant-faults.sh [FILTER]
#
# FILTER keeps the faults whose name contains it. Each is a script in faults/ that names its file
# in a comment, and writes MUTATED for its switch. A scratch copy is built once, with all of them,
# and every run turns on one switch or none. SIM_SEEDS is passed on to the simulation.
set -euo pipefail

filter=${1:-}
here=$(realpath "$(dirname "${BASH_SOURCE[0]}")")
root=$(realpath "$here/../../..")
target=$(realpath -m "${CARGO_TARGET_DIR:-$root/target}")
scratch=$target/planted-faults
log=$scratch/last.log
# A fault may make a test hang. That is reported, and does not count as catching it.
time_limit_s=600

die() {
    echo "plant-faults.sh: $*" >&2
    exit 1
}

copy_workspace() {
    rm -rf "$scratch"
    mkdir -p "$scratch"
    cp -R "$root/core" "$root/Cargo.lock" "$root/README.md" "$scratch"
    # Under a version of its own, it shares the built dependencies and overwrites no real build.
    sed -e 's/^members = .*/members = ["core"]/' -e 's/^version = .*/version = "0.0.0-faults"/' \
        "$root/Cargo.toml" >"$scratch/Cargo.toml"
    cat >>"$scratch/core/src/lib.rs" <<'RUST'
fn mutated(name: &str) -> bool {
    static ACTIVE: std::sync::OnceLock<String> = std::sync::OnceLock::new();
    ACTIVE.get_or_init(|| std::env::var("SEQFEED_FAULT").unwrap()) == name
}
RUST
}

plant() {
    local script=$here/faults/$1.sed source mutated
    source=$scratch/core/src/$(sed -n 's/^# File: //p' "$script")
    mutated=$(sed -f "$script" "$source")
    [[ $mutated == *MUTATED* ]] || die "$1.sed no longer matches the source"
    printf '%s\n' "${mutated//MUTATED/crate::mutated(\"$1\")}" >"$source"
}

# build TARGETS... prints the paths of their test binaries.
build() {
    local messages
    if ! messages=$(cd "$scratch" && cargo test --no-run "$@" --target-dir "$target" \
        --message-format json-render-diagnostics 2>"$log"); then
        cat "$log" >&2
        die "a fault does not compile"
    fi
    sed -n 's/.*"executable":"\([^"]*\)".*/\1/p' <<<"$messages"
}

# passes FAULT BINARY [TEST]
passes() {
    local status=0
    SEQFEED_FAULT=$1 RUST_BACKTRACE=0 timeout "$time_limit_s" "${@:2}" >"$log" 2>&1 || status=$?
    ((status == 0 || status == 101)) || die "$2 hung or died under $1: see $log"
    ((status == 0))
}

# Leaves in `verdict` the seed and the check that caught the fault. A batch that only misses a rare
# path has caught nothing.
simulation_catches() {
    passes "$1" "$simulation" every_seed && return 1
    local seed
    seed=$(sed -n '/^Seed [0-9]* failed/ { s/^Seed \([0-9]*\).*/\1/p; q; }' "$log")
    verdict="simulation, seed $seed: $(sed -n '/panicked at/ { n; p; q; }' "$log" | cut -c 1-70)"
    [[ $seed ]]
}

# Leaves in `verdict` the first test that fails.
tests_catch() {
    local binaries binary
    binaries=$(build --lib --test engine --test dcp) || exit
    for binary in $binaries; do
        passes "$1" "$binary" && continue
        verdict="test $(sed -n '/ \.\.\. FAILED$/ { s/^test \([^ ]*\).*/\1/p; q; }' "$log")"
        passes none "$binary" || die "the tests fail with no fault: see $log"
        return 0
    done
    return 1
}

faults=()
for script in "$here"/faults/*"$filter"*.sed; do
    [[ -f $script ]] || die "no fault matches '$filter'"
    faults+=("$(basename "$script" .sed)")
done

copy_workspace
for fault in "${faults[@]}"; do
    plant "$fault"
done
simulation=$(build --test sim)
passes none "$simulation" every_seed || die "the simulation fails with no fault: see $log"

survivors=0
for fault in "${faults[@]}"; do
    if simulation_catches "$fault" ||
        { grep -q '^# Rare: ' "$here/faults/$fault.sed" && tests_catch "$fault"; }; then
        printf 'caught    %-22s %s\n' "$fault" "$verdict"
    else
        echo "SURVIVED  $fault"
        survivors=$((survivors + 1))
    fi
done
echo "$((${#faults[@]} - survivors)) of ${#faults[@]} faults caught, in $SECONDS s"
((survivors == 0))
