//! Parses, runs and compares terminal sessions, in the syntax that `scripts.rs` explains.

use std::fmt::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use tokio::time::Instant;

use crate::support::{Sandbox, binary, root};

/// Not a measure of speed: it turns a hang into a failure that shows the command.
const GIVE_UP_AFTER: Duration = Duration::from_secs(600);

/// Puts a `lithify` on the path that reads `NOW` and `CLUSTER`, and ends background jobs with the session.
const PRELUDE: &str = r#"
set -o pipefail
echo '#!/bin/sh
case $1 in compact|query|export) set -- "$@" ${CLUSTER:+--cluster "$CLUSTER"};; esac
exec "$BINARY" ${NOW:+--now "$NOW"} "$@"' > "$CAPTURE/lithify"
chmod +x "$CAPTURE/lithify"
PATH="$CAPTURE:$PATH"
trap 'kill $(jobs -p) 2>/dev/null' EXIT
"#;

#[derive(Clone, Default, PartialEq)]
pub struct Step {
    /// The comments and blank lines before the command.
    preamble: Vec<String>,
    command: Vec<String>,
    pub output: Vec<String>,
}

#[derive(Clone, PartialEq)]
pub struct Session {
    pub steps: Vec<Step>,
    epilogue: Vec<String>,
}

impl Session {
    pub fn parse(text: &str) -> Self {
        let mut steps: Vec<Step> = Vec::new();
        let mut pending = Vec::new();
        for line in text.lines() {
            if let Some(command) = line.strip_prefix("$ ") {
                let preamble = std::mem::take(&mut pending);
                steps.push(Step { preamble, command: vec![command.to_owned()], output: vec![] });
            } else if line.trim().is_empty() || line.starts_with('#') {
                pending.push(line.trim_end().to_owned());
            } else {
                let step = steps.last_mut().unwrap_or_else(|| panic!("no command before {line:?}"));
                if let Some(more) = line.strip_prefix('>') {
                    step.command.push(more.strip_prefix(' ').unwrap_or(more).to_owned());
                } else {
                    step.output.append(&mut pending);
                    step.output.push(line.trim_end().to_owned());
                }
            }
        }
        Self { steps, epilogue: pending }
    }

    /// Adds a command at the start that prints nothing.
    #[cfg(all(feature = "cluster", feature = "cloud"))]
    pub fn after(mut self, command: String) -> Self {
        self.steps.insert(0, Step { command: vec![command], ..Step::default() });
        self
    }

    /// This session with the output that its commands really give, wildcards kept where they match.
    /// `stderr_mark` goes before each line of stderr.
    pub fn run(&self, sandbox: &Sandbox, now: &str, stderr_mark: &str) -> Self {
        let capture = tempfile::tempdir().unwrap();
        let mut program = PRELUDE.to_owned();
        for (index, step) in self.steps.iter().enumerate() {
            let (command, to) = (step.command.join("\n"), format!("\"$CAPTURE\"/{index}"));
            writeln!(program, "{{ {command}\n}} >{to}.out 2>{to}.err; echo $? >{to}.exit").unwrap();
        }
        let file = capture.path().join("session.sh");
        std::fs::write(&file, program).unwrap();

        let mut bash = sandbox.program("bash");
        bash.arg(file).env("CAPTURE", capture.path()).env("TMPDIR", capture.path());
        bash.env("BINARY", binary());
        let mut bash = bash
            .env("ROOT", root())
            .env("NOW", now)
            .env("CLUSTER", "")
            .env("LC_ALL", "C")
            .spawn()
            .unwrap();
        let started = Instant::now();
        while bash.try_wait().unwrap().is_none() {
            if started.elapsed() > GIVE_UP_AFTER {
                bash.kill().unwrap();
            }
            std::thread::sleep(Duration::from_millis(10));
        }

        let mut actual = self.clone();
        for (index, step) in actual.steps.iter_mut().enumerate() {
            let lines = captured(&capture.path().join(index.to_string()), stderr_mark);
            if !matches(&step.output, &lines) {
                let directory = sandbox.path().display().to_string();
                let keep = |line: String| {
                    let pattern = step.output.iter().find(|pattern| line_matches(pattern, &line));
                    pattern.cloned().unwrap_or_else(|| line.replace(&directory, "[..]"))
                };
                step.output = lines.into_iter().map(keep).collect();
            }
        }
        actual
    }

    /// Fails with a diff unless the two are the same.
    pub fn compare(&self, actual: &Self) -> Result<(), String> {
        if self == actual {
            return Ok(());
        }
        let (expected, actual) = (self.to_string(), actual.to_string());
        let diff = similar::TextDiff::from_lines(&expected, &actual);
        Err(diff.unified_diff().header("expected", "actual").to_string())
    }
}

impl fmt::Display for Session {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for step in &self.steps {
            step.preamble.iter().try_for_each(|line| writeln!(f, "{line}"))?;
            for (index, line) in step.command.iter().enumerate() {
                let prompt = if index == 0 { '$' } else { '>' };
                writeln!(f, "{prompt}{}{line}", if line.is_empty() { "" } else { " " })?;
            }
            step.output.iter().try_for_each(|line| writeln!(f, "{line}"))?;
        }
        self.epilogue.iter().try_for_each(|line| writeln!(f, "{line}"))
    }
}

/// Checks the files on every core, and reports all that fail.
pub fn each_in_parallel(paths: &[PathBuf], check: impl Fn(&Path) -> Result<(), String> + Sync) {
    let (queue, failures) = (Mutex::new(paths.iter()), Mutex::new(Vec::new()));
    let next = || queue.lock().unwrap().next();
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().unwrap().get() {
            scope.spawn(|| {
                while let Some(path) = next() {
                    if let Err(failure) = check(path) {
                        failures.lock().unwrap().push(format!("{}\n{failure}", path.display()));
                    }
                }
            });
        }
    });
    let failures = failures.into_inner().unwrap();
    assert!(failures.is_empty(), "{} failed:\n\n{}", failures.len(), failures.join("\n"));
}

/// What one command printed and returned, as a script spells it.
fn captured(stem: &Path, stderr_mark: &str) -> Vec<String> {
    let read = |extension| {
        let bytes = std::fs::read(stem.with_extension(extension)).unwrap_or_default();
        String::from_utf8_lossy(&bytes).trim_end().to_owned()
    };
    let escape = |line: &str| if line.starts_with(['$', '>', '#', '!', '\\']) { "\\" } else { "" };
    let mut lines: Vec<_> =
        read("out").lines().map(|line| format!("{}{}", escape(line), line.trim_end())).collect();
    lines.extend(
        read("err").lines().map(|line| format!("{stderr_mark}{line}").trim_end().to_owned()),
    );
    match read("exit").as_str() {
        "0" => {}
        "" => lines.push("[exit never reached]".to_owned()),
        status => lines.push(format!("[exit {status}]")),
    }
    lines
}

/// A wildcard never stands for an exit status.
fn matches(patterns: &[String], lines: &[String]) -> bool {
    match (patterns.split_first(), lines.split_first()) {
        (None, first) => first.is_none(),
        (Some((pattern, rest)), first) if pattern == "..." => {
            matches(rest, lines)
                || first.is_some_and(|(line, more)| !is_status(line) && matches(patterns, more))
        }
        (Some((pattern, rest)), first) => {
            first.is_some_and(|(line, more)| line_matches(pattern, line) && matches(rest, more))
        }
    }
}

fn is_status(line: &str) -> bool {
    line.starts_with("[exit ")
}

fn line_matches(pattern: &str, line: &str) -> bool {
    let Some((head, tail)) = pattern.split_once("[..]").filter(|_| !is_status(line)) else {
        return pattern == line;
    };
    line.strip_prefix(head).is_some_and(|rest| {
        (0..=rest.len()).filter_map(|at| rest.get(at..)).any(|rest| line_matches(tail, rest))
    })
}

#[test]
fn wildcards_match_text_but_never_a_failure() {
    let passes = |script: &str| {
        let session = Session::parse(script);
        session.compare(&session.run(&Sandbox::new(), "", "! ")).is_ok()
    };
    assert!(passes("$ seq 10 14\n1[..]\n...\n14\n"));
    assert!(passes("$ echo '# a'; echo b >&2; false\n\\# a\n! b\n[exit 1]\n"));
    assert!(!passes("$ seq 3\n1\n2\n"));
    assert!(!passes("$ echo a >&2\n"));
    assert!(!passes("$ false\n...\n"));
    assert!(!passes("$ false\n[..]\n"));
}
