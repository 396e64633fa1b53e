#!/usr/bin/env bash
# Breaks the engine in one way at a time, and exits 0 only if the loom models catch every one.
#
# Usage: loom-tests/mutants.sh [FILTER]
#
# FILTER keeps the mutants whose file, or structural name, contains it. The mutants come from the
# ORDERING: and WAKE: comments in core/src, and from mutants/*.sed. A scratch copy is built once,
# with each mutant behind a switch, and every run of a model turns on one switch or none.
set -euo pipefail
shopt -s globstar

filter=${1:-}
root=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
target=$(realpath -m "${CARGO_TARGET_DIR:-$root/target}")
scratch=$target/loom-mutants
list=$scratch/mutants.tsv
log=$scratch/last.log

die() {
    echo "mutants.sh: $*" >&2
    exit 1
}

copy_workspace() {
    rm -rf "$scratch"
    mkdir -p "$scratch/core"
    cp -R "$root/core/src" "$scratch/core"
    cp -R "$root/loom-tests" "$root/Cargo.lock" "$scratch"
    # The copy has its own version, so it shares built dependencies and overwrites no real build.
    sed -e 's/^members = .*/members = ["loom-tests"]/' -e '/^default-members = /d' \
        -e 's/^version = .*/version = "0.0.0-mutants"/' "$root/Cargo.toml" >"$scratch/Cargo.toml"
}

add_comment_mutants() {
    local source file
    for source in "$root"/core/src/**/*.rs; do
        file=${source#"$root/core/src/"}
        [[ $file == sync/* ]] && continue
        awk -v file="$file" -v list="$list" -f "$root/loom-tests/mutants/from_comments.awk" \
            "$source" >"$scratch/core/src/$file" || die "the comments of $file need mending"
    done
    cat >>"$scratch/core/src/lib.rs" <<'RUST'
fn mutated(name: &str) -> bool {
    static ACTIVE: std::sync::OnceLock<String> = std::sync::OnceLock::new();
    ACTIVE.get_or_init(|| std::env::var("SEQFEED_MUTANT").unwrap()) == name
}
RUST
}

# Each script names its files and its models in comments, and writes MUTATED for its switch.
add_structural_mutants() {
    local script name files source mutated
    for script in "$root"/loom-tests/mutants/*.sed; do
        name=$(basename "$script" .sed)
        read -ra files < <(sed -n 's/^# Files: //p' "$script")
        for source in "${files[@]/#/$scratch/core/src/}"; do
            mutated=$(sed -f "$script" "$source")
            [[ $mutated == *MUTATED* ]] || die "$name.sed no longer matches the source"
            printf '%s\n' "${mutated//MUTATED/crate::mutated(\"$name\")}" >"$source"
        done
        printf '%s\t%s\t%s\n' "$name" "$name" "$(sed -n 's/^# Models: //p' "$script")" >>"$list"
    done
}

# Prints the path of the test binary.
build() {
    local messages
    if ! messages=$(cd "$scratch" && cargo test --no-run --test models --target-dir "$target" \
        --message-format json-render-diagnostics 2>"$log"); then
        cat "$log" >&2
        die "a mutant does not compile"
    fi
    sed -n 's/.*"executable":"\([^"]*\)".*/\1/p' <<<"$messages"
}

# Usage: passes MUTANT MODEL. A failure may abort, and the braces send bash's notice to the log.
passes() {
    { SEQFEED_MUTANT=$1 RUST_BACKTRACE=0 "$binary" --exact "${tests[$2]}" --nocapture; } >"$log" 2>&1
}

first_panic() {
    sed -n '/panicked at/ { n; s/; threads = .*//; p; q; }' "$log" | cut -c 1-60
}

ulimit -c 0
copy_workspace
add_comment_mutants
add_structural_mutants
binary=$(build)

declare -A tests
while read -r path _; do
    path=${path%:}
    tests[${path##*::}]=$path
done < <("$binary" --list --format terse)

declare -A sound     # Models that pass unmutated.
declare -A catches   # For each "comment model", how many of the comment's mutants it caught.
total=0 survivors=0 misnamed=0

while IFS=$'\t' read -r comment mutant models; do
    [[ ${comment%:*} == *"$filter"* ]] || continue
    caught=0
    for model in $models; do
        [[ -v tests[$model] ]] || die "$comment names $model, which does not exist"
        if [[ ! -v sound[$model] ]]; then
            passes none "$model" || die "$model fails unmutated: see $log"
            sound[$model]=1
        fi
        : "${catches["$comment $model"]:=0}"
        passes "$mutant" "$model" && continue
        reason=$(first_panic)
        [[ $reason ]] || die "$model died under $mutant without a panic: see $log"
        printf 'caught    %-45s %-29s %s\n' "$mutant" "$model" "$reason"
        catches["$comment $model"]=$((${catches["$comment $model"]} + 1))
        caught=1
    done
    total=$((total + 1))
    if ((!caught)); then
        echo "SURVIVED  $mutant"
        survivors=$((survivors + 1))
    fi
done <"$list"

for claim in "${!catches[@]}"; do
    if ((${catches[$claim]} == 0)); then
        echo "MISNAMED  ${claim% *} names ${claim#* }, which caught none of its mutants"
        misnamed=$((misnamed + 1))
    fi
done

((total > 0)) || die "no mutant matches '$filter'"
echo "$((total - survivors)) of $total mutants caught, in $SECONDS s"
((survivors == 0 && misnamed == 0))
