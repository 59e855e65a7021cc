//! The encoding of every object but segments: one JSON object that opens with the format version
//! and closes with a checksum of all that precedes it.

use bytes::Bytes;
use object_store::path::Path;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::store::{Objects, Version};
use crate::{Error, ErrorKind, Result};

const FORMAT_VERSION: u64 = 1;

fn opening() -> String {
    format!("{{\"format_version\":{FORMAT_VERSION},")
}

fn closing(body: &[u8]) -> String {
    format!(",\"checksum\":\"{:016x}\"}}\n", xxh3_64(body))
}

/// Encodes a struct that has at least one field.
pub(super) fn encode(value: &impl Serialize) -> Result<Bytes> {
    let object = serde_json::to_vec(value).map_err(Error::invalid)?;
    let mut bytes = [opening().as_bytes(), &object[1..object.len() - 1]].concat();
    bytes.extend(closing(&bytes).into_bytes());
    Ok(bytes.into())
}

pub(super) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    #[derive(Deserialize)]
    struct Format {
        format_version: u64,
    }
    let (body, end) = bytes.split_at(bytes.len().saturating_sub(closing(&[]).len()));
    let damaged = |cause: String| {
        Error::corrupt(format!("the object is damaged ({cause}); restore it from a copy"))
    };
    if body.starts_with(opening().as_bytes()) && end == closing(body).as_bytes() {
        return serde_json::from_slice(bytes).map_err(|error| damaged(error.to_string()));
    }
    Err(match serde_json::from_slice(bytes) {
        Ok(Format { format_version }) if format_version > FORMAT_VERSION => Error::new(
            ErrorKind::Unsupported,
            format!(
                "format version {format_version} is newer than the version {FORMAT_VERSION} that \
                 this lithify reads; upgrade lithify"
            ),
        ),
        Ok(_) => damaged("it does not match its checksum".into()),
        Err(error) => damaged(error.to_string()),
    })
}

/// The document at `path` and the version to swap it against, if there is one.
pub(super) async fn read<T: DeserializeOwned>(
    objects: &Objects,
    path: &Path,
) -> Result<Option<(T, Version)>> {
    let Some((bytes, version)) = objects.read(path).await? else { return Ok(None) };
    Ok(Some((decode(&bytes).map_err(|error| error.at(objects.url(path)))?, version)))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn no_flipped_bit_or_cut_decodes() {
        let bytes = encode(&json!({"next_offset": 1234})).unwrap();
        assert_eq!(decode::<Value>(&bytes).unwrap()["next_offset"], 1234);
        for bit in 0..bytes.len() * 8 {
            let mut flipped = bytes.to_vec();
            flipped[bit / 8] ^= 1 << (bit % 8);
            assert!(decode::<Value>(&flipped).is_err(), "bit {bit}");
            assert!(decode::<Value>(&bytes[..bit / 8]).is_err());
        }
    }

    #[test]
    fn a_newer_format_is_refused_by_name() {
        let error = decode::<Value>(br#"{"anything": [], "format_version": 7}"#).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert!(error.to_string().contains("format version 7"));
    }
}
