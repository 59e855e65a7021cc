//! A policy's text: a built-in, a file, or several of those.

use std::io::Read;
use std::path::Path;

use crate::log::PolicySource;
use crate::{Error, ErrorKind, Result};

const MAX_FILE_BYTES: u64 = 1 << 20;

macro_rules! built_ins {
    ($($name:literal),*) => {
        &[$(($name, include_str!(concat!("../../policies/", $name, ".sql")))),*]
    };
}

/// In the order in which they run when they are combined.
const BUILT_INS: &[(&str, &str)] = built_ins![
    "compact",
    "first",
    "versioned",
    "partial-update",
    "sum",
    "multiplicity",
    "documents",
    "debezium",
    "materialize-cdc",
    "rollup",
    "delete"
];

/// SQL statements that say what a partition holds after a pass.
///
/// A topic stores the text, so neither a later change to the file nor a new version of lithify
/// changes what an existing topic does. The text is checked when it is set on a topic.
#[derive(Clone, Debug, PartialEq)]
pub struct Policy(pub(super) PolicySource);

impl Policy {
    /// A built-in's name, the path of a file, or a comma-separated list of those.
    ///
    /// Built-ins run in a fixed order, with retention last, so `delete,compact` is `compact,delete`.
    /// A list with a file in it runs in the order given.
    pub fn load(spec: &str) -> Result<Self> {
        let whole = spec.contains(',') && Path::new(spec).is_file();
        let mut names: Vec<_> =
            if whole { vec![spec] } else { spec.split(',').map(str::trim).collect() };
        let rank = |name: &&str| BUILT_INS.iter().position(|(built_in, _)| built_in == name);
        if names.iter().all(|name| rank(name).is_some()) {
            names.sort_by_key(rank);
            names.dedup();
        }
        let text = |name: &&str| {
            rank(name).map_or_else(|| read(name), |rank| Ok(BUILT_INS[rank].1.into()))
        };
        let texts = names.iter().map(text).collect::<Result<Vec<_>>>()?;
        // A file's last statement need not end in a semicolon.
        let separator = if texts.iter().all(|text| text.ends_with(";\n")) { "\n" } else { "\n;\n" };
        let short = |name: &&str| {
            Path::new(name).file_name().unwrap_or_default().to_string_lossy().into_owned()
        };
        Ok(Self::from_sql(
            &names.iter().map(short).collect::<Vec<_>>().join(","),
            &texts.join(separator),
        ))
    }

    /// A policy from its text. The name is only shown.
    pub fn from_sql(name: &str, text: &str) -> Self {
        Self(PolicySource { name: name.into(), text: text.into() })
    }

    /// What `topic describe` and error messages call it.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The statements, with their comments.
    pub fn text(&self) -> &str {
        &self.0.text
    }

    pub(crate) fn source(&self) -> PolicySource {
        self.0.clone()
    }

    /// The name, first comment line and text of each built-in.
    pub(crate) fn built_ins() -> impl Iterator<Item = (&'static str, &'static str, &'static str)> {
        let summary =
            |text: &'static str| text.lines().next().unwrap_or_default().trim_start_matches("-- ");
        BUILT_INS.iter().map(move |&(name, text)| (name, summary(text), text))
    }
}

fn read(path: &str) -> Result<String> {
    let mut bytes = Vec::new();
    let read = std::fs::File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes));
    if let Err(error) = read {
        let names = BUILT_INS.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(", ");
        let cause = format!(
            "policy {path:?} is neither a built-in ({names}) nor a file that can be read: {error}"
        );
        return Err(Error::new(ErrorKind::NotFound, cause));
    }
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(Error::invalid(format!("policy {path:?} is longer than the limit of 1 MiB")));
    }
    // A byte-order mark overrides UTF-8, and is dropped.
    match encoding_rs::UTF_8.decode(&bytes) {
        // Only a line feed ends a comment.
        (text, _, false) => Ok(text.replace("\r\n", "\n").replace('\r', "\n")),
        _ => Err(Error::invalid(format!("policy {path:?} is not UTF-8 text; save it as UTF-8"))),
    }
}
