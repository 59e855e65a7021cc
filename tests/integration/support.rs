//! Runs the `lithify` binary in a directory of its own.

use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use tempfile::TempDir;

/// The root of the repository.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

/// The binary under test: `LITHIFY_BIN`, or else the one that Cargo built.
pub fn binary() -> PathBuf {
    let path = std::env::var_os("LITHIFY_BIN").unwrap_or(env!("CARGO_BIN_EXE_lithify").into());
    std::path::absolute(path).unwrap()
}

/// Says that the calling test cannot run here. Under `CI`, where nothing may be missing, it fails.
#[expect(clippy::explicit_write, reason = "the harness would capture `eprintln!`")]
pub fn skip(reason: impl std::fmt::Display) {
    use std::io::Write;
    assert!(std::env::var_os("CI").is_none(), "a test cannot be skipped in CI: {reason}");
    let test = std::thread::current().name().unwrap_or("test").to_owned();
    // Not `eprintln!`, which the test runner hides when a test passes.
    writeln!(std::io::stderr(), "skipped {test}: {reason}").unwrap();
}

/// A temporary working directory, whose store is `lithify-data` inside it.
pub struct Sandbox(TempDir);

impl Sandbox {
    pub fn new() -> Self {
        Self(tempfile::Builder::new().prefix("lithify-test-").tempdir().unwrap())
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// Any program, started here and out of reach of the developer's own stores and credentials.
    pub fn program(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        const FOREIGN: [&str; 6] = ["LITHIFY_", "AWS_", "AZURE_", "GOOGLE_", "XDG_", "RUST_LOG"];
        let mut command = Command::new(program);
        for (name, _) in std::env::vars_os() {
            if FOREIGN.iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
                command.env_remove(name);
            }
        }
        command.current_dir(self.path()).stdin(Stdio::null());
        command.env("LITHIFY_ALLOW_NOW", "1").env("XDG_STATE_HOME", self.path().join(".state"));
        command
    }

    /// `lithify` with these arguments, not yet started.
    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = self.program(binary());
        command.args(args);
        command
    }

    /// Runs `lithify` with this input, whatever its exit status.
    pub fn output(&self, args: &[&str], stdin: impl AsRef<[u8]>) -> Output {
        use std::io::{Seek, Write};
        let mut input = tempfile::tempfile().unwrap();
        input.write_all(stdin.as_ref()).unwrap();
        input.rewind().unwrap();
        self.command(args).stdin(input).output().unwrap()
    }

    /// Runs `lithify` with this input, requires success, and returns its stdout.
    pub fn feed(&self, args: &[&str], stdin: impl AsRef<[u8]>) -> String {
        let Output { status, stdout, stderr } = self.output(args, stdin);
        assert!(
            status.success(),
            "lithify {args:?}: {status}\n{}",
            String::from_utf8_lossy(&stderr)
        );
        String::from_utf8(stdout).unwrap()
    }

    /// Runs `lithify`, requires success, and returns its stdout.
    pub fn run(&self, args: &[&str]) -> String {
        self.feed(args, "")
    }

    /// Runs `lithify --json`, requires success, and parses the one value that it prints.
    pub fn json(&self, args: &[&str]) -> serde_json::Value {
        serde_json::from_str(&self.run(&[&["--json"], args].concat())).unwrap()
    }
}

/// The dummy key of the servers that `.ci/servers` starts.
#[cfg(feature = "cloud")]
pub const KEY: &str = "bGl0aGlmeS10ZXN0cw==";

/// The endpoint of one of those, or else a skip.
#[cfg(feature = "cloud")]
pub fn server(variable: &str) -> Option<String> {
    std::env::var(variable).inspect_err(|_| skip(format!("no {variable}; see .ci/servers"))).ok()
}
