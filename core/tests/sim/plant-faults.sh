#!/usr/bin/env bash
# Plants one fault at a time in the engine, and exits 0 only if every one is caught: by the
# simulations, or if its script says that it is rare, by the other tests.
#
# Usage: core/tests/sim/plant-faults.sh [FILTER]
#
# FILTER keeps the scripts in faults/ whose name contains it. Each names its file in a comment, and
# writes MUTATED(name) for the switch of each of its faults. A scratch copy is built once, with all
# of them, and every run turns on one switch or none. The scripts named guards_* are for the
# operator's simulation, cluster_* for the cluster's, and the others for that of the engines.
# SIM_SEEDS replaces the number of seeds that each is given to catch a fault.
set -euo pipefail

filter=${1:-}
here=$(realpath "$(dirname "${BASH_SOURCE[0]}")")
root=$(realpath "$here/../../..")
target=$(realpath -m "${CARGO_TARGET_DIR:-$root/target}")
scratch=$target/planted-faults
log=$scratch/last.log
# A fault may make a test hang. That is reported, and does not count as catching it.
time_limit_s=600
declare -A seeds=([engines]=250 [operators]=25000 [clusters]=5000)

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

# faults_in SCRIPT
faults_in() {
    grep -o 'MUTATED([a-z_0-9]*)' "$1" | cut -d '(' -f 2 | tr -d ')' | sort -u
}

# simulation_for SCRIPT
simulation_for() {
    case ${1##*/} in
    guards_*) echo operators ;;
    cluster_*) echo clusters ;;
    *) echo engines ;;
    esac
}

plant() {
    local source fault
    source=$scratch/core/src/$(sed -n 's/^# File: //p' "$1")
    sed -i -f "$1" "$source"
    for fault in $(faults_in "$1"); do
        grep -qF "MUTATED($fault)" "$source" || die "$fault no longer matches the source"
    done
    sed -i 's/MUTATED(\([a-z_0-9]*\))/crate::mutated("\1")/g' "$source"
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

# simulation_passes FAULT SIMULATION
simulation_passes() {
    SIM_FAILURES=1 SIM_SEEDS=${SIM_SEEDS:-${seeds[$2]}} passes "$1" "$simulation" "$2"
}

# Leaves in `verdict` the seed and the check that caught the fault. A batch that only misses a rare
# path has caught nothing.
simulation_catches() {
    simulation_passes "$@" && return 1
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

scripts=("$here"/faults/*"$filter"*.sed)
[[ -f ${scripts[0]} ]] || die "no script matches '$filter'"

copy_workspace
for script in "${scripts[@]}"; do
    plant "$script"
done
simulation=$(build --profile checked --test sim)
for which in $(for script in "${scripts[@]}"; do simulation_for "$script"; done | sort -u); do
    simulation_passes none "$which" || die "a simulation fails with no fault: see $log"
done

declare -A tried
survivors=0
for script in "${scripts[@]}"; do
    which=$(simulation_for "$script")
    for fault in $(faults_in "$script"); do
        # A guard that is kept in two files is removed from both at once.
        [[ ! ${tried[$fault]:-} ]] || continue
        tried[$fault]=yes
        if simulation_catches "$fault" "$which" ||
            { grep -q "^# Rare, $fault: " "$script" && tests_catch "$fault"; }; then
            printf 'caught    %-29s %s\n' "$fault" "$verdict"
        else
            echo "SURVIVED  $fault"
            survivors=$((survivors + 1))
        fi
    done
done
echo "$((${#tried[@]} - survivors)) of ${#tried[@]} faults caught, in $SECONDS s"
((survivors == 0))
