//! Runs every `tests/scripts/**/*.txt`. A script reads like a session at the terminal:
//!
//! ```text
//! # A comment.
//! $ lithify append t <<'END'
//! > {"key":"a","value":"1"}
//! > END
//! a line of stdout
//! ! a line of stderr
//!
//! $ NOW=2024-01-03
//! $ lithify fetch missing
//! ! error: [..]
//! [exit 1]
//! ```
//!
//! - `$ ` starts a command and `> ` continues it. All the commands of a script run in one `bash`
//!   (with `pipefail`) in an empty directory, so pipes, here-documents, files and variables work.
//!   The store is `./lithify-data`, and `$ROOT` is the repository.
//! - `lithify` is given `--now "$NOW"`. `NOW` starts as `2024-01-01T00:00:00Z`; assign to it to move
//!   the clock, or empty it for the real one. A command's own `--now` wins.
//! - Expected output follows the command: all of stdout, then all of stderr with `! ` before each
//!   line, then `[exit N]` unless the status is 0. White space at the end of a line is ignored.
//! - `[..]` matches any text within a line, and a line of `...` matches any number of lines.
//! - A line of output that would be taken for syntax (`$`, `>`, `#`, `!`) starts with a `\`.
//!
//! `SCRIPT=cursors cargo test scripts` runs the scripts whose path contains `cursors`. With
//! `UPDATE=1` the actual output is written into them, keeping the wildcards that still match: write
//! the commands, update, and then read the result with care.

use std::path::{Path, PathBuf};

use crate::session::{Session, each_in_parallel};
use crate::support::{Sandbox, root};

#[test]
fn scripts() {
    let filter = std::env::var("SCRIPT").unwrap_or_default();
    let directory = root().join("tests/scripts");
    let mut paths = find(&directory);
    paths.retain(|path| path.strip_prefix(&directory).unwrap().to_string_lossy().contains(&filter));
    assert!(!paths.is_empty(), "no script matches {filter:?}");
    each_in_parallel(&paths, |path| {
        let session = Session::parse(&std::fs::read_to_string(path).unwrap());
        let actual = session.run(&Sandbox::new(), "2024-01-01T00:00:00Z", "! ");
        if std::env::var_os("UPDATE").is_some() {
            return std::fs::write(path, actual.to_string()).map_err(|error| error.to_string());
        }
        session.compare(&actual)
    });
}

fn find(directory: &Path) -> Vec<PathBuf> {
    let mut paths = Vec::new();
    for path in directory.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            paths.extend(find(&path));
        } else if path.extension().is_some_and(|extension| extension == "txt") {
            paths.push(path);
        }
    }
    paths.sort();
    paths
}
