//! The binary on a real terminal, which `tmux` provides: the shell, table widths and progress bars.

use std::process::Output;
use std::time::Duration;

use crate::support::{Sandbox, binary, skip};

const COLUMNS: usize = 60;

/// A private tmux server with one window, which runs a line of `bash`.
struct Terminal<'a>(&'a Sandbox);

impl<'a> Terminal<'a> {
    fn open(sandbox: &'a Sandbox, line: &str) -> Option<Self> {
        if sandbox.program("tmux").arg("-V").output().is_err() {
            skip("tmux is not installed");
            return None;
        }
        let (terminal, columns) = (Self(sandbox), COLUMNS.to_string());
        let script =
            format!("lithify() {{ \"$0\" \"$@\"; }}; {line}; echo \"ended with $?\"; read");
        let program = ["bash", "-c", &script, &binary().display().to_string()];
        let started =
            terminal.tmux(&[&["new", "-d", "-x", &columns, "-y", "50"], &program[..]].concat());
        assert!(started.status.success(), "{started:?}");
        Some(terminal)
    }

    fn tmux(&self, args: &[&str]) -> Output {
        let mut tmux = self.0.program("tmux");
        tmux.args(["-u", "-f", "/dev/null", "-S"]).arg(self.0.path().join("tmux.socket"));
        tmux.args(args).env_remove("TMUX").output().unwrap()
    }

    /// Types the text, and then presses the named key.
    fn send(&self, text: &str, key: &str) {
        // To tmux, a final `;` is its own unless it is escaped.
        let text = text.strip_suffix(';').map_or(text.to_owned(), |text| format!("{text}\\;"));
        self.tmux(&["send-keys", "-l", &text]);
        self.tmux(&["send-keys", key]);
    }

    /// Waits for a screen that satisfies `ready`. Lines that the terminal wrapped come joined.
    fn wait(&self, ready: impl Fn(&str) -> bool) -> String {
        let mut screen = String::new();
        for _ in 0..2400 {
            let captured = self.tmux(&["capture-pane", "-p", "-J"]).stdout;
            screen = String::from_utf8_lossy(&captured).trim_end().to_owned();
            if ready(&screen) {
                return screen;
            }
            std::thread::sleep(Duration::from_millis(50));
        }
        panic!("the screen stayed at:\n{screen}");
    }

    fn prompt_after(&self, text: &str) -> String {
        self.wait(|screen| screen.contains(text) && screen.ends_with("lithify>"))
    }
}

impl Drop for Terminal<'_> {
    fn drop(&mut self) {
        self.tmux(&["kill-server"]);
    }
}

#[test]
fn shell_completes_spans_lines_and_remembers() {
    let sandbox = Sandbox::new();
    sandbox.feed(&["append", "orders"], "{\"quantity\":700}\n{\"quantity\":77}\n");
    let Some(terminal) = Terminal::open(&sandbox, "lithify shell && lithify shell") else { return };
    terminal.prompt_after("Type help");
    terminal.send("SELECT sum(body->qu", "Tab");
    terminal.wait(|screen| screen.ends_with("body->quantity"));
    terminal.send(") AS total", "Enter");
    terminal.send("FROM ord", "Tab");
    terminal.wait(|screen| screen.ends_with("FROM orders"));
    terminal.send(";", "Enter");
    assert!(terminal.prompt_after("1 row in ").contains("777"));

    terminal.send("", "C-d");
    terminal.wait(|screen| screen.matches("Type help").count() == 2 && screen.ends_with('>'));
    terminal.send("", "Up");
    terminal.send("", "Enter");
    terminal.wait(|screen| screen.matches("777").count() == 2);
}

#[test]
fn shell_outlives_an_error_and_a_cancelled_query() {
    let sandbox = Sandbox::new();
    let rows: String = (0..2000).map(|n| format!("{{\"n\":{n}}}\n")).collect();
    sandbox.feed(&["append", "t"], rows);
    let Some(terminal) = Terminal::open(&sandbox, "trap : INT; lithify shell") else { return };
    terminal.prompt_after("Type help");
    terminal.send("SELECT nothing FROM t;", "Enter");
    terminal.prompt_after("error: ");

    let endless = "SELECT max(a.offset ^ b.offset ^ c.offset ^ d.offset) FROM t a, t b, t c, t d;";
    terminal.send(&format!("SELECT 'beg' || 'un'; {endless}"), "Enter");
    terminal.wait(|screen| screen.contains("1 row in "));
    terminal.send("", "C-c");
    terminal.prompt_after("cancelled");

    // This needs the workers, which the cancelled join must have let go of.
    terminal.send("SELECT sum(a.offset) FROM t a JOIN t b USING (offset);", "Enter");
    terminal.prompt_after("1999000");
    terminal.send("\\q", "Enter");
    terminal.wait(|screen| screen.ends_with("ended with 0"));
}

#[test]
fn tables_fit_and_data_cannot_drive_the_terminal() {
    let sandbox = Sandbox::new();
    let value = format!("\u{1b}[2J\u{9b}2J{}", "wide ".repeat(100));
    sandbox.feed(&["append", "t"], serde_json::json!({"key": "k", "value": value}).to_string());
    let line = "echo before; lithify query 'SELECT key, value FROM t'";
    let Some(terminal) = Terminal::open(&sandbox, line) else { return };
    let screen = terminal.wait(|screen| screen.contains("ended with"));
    assert!(screen.starts_with("before"), "{screen}");
    assert!(screen.contains("\\u001b[2J\\u009b2Jwide") && screen.contains('…'), "{screen}");
    assert!(screen.lines().all(|line| line.trim_end().chars().count() <= COLUMNS), "{screen}");
}

#[test]
fn a_long_append_shows_progress_and_then_clears_it() {
    let sandbox = Sandbox::new();
    let rows = r#"yes '{"value":"0123456789012345678901234567890123456789"}' | head -200000"#;
    let line = format!("({rows}; until test -e done; do sleep 0.1; done) | lithify append t");
    let Some(terminal) = Terminal::open(&sandbox, &line) else { return };
    terminal.wait(|screen| screen.contains("appending") && screen.contains("B/s"));
    std::fs::write(sandbox.path().join("done"), "").unwrap();
    let screen = terminal.wait(|screen| screen.contains("ended with"));
    assert!(
        screen.contains("appended 200000 records") && !screen.contains("appending"),
        "{screen}"
    );
}
