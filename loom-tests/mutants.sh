#!/usr/bin/env bash
# Breaks the engine in one way at a time, and exits 0 only if the loom models catch every one.
#
# Usage: loom-tests/mutants.sh [FILTER]
#
# FILTER keeps the mutants whose file, or structural name, contains it.
# shellcheck source=loom-tests/scratch.sh
. "$(dirname "${BASH_SOURCE[0]}")/scratch.sh"

filter=${1:-}
build

declare -A sound     # Models that pass unmutated.
declare -A catches   # For each "comment model", how many of the comment's mutants it caught.
total=0 survivors=0 misnamed=0

while IFS=$'\t' read -r comment mutant models; do
    [[ ${comment%:*} == *"$filter"* ]] || continue
    caught=0
    for model in $models; do
        [[ -v tests[$model] ]] || die "$comment names $model, which does not exist"
        if [[ ! -v sound[$model] ]]; then
            # `cargo test` tries every schedule. A few are enough to show that the copy is sound.
            LOOM_MAX_PERMUTATIONS=200 LOOM_CHECKPOINT_INTERVAL=200 passes none "$model" ||
                die "$model fails unmutated: see $log"
            sound[$model]=1
        fi
        : "${catches["$comment $model"]:=0}"
        # A model that passes tries all its schedules, so none runs that has nothing left to show.
        ((caught && ${catches["$comment $model"]})) && continue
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
done <"$scratch/mutants.tsv"

for claim in "${!catches[@]}"; do
    if ((${catches[$claim]} == 0)); then
        echo "MISNAMED  ${claim% *} names ${claim#* }, which caught none of its mutants"
        misnamed=$((misnamed + 1))
    fi
done

((total > 0)) || die "no mutant matches '$filter'"
echo "$((total - survivors)) of $total mutants caught, in $SECONDS s"
((survivors == 0 && misnamed == 0))
