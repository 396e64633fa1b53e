# Copies one source file, with a switch around whatever its ORDERING: and WAKE: comments guard.
# No line moves. Appends "comment <tab> mutant <tab> models" to `list` for each switch.
#
# Variables: `file`, the name to report, and `list`.

function complain(line, message) {
    printf "core/src/%s:%d: %s\n", file, line, message > "/dev/stderr"
    failed = 1
}

# Records a mutant of this line, and returns the Rust condition under which it is active.
function switch_for(change,    name, models, at) {
    name = file ":" FNR ":" change
    if (uses[name]++) name = name "-" uses[name]
    at = index(comment, "Models:")
    models = at ? substr(comment, at + length("Models:")) : ""
    gsub(/[^a-z0-9_]+/, " ", models)
    if (models !~ /[a-z]/) complain(comment_line, "the comment names no model")
    printf "%s:%d\t%s\t%s\n", file, comment_line, name, models >> list
    return "crate::mutated(\"" name "\")"
}

function weaken(from, to) {
    return "if " switch_for(from "-to-" to) " { std::sync::atomic::Ordering::" to " } else "
}

# Returns `code` with a switch on each ordering that is stronger than Relaxed.
function switch_orderings(code,    done, path, name) {
    while (match(code, /[A-Za-z0-9_]+(::[A-Za-z0-9_]+)*/)) {
        done = done substr(code, 1, RSTART - 1)
        name = path = substr(code, RSTART, RLENGTH)
        code = substr(code, RSTART + RLENGTH)
        sub(/.*::/, "", name)
        if (name !~ /^(Acquire|Release|AcqRel|SeqCst)$/) {
            done = done path
        } else if (guard != "ORDERING") {
            complain(FNR, name " has no ORDERING: comment")
        } else if (name == "AcqRel") {
            done = done weaken(name, "Acquire") weaken(name, "Release") "{ " path " }"
        } else {
            done = done weaken(name, "Relaxed") "{ " path " }"
        }
    }
    return done code
}

/^ *\/\/ (ORDERING|WAKE):/ {
    if (guard) complain(comment_line, "the comment guards nothing")
    guard = $2
    sub(/:.*/, "", guard)
    comment = ""
    comment_line = FNR
    in_comment = 1
}

/^ *\/\// {
    if (in_comment) comment = comment $0
    print
    next
}

/^ *(pub(\([a-z]+\))? )?use / { in_use = 1 }

in_use {
    in_use = !/;$/
    print
    next
}

{
    code = $0
    sub(/ \/\/ .*/, "", code)
    prefix = guard == "WAKE" && in_comment ? "if !" switch_for("removed") " { " : ""
    in_comment = 0
    ends_statement = code ~ /;$/
    ends_block = code ~ /^ *\}?$/
    switched = switch_orderings(code)
    if (guard == "ORDERING" && switched != code) {
        guard = ""
    } else if (guard == "WAKE" && ends_statement) {
        switched = switched " }"
        guard = ""
    } else if (guard && (ends_statement || ends_block)) {
        complain(comment_line, "the comment guards nothing")
        guard = ""
    }
    print prefix switched
}

END { exit failed }
