//! `seqfeed completions`.

use std::process::Command;

use crate::support::*;

#[test]
fn bash_completes_a_subcommand_and_its_option() {
    let script = ok(&["completions", "bash"]);
    let complete = |words: &str, before: &str, last: &str| {
        let call = format!(
            "{script}\nCOMP_WORDS=({words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
            _seqfeed seqfeed {last} {before}; echo \"${{COMPREPLY[@]}}\""
        );
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("script"), call).unwrap();
        let mut bash = Command::new("bash");
        printed(bash.arg(folder.path().join("script")).output().unwrap())
    };
    assert_eq!(complete("seqfeed bac", "seqfeed", "bac"), "backup\n");
    assert_eq!(complete("seqfeed load --k", "load", "--k"), "--key\n");
}

#[test]
fn each_shell_has_a_script_and_an_unknown_one_is_refused() {
    for shell in ["zsh", "fish", "elvish", "powershell"] {
        assert!(ok(&["completions", shell]).contains("drop-collection"));
    }
    fails(&["completions", "csh"], "possible values: bash");
}
