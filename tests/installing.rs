//! `update` against a git repository on this disk, and `completions`.

use std::fs;
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use crate::binary::{error_of, stdout_of, tensorfold};

/// Commits and tags a package of this name, whose program prints its version.
fn release(source: &Path, version: &str, compiles: bool) {
    let package = format!("name = \"tensorfold\"\nversion = \"{version}\"\n");
    fs::create_dir_all(source.join("src")).unwrap();
    fs::write(source.join("Cargo.toml"), format!("[package]\n{package}edition = \"2024\"\n")).unwrap();
    fs::write(source.join("Cargo.lock"), format!("version = 4\n\n[[package]]\n{package}")).unwrap();
    let program = if compiles { r#"fn main() { print!(env!("CARGO_PKG_VERSION")) }"# } else { "fn" };
    fs::write(source.join("src/main.rs"), program).unwrap();
    for args in [&["init"][..], &["add", "."], &["commit", "-m", version], &["tag", &format!("v{version}")]] {
        let mut git = Command::new("git");
        git.args(["-c", "user.name=test", "-c", "user.email=test@example.invalid"]).args(args);
        stdout_of(git.env("GIT_CONFIG_GLOBAL", "/dev/null").current_dir(source));
    }
}

#[test]
fn update_installs_the_newest_stable_tag_and_a_failed_build_changes_nothing() {
    let home = TempDir::new().unwrap();
    let (source, root) = (home.path().join("the source"), home.path().join("root"));
    let binary = root.join("bin/tensorfold");
    let run = |program: &Path, args: &[&str]| {
        let mut command = Command::new(program);
        command.args(args).env("CARGO_HOME", home.path().join("cargo")).env_remove("CARGO_TARGET_DIR");
        command
    };
    // Cargo writes its own record of a small package, whose program this one then replaces.
    release(&source, "0.0.1", true);
    let url = format!("file://{}", source.display());
    stdout_of(run(Path::new("cargo"), &["install", "--git", &url, "--root"]).arg(&root));
    stdout_of(Command::new("cp").arg(env!("CARGO_BIN_EXE_tensorfold")).arg(&binary));
    assert!(stdout_of(&mut run(&binary, &["update"])).contains("is up to date"));

    release(&source, "90.9.0", false);
    assert!(error_of(&mut run(&binary, &["update"])).contains("cannot install v90.9.0"));
    ["90.10.0", "91.0.0-rc.1"].into_iter().for_each(|version| release(&source, version, true));
    assert!(stdout_of(&mut run(&binary, &["update", "--check"])).contains("90.10.0 is newer"));
    assert!(stdout_of(&mut run(&binary, &["--version"])).contains(env!("CARGO_PKG_VERSION")));
    assert!(stdout_of(&mut run(&binary, &["update"])).contains("Installed tensorfold 90.10.0"));
    assert_eq!(stdout_of(&mut run(&binary, &[])), "90.10.0");
}

#[test]
fn a_copy_that_cargo_did_not_install_names_what_to_do() {
    assert!(error_of(&mut tensorfold(&["update"])).contains("git pull"));
    assert!(stdout_of(&mut tensorfold(&["update", "--check"])).contains("git pull"));
}

#[test]
fn bash_completes_a_flag() {
    let script = stdout_of(&mut tensorfold(&["completions", "bash"]));
    let press_tab =
        r#"COMP_WORDS=(tensorfold serve --quan) COMP_CWORD=2; _tensorfold tensorfold --quan serve; echo "$COMPREPLY""#;
    assert_eq!(stdout_of(Command::new("bash").args(["-c", &format!("{script}\n{press_tab}")])), "--quantize\n");
}
