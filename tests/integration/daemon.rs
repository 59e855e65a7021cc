//! A `lithify` that runs until it is stopped, and its log.

use std::fs::File;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::thread::sleep;
use std::time::Duration;

use serde_json::Value;

pub struct Daemon {
    child: Child,
    log: PathBuf,
}

impl Daemon {
    /// Starts a command that logs as JSON.
    pub fn start(mut command: Command, log: PathBuf) -> Self {
        Self { child: command.stderr(File::create(&log).unwrap()).spawn().unwrap(), log }
    }

    pub fn signal(&self, name: &str) {
        let kill = format!("kill -{name} {}", self.child.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.log).unwrap()).into()
    }

    pub fn events(&self) -> Vec<Value> {
        let log = self.log();
        let lines = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        lines.map(|line| line.get("fields").cloned().unwrap_or(line)).collect()
    }

    pub fn terminate(&mut self) {
        self.signal("TERM");
        assert!(self.child.wait().unwrap().success(), "{:#?}", self.events());
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).ok();
    }
}

/// The limit is no measure of speed: it turns a hang into a failure.
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let held = (0..30_000).any(|_| holds() || (sleep(Duration::from_millis(10)), false).1);
    assert!(held, "it never came about that {what}");
}
