#!/usr/bin/env bash
# Sourced by mutants.sh and race.sh, which share one build: a scratch copy of the source, with every
# mutant behind a switch. A run of a model turns on one switch or none.
#
# The mutants come from the ORDERING: and WAKE: comments in core/src, and from mutants/*.sed.
set -euo pipefail
shopt -s globstar
ulimit -c 0

root=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
target=$(realpath -m "${CARGO_TARGET_DIR:-$root/target}")
scratch=$target/loom-mutants
log=$scratch.log
declare -A tests # The full name of each model.

die() {
    echo "${0##*/}: $*" >&2
    exit 1
}

# The next three functions write to $copy.
copy_workspace() {
    mkdir -p "$copy/core" "$copy/loom-tests"
    cp -R "$root/core/src" "$copy/core"
    cp -R "$root"/loom-tests/{Cargo.toml,build.rs,tests} "$copy/loom-tests"
    # Cargo will rewrite the lock file, so this copy is the one to compare.
    cp "$root/Cargo.lock" "$copy/original.lock"
    # The copy has its own version, so it shares built dependencies and overwrites no real build.
    sed -e 's/^members = .*/members = ["loom-tests"]/' -e '/^default-members = /d' \
        -e 's/^version = .*/version = "0.0.0-mutants"/' "$root/Cargo.toml" >"$copy/Cargo.toml"
}

add_comment_mutants() {
    local source file
    for source in "$root"/core/src/**/*.rs; do
        file=${source#"$root/core/src/"}
        [[ $file == sync/* ]] && continue
        awk -v file="$file" -v list="$copy/mutants.tsv" \
            -f "$root/loom-tests/mutants/from_comments.awk" \
            "$source" >"$copy/core/src/$file" || die "the comments of $file need mending"
    done
    cat >>"$copy/core/src/lib.rs" <<'RUST'
fn mutated(name: &str) -> bool {
    static ACTIVE: std::sync::OnceLock<String> = std::sync::OnceLock::new();
    ACTIVE.get_or_init(|| std::env::var("SEQFEED_MUTANT").unwrap()) == name
}
RUST
}

# Usage: apply SCRIPT MARK CODE. Runs a sed script on the files that its comment names, and puts CODE
# wherever it has written MARK.
apply() {
    local files source edited
    read -ra files < <(sed -n 's/^# Files: //p' "$1")
    for source in "${files[@]/#/$copy/core/src/}"; do
        edited=$(sed -f "$1" "$source")
        [[ $edited == *"$2"* ]] || die "${1##*/} no longer matches the source"
        printf '%s\n' "${edited//"$2"/"$3"}" >"$source"
    done
}

# Leaves the scratch copy as it is if nothing has changed, so that cargo builds nothing.
update_scratch() {
    local copy=$scratch.new script name
    rm -rf "$copy"
    copy_workspace
    add_comment_mutants
    for script in "$root"/loom-tests/mutants/*.sed; do
        name=$(basename "$script" .sed)
        apply "$script" MUTATED "crate::mutated(\"$name\")"
        printf '%s\t%s\t%s\n' "$name" "$name" "$(sed -n 's/^# Models: //p' "$script")" \
            >>"$copy/mutants.tsv"
    done
    apply "$root/loom-tests/race.sed" 'NOTE(' 'crate::sync::note(|| '
    if diff -rq -x Cargo.lock "$copy" "$scratch" >/dev/null 2>&1; then
        rm -r "$copy"
    else
        rm -rf "$scratch"
        mv "$copy" "$scratch"
        cp "$scratch/original.lock" "$scratch/Cargo.lock"
    fi
}

cargo_test() {
    (cd "$scratch" && SEQFEED_MUTANT=none cargo test --target-dir "$target" "$@")
}

# Builds the models, and sets `binary` and `tests`.
build() {
    local messages path
    update_scratch
    if ! messages=$(cargo_test --no-run --test models --message-format json-render-diagnostics 2>"$log"); then
        cat "$log" >&2
        die "a mutant does not compile"
    fi
    binary=$(sed -n 's/.*"executable":"\([^"]*\)".*/\1/p' <<<"$messages")
    while read -r path _; do
        path=${path%:}
        tests[${path##*::}]=$path
    done < <("$binary" --list --format terse)
}

# Usage: passes MUTANT MODEL. A failure may abort, and the braces send bash's notice to the log.
passes() {
    [[ -v tests[$2] ]] || die "there is no model $2"
    { SEQFEED_MUTANT=$1 RUST_BACKTRACE=0 "$binary" --exact "${tests[$2]}" --nocapture; } >"$log" 2>&1
}

first_panic() {
    sed -n '/panicked at/ { n; s/; threads = .*//; p; q; }' "$log" | cut -c 1-60
}
