//! From a file or a pipe to UTF-8: undoes compression and text encodings, told by their first bytes.

use std::fmt;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_8, UTF_16BE, UTF_16LE};

use crate::{Error, ErrorKind, Result};

pub(super) type Reader = Box<dyn Read + Send + Sync>;

/// Containers that people try, with the way out of each.
const REFUSED: &[(&[u8], &str)] = &[
    (b"PK\x03\x04", "a zip archive or a spreadsheet; unzip it, or save the sheet as CSV"),
    (b"\xd0\xcf\x11\xe0", "a spreadsheet; save the sheet as CSV"),
    (b"BZh9", "compressed with bzip2; pipe it through bzcat"),
    (b"\xfd7zXZ", "compressed with xz; pipe it through xzcat"),
    (b"Obj\x01", "an Avro container file; convert it to JSON lines or Parquet"),
    (b"\xff\xfe\0\0", "UTF-32; save it as UTF-8"),
    (b"\0\0\xfe\xff", "UTF-32; save it as UTF-8"),
];

/// Where an input comes from.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Source {
    Stdin,
    File(PathBuf),
}

impl From<PathBuf> for Source {
    fn from(path: PathBuf) -> Self {
        if path.as_os_str() == "-" { Self::Stdin } else { Self::File(path) }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Stdin => f.write_str("stdin"),
            Self::File(path) => path.display().fmt(f),
        }
    }
}

/// The plain contents of a source.
pub(super) struct Contents {
    pub reader: Reader,
    pub is_parquet: bool,
    /// The compression and the encoding that were undone.
    pub wrappers: Vec<&'static str>,
}

impl Source {
    /// The size of a regular file. Anything else can be read only once.
    pub(super) fn size(&self) -> Option<u64> {
        let Self::File(path) = self else { return None };
        path.metadata().ok().filter(|file| file.is_file()).map(|file| file.len())
    }

    /// Whether the name ends in one of `extensions`, before that of any compression.
    pub(super) fn is_named(&self, extensions: &[&str]) -> bool {
        let name = self.to_string().to_lowercase();
        let mut suffixes = name.rsplit('.').skip_while(|s| ["gz", "zst", "zstd"].contains(s));
        name.contains('.') && suffixes.next().is_some_and(|suffix| extensions.contains(&suffix))
    }

    /// Opens the source. `read` counts the bytes taken from it, before decompression.
    pub(super) fn open(
        &self,
        encoding: Option<&'static Encoding>,
        read: &Arc<AtomicU64>,
    ) -> Result<Contents> {
        let raw: Reader = match self {
            Self::Stdin => Box::new(io::stdin()),
            Self::File(path) if path.is_dir() => {
                return Err(Error::invalid("is a directory; name the files in it, as in DIR/*"));
            }
            Self::File(path) => Box::new(File::open(path).map_err(|error| match error.kind() {
                io::ErrorKind::NotFound => Error::new(ErrorKind::NotFound, "no such file"),
                _ => error.into(),
            })?),
        };
        let mut wrappers = Vec::new();
        let (mut start, mut reader) = peek(Box::new(Counted(raw, read.clone())))?;
        if start.starts_with(b"\x1f\x8b") {
            wrappers.push("gzip");
            (start, reader) = peek(Box::new(flate2::read::MultiGzDecoder::new(reader)))?;
        } else if let [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] = *start {
            wrappers.push("zstd");
            (start, reader) = peek(Box::new(zstd::Decoder::new(reader)?))?;
        }
        if let Some((_, what)) = REFUSED.iter().find(|(magic, _)| start.starts_with(magic)) {
            return Err(Error::invalid(format!("is {what}")));
        }
        let is_parquet = matches!(*start, [b'P', b'A', b'R', b'1', 0x10..0x20, ..]);
        let (marked, mark) = Encoding::for_bom(&start).unzip();
        reader.read_exact(&mut [0; 3][..mark.unwrap_or(0)])?;
        let unmarked = match *start {
            [1..0x80, 0, 1..0x80, 0, ..] => UTF_16LE,
            [0, 1..0x80, 0, 1..0x80, 0, 1..0x80, ..] => UTF_16BE,
            _ => UTF_8,
        };
        let encoding = marked.or(encoding).unwrap_or(unmarked);
        if encoding != UTF_8 && !is_parquet {
            wrappers.push(encoding.name());
            let decoder = encoding.new_decoder_without_bom_handling();
            let input = BufReader::with_capacity(64 * 1024, reader);
            reader =
                Box::new(Transcoded { input, decoder, output: Cursor::default(), ended: false });
        }
        Ok(Contents { reader, is_parquet, wrappers })
    }
}

/// The first bytes of a reader, and a reader that still has them.
fn peek(mut reader: Reader) -> Result<(Vec<u8>, Reader)> {
    let mut start = Vec::new();
    reader.by_ref().take(8).read_to_end(&mut start).map_err(unreadable)?;
    Ok((start.clone(), Box::new(Cursor::new(start).chain(reader))))
}

/// Tells a damaged input, which no retry mends, from a failing disk.
pub(super) fn unreadable(error: io::Error) -> Error {
    match error.raw_os_error() {
        Some(_) => error.into(),
        None => Error::invalid(format!("the input is damaged or cut short: {error}")),
    }
}

struct Counted(Reader, Arc<AtomicU64>);

impl Read for Counted {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        self.1.fetch_add(count as u64, Ordering::Relaxed);
        Ok(count)
    }
}

/// Decodes strictly: a malformed sequence is an error, never a replacement character.
struct Transcoded {
    input: BufReader<Reader>,
    decoder: Decoder,
    output: Cursor<Vec<u8>>,
    ended: bool,
}

impl Read for Transcoded {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.output.fill_buf()?.is_empty() && !self.ended {
            let input = self.input.fill_buf()?;
            self.ended = input.is_empty();
            let mut output = vec![0; 3 * input.len() + 16];
            let (result, read, written) =
                self.decoder.decode_to_utf8_without_replacement(input, &mut output, self.ended);
            if let DecoderResult::Malformed(..) = result {
                return Err(io::Error::other(format!(
                    "it is not {}",
                    self.decoder.encoding().name()
                )));
            }
            self.input.consume(read);
            output.truncate(written);
            self.output = Cursor::new(output);
        }
        self.output.read(buffer)
    }
}
