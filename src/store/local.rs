//! A directory as an object store, safe between processes and across a power cut.
//!
//! An object is written to a temporary file beside it, synced, and renamed into place, and then the
//! directory is synced. A swap compares and renames under a lock on a separate file, since a lock on
//! the object itself would stay with the inode that the rename replaces. The version is a hash of
//! the content, as on S3, so it survives a copy of the store.
//!
//! A writer also holds a lock on its temporary file. The kernel releases it when the writer dies,
//! which is how a sweep tells abandoned files from slow ones without asking a clock.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path as FilePath, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use object_store::PutMode;
use object_store::path::{Path, PathPart};

use super::objects::{Temporaries, lost_race, missing, too_short};
use super::{Listed, Random, Request, Traffic, Version};
use crate::{Error, ErrorKind, Result};

// Neither name is derived from the object's, which may already be as long as a file name can be.
const LOCK: &str = ".lock";
const TEMPORARY: &str = ".lithify-tmp-";

/// The lock is held for one comparison and one rename, so only a stopped process holds it this long.
const LOCK_PATIENCE: Duration = Duration::from_secs(20);

/// The most room that is made for a range before the file's size is known.
const EARLY_BYTES: u64 = 32 << 20;

#[derive(Clone)]
pub(super) struct Local {
    root: Arc<FilePath>,
    traffic: Arc<Traffic>,
}

impl Local {
    pub(super) fn new(root: PathBuf, traffic: Arc<Traffic>) -> Self {
        Self { root: root.into(), traffic }
    }

    /// Runs one request on a thread that may block, handing it the object's file name.
    async fn request<T: Send + 'static>(
        &self,
        kind: Request,
        path: &Path,
        work: impl FnOnce(&FilePath) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.traffic.add_request(kind);
        let file = self.root.join(path.as_ref());
        tokio::task::spawn_blocking(move || work(&file)).await?
    }

    pub(super) async fn read(&self, path: &Path) -> Result<(Bytes, Version)> {
        self.request(Request::Get, path, read).await
    }

    pub(super) async fn size(&self, path: &Path) -> Result<u64> {
        self.request(Request::Get, path, |file| Ok(open(file)?.1)).await
    }

    pub(super) async fn get_ranges(
        &self,
        path: &Path,
        ranges: &[Range<u64>],
    ) -> Result<Vec<Bytes>> {
        // Each of the many threads that may block would take fresh memory for a heap of its own.
        let room = |range: &Range<u64>| {
            Vec::with_capacity((range.end - range.start).min(EARLY_BYTES) as usize)
        };
        let reads: Vec<_> = ranges.iter().map(|range| (range.clone(), room(range))).collect();
        self.request(Request::Get, path, |file| {
            let (file, size) = open(file)?;
            reads.into_iter().map(|(range, room)| read_range(&file, size, range, room)).collect()
        })
        .await
    }

    pub(super) async fn write(
        &self,
        kind: Request,
        path: &Path,
        bytes: Bytes,
        mode: PutMode,
    ) -> Result<Version> {
        self.request(kind, path, move |file| {
            // A swap that has already lost is spared the sync.
            require(file, &mode)?;
            let mut staged = Staged::create(file)?;
            staged.write(&bytes)?;
            staged.publish(&mode)?;
            Ok(version_of(&bytes))
        })
        .await
    }

    pub(super) async fn stage(&self, path: &Path) -> Result<Staged> {
        self.request(Request::Put, path, Staged::create).await
    }

    pub(super) async fn delete(&self, path: &Path) -> Result<()> {
        self.request(Request::Delete, path, |file| fs::remove_file(file).map_err(absent)).await
    }

    pub(super) async fn list(&self, prefix: &Path) -> Result<Vec<Listed>> {
        let start = prefix.clone();
        let mut files = self.request(Request::List, prefix, |under| walk(under, start)).await?;
        files.retain(|file| !is_temporary(file) && file.path.filename() != Some(LOCK));
        Ok(files)
    }

    pub(super) async fn sweep(&self, dry_run: bool) -> Result<Temporaries> {
        self.request(Request::List, &Path::ROOT, move |root| {
            let mut found = Temporaries::default();
            for listed in walk(root, Path::ROOT)?.into_iter().filter(is_temporary) {
                let name = root.join(listed.path.as_ref());
                let Ok((file, _)) = open(&name) else { continue };
                if file.try_lock().is_err() {
                    found.in_flight += 1;
                } else if dry_run || fs::remove_file(&name).is_ok() {
                    found.abandoned.push(listed);
                }
            }
            Ok(found)
        })
        .await
    }
}

/// An object that is being written. Dropped before it is published, it leaves nothing behind.
pub(super) struct Staged {
    file: File,
    name: PathBuf,
    target: PathBuf,
    made_directory: bool,
}

impl Staged {
    fn create(target: &FilePath) -> Result<Self> {
        let directory = target.parent().unwrap_or(target);
        let made_directory = !directory.is_dir();
        if made_directory {
            fs::create_dir_all(directory)?;
        }
        loop {
            let name = directory.join(format!("{TEMPORARY}{}", Random::default().hex()));
            let file = File::create_new(&name)?;
            // A sweep can take the file between its creation and its lock.
            match file.try_lock() {
                Ok(()) if name.try_exists()? => {
                    return Ok(Self { file, name, target: target.into(), made_directory });
                }
                Ok(()) | Err(TryLockError::WouldBlock) => {}
                Err(TryLockError::Error(error)) => return Err(error.into()),
            }
        }
    }

    pub(super) fn write(&mut self, bytes: &[u8]) -> Result<()> {
        Ok(self.file.write_all(bytes)?)
    }

    pub(super) fn publish(self, mode: &PutMode) -> Result<()> {
        self.file.sync_all()?;
        let directory = self.target.parent().unwrap_or(&self.target);
        {
            let _lock = (*mode != PutMode::Overwrite).then(|| lock(directory)).transpose()?;
            require(&self.target, mode)?;
            fs::rename(&self.name, &self.target)?;
        }
        File::open(directory)?.sync_all()?;
        // The directory may be new too, even if it was another process that made it.
        if self.made_directory || *mode == PutMode::Create {
            for ancestor in directory.ancestors().skip(1) {
                // One that cannot be opened or synced lies above the store, and is not new.
                if File::open(ancestor).and_then(|ancestor| ancestor.sync_all()).is_err() {
                    break;
                }
            }
        }
        Ok(())
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        // It is gone if it was published, and a sweep gets it if this fails.
        let _ = fs::remove_file(&self.name);
    }
}

fn lock(directory: &FilePath) -> Result<File> {
    let name = directory.join(LOCK);
    let file = File::options().append(true).create(true).open(&name)?;
    let mut waited = Duration::ZERO;
    while waited < LOCK_PATIENCE {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::Error(error)) => return Err(error.into()),
            Err(TryLockError::WouldBlock) => {}
        }
        let pause = (waited / 4).clamp(Duration::from_micros(50), Duration::from_millis(50));
        std::thread::sleep(pause);
        waited += pause;
    }
    let holder = format!("a stopped process holds {}; resume or kill it", name.display());
    Err(Error::new(ErrorKind::Io, holder))
}

/// Fails unless the file is as a write in this mode expects it.
fn require(file: &FilePath, mode: &PutMode) -> Result<()> {
    let expected = match mode {
        PutMode::Overwrite => return Ok(()),
        PutMode::Create => None,
        PutMode::Update(version) => Some(version),
    };
    let found = match read(file) {
        Ok((_, version)) => Some(version),
        Err(error) if error.kind() == ErrorKind::NotFound => None,
        Err(error) => return Err(error),
    };
    if found.as_ref() == expected { Ok(()) } else { Err(lost_race()) }
}

fn version_of(bytes: &[u8]) -> Version {
    Version { e_tag: Some(format!("{:032x}", xxhash_rust::xxh3::xxh3_128(bytes))), version: None }
}

/// Only a regular file is an object. Opening a pipe would block.
fn open(name: &FilePath) -> Result<(File, u64)> {
    if !fs::metadata(name).map_err(absent)?.is_file() {
        return Err(missing());
    }
    let file = File::open(name).map_err(absent)?;
    let size = file.metadata()?.len();
    Ok((file, size))
}

fn read(name: &FilePath) -> Result<(Bytes, Version)> {
    let (file, size) = open(name)?;
    let bytes = read_range(&file, size, 0..size, Vec::new())?;
    let version = version_of(&bytes);
    Ok((bytes, version))
}

fn read_range(mut file: &File, size: u64, range: Range<u64>, mut bytes: Vec<u8>) -> Result<Bytes> {
    if !range.is_empty() && range.start >= size {
        return Err(too_short(range.start));
    }
    let length = range.end.min(size).saturating_sub(range.start);
    // Reading into spare capacity saves zeroing it first.
    bytes.try_reserve_exact(length as usize).map_err(io::Error::from)?;
    file.seek(SeekFrom::Start(range.start))?;
    file.take(length).read_to_end(&mut bytes)?;
    Ok(bytes.into())
}

fn absent(error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => missing(),
        _ => error.into(),
    }
}

fn is_temporary(file: &Listed) -> bool {
    file.path.filename().is_some_and(|name| name.starts_with(TEMPORARY))
}

/// The regular files under a directory. Whatever below it vanishes or cannot be read is passed
/// over, and so are links to directories, which could form a loop.
fn walk(directory: &FilePath, prefix: Path) -> Result<Vec<Listed>> {
    let mut files = Vec::new();
    let mut pending = match fs::read_dir(directory).map_err(absent) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(files),
        entries => vec![(entries?, prefix)],
    };
    while let Some((entries, prefix)) = pending.last_mut() {
        let Some(entry) = entries.next().transpose()? else {
            pending.pop();
            continue;
        };
        let name = entry.file_name();
        let exact = name.to_str().and_then(|name| PathPart::parse(name).ok());
        let path = prefix.clone().join(exact.unwrap_or_else(|| name.as_encoded_bytes().into()));
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            pending.extend(fs::read_dir(entry.path()).map(|entries| (entries, path)));
        } else if let Ok(metadata) = fs::metadata(entry.path())
            && metadata.is_file()
        {
            files.push(Listed { path, bytes: metadata.len() });
        }
    }
    Ok(files)
}
