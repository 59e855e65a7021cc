//! Avro values in Confluent's framing, seen as JSON.
//!
//! The rest of the engine knows only JSON, so a value is transcoded on its way into `body`, and
//! back on its way out of a merge. The writer schemas are stored with the topic, so neither needs
//! a registry. Transcoding goes from bytes to bytes with no tree in between: numbers stay exact,
//! and a damaged value can exhaust neither the stack nor the memory.

mod decode;
mod encode;
mod id;
mod types;

use std::collections::BTreeMap;

pub(crate) use id::{SCHEMA_ID_HEADER, SchemaId};
use types::{Type, Types};

use crate::error::{Error, Result};

/// How deeply a value may nest. Only a recursive schema gets near it.
const MAX_DEPTH: usize = 128;

/// Transcodes the values of one topic.
#[derive(Debug)]
pub(crate) struct Codec {
    types: Types,
    /// Newest first.
    writers: Vec<(SchemaId, Type)>,
    #[cfg(feature = "cluster")]
    stored: BTreeMap<String, String>,
}

impl Codec {
    /// Compiles a topic's stored writer schemas. `None` means that its values are not Avro.
    pub(crate) fn new(stored: &BTreeMap<String, String>) -> Result<Option<Self>> {
        if stored.is_empty() {
            return Ok(None);
        }
        let mut types = Types::default();
        let mut writers = Vec::new();
        for (id, text) in id::newest_first(stored)? {
            let root = types.compile(text).map_err(|e| e.at(format_args!("Avro schema {id}")))?;
            writers.push((id, root));
        }
        types.resolve();
        Ok(Some(Self {
            types,
            writers,
            #[cfg(feature = "cluster")]
            stored: stored.clone(),
        }))
    }

    /// What it was compiled from.
    #[cfg(feature = "cluster")]
    pub(crate) fn stored(&self) -> &BTreeMap<String, String> {
        &self.stored
    }

    /// Appends the value to `out` as JSON. Returns false, and leaves `out` as it was, unless the
    /// value names a stored schema and is exactly one datum of it.
    pub(crate) fn to_json(
        &self,
        value: &[u8],
        schema_id_header: Option<&[u8]>,
        out: &mut Vec<u8>,
    ) -> bool {
        let start = out.len();
        SchemaId::candidates(value, schema_id_header).any(|(id, datum)| {
            let writer = self.writers.iter().find(|(known, _)| *known == id);
            let done =
                writer.is_some_and(|(_, root)| decode::to_json(&self.types, root, datum, out));
            if !done {
                out.truncate(start);
            }
            done
        })
    }

    /// Appends the JSON to `out` as a framed datum of the newest schema that holds all of it.
    #[expect(clippy::wrong_self_convention, reason = "the inverse of `to_json`")]
    pub(crate) fn from_json(&self, json: &[u8], out: &mut Vec<u8>) -> Result<()> {
        let json = std::str::from_utf8(json).map_err(Error::invalid)?;
        let start = out.len();
        let mut refusal = None;
        for (id, root) in &self.writers {
            id.write(out);
            match encode::from_json(&self.types, root, json, out) {
                Ok(()) => return Ok(()),
                Err(error) => refusal.get_or_insert(error.at(format_args!("in schema {id}"))),
            };
            out.truncate(start);
        }
        Err(Error::sql(format!(
            "the merged value fits none of the topic's Avro schemas ({}); change the policy, or \
             register a schema that holds it and add it with `lithify kafka schemas`",
            refusal.map(|error| error.to_string()).unwrap_or_default()
        )))
    }

    /// The SQL column list of all fields of all versions, each with its newest type. It is empty
    /// when no schema is a record.
    pub(crate) fn columns(&self) -> Result<String> {
        Ok(self.types.columns(self.writers.iter().map(|(_, root)| root)))
    }
}

#[cfg(test)]
mod tests;
