//! The interface to a store's objects, the same for a directory and for a bucket.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use object_store::path::Path;
use object_store::{ObjectStore, PutMode, UpdateVersion};
use url::Url;

use super::local::Local;
use super::remote::Remote;
use super::{Request, Traffic, Upload};
use crate::{Error, ErrorKind, Result};

/// What [`Objects::swap`] compares. S3 and Azure go by its ETag and GCS by its version.
pub(crate) type Version = UpdateVersion;

/// One entry of a listing. It has no modification time, so that nothing can come to rest on one.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Listed {
    pub(crate) path: Path,
    pub(crate) bytes: u64,
}

/// A store's objects. Paths count from the store's root, and errors name the object.
///
/// Every write is atomic, and durable once it has returned. A write that fails may still have been
/// applied, or be applied later.
#[derive(Clone)]
pub(crate) struct Objects {
    pub(super) backend: Backend,
    /// What goes in front of a path to make its URL, without a final slash.
    root: Arc<str>,
    traffic: Arc<Traffic>,
}

#[derive(Clone)]
pub(super) enum Backend {
    Local(Local),
    Remote(Remote),
}

impl Objects {
    pub(crate) fn new(store: Arc<dyn ObjectStore>) -> Self {
        Self::remote(store, "")
    }

    /// Opens a directory, or a `file://`, `s3://`, `gs://` or `az://` URL, without touching it.
    pub(crate) fn open(location: &str) -> Result<Self> {
        if location.is_empty() {
            return Err(Error::invalid("the store's location is empty; give a directory or a URL"));
        }
        if !location.contains("://") {
            return Self::local(location.as_ref());
        }
        // These messages leave the URL out: it may hold a secret.
        let url = Url::parse(location)
            .map_err(|cause| Error::invalid(format!("the store's URL is not valid: {cause}")))?;
        if url.password().is_some() || url.query().is_some() || url.fragment().is_some() {
            return Err(Error::invalid(
                "a store's URL cannot have a password, `?` or `#`; \
                 give credentials and options in environment variables",
            ));
        }
        match url.scheme() {
            "file" => Self::local(&url.to_file_path().map_err(|()| {
                Error::invalid("a file URL needs an absolute path, as in file:///var/lib/lithify")
            })?),
            #[cfg(feature = "cloud")]
            _ => Ok(Self::remote(super::cloud::connect(&url)?, location.trim_end_matches('/'))),
            #[cfg(not(feature = "cloud"))]
            scheme => Err(Error::new(
                ErrorKind::Unsupported,
                format!("{scheme}:// needs a build with the cargo feature `cloud`"),
            )),
        }
    }

    fn local(directory: &std::path::Path) -> Result<Self> {
        let directory = std::path::absolute(directory)?;
        let root = directory.to_string_lossy().trim_end_matches('/').into();
        let traffic = Arc::<Traffic>::default();
        Ok(Self { backend: Backend::Local(Local::new(directory, traffic.clone())), root, traffic })
    }

    fn remote(store: Arc<dyn ObjectStore>, root: &str) -> Self {
        let traffic = Arc::<Traffic>::default();
        let backend = Backend::Remote(Remote::new(store, traffic.clone()));
        Self { backend, root: root.into(), traffic }
    }

    /// A whole object and its version, or `None` if there is no such object.
    pub(crate) async fn read(&self, path: &Path) -> Result<Option<(Bytes, Version)>> {
        let found = match &self.backend {
            Backend::Local(local) => local.read(path).await,
            Backend::Remote(remote) => remote.read(path).await,
        };
        match found {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            found => {
                let (bytes, version) = self.placed(path, found)?;
                self.traffic.add_read(bytes.len());
                Ok(Some((bytes, version)))
            }
        }
    }

    /// An object's size in bytes.
    pub(crate) async fn size(&self, path: &Path) -> Result<u64> {
        let size = match &self.backend {
            Backend::Local(local) => local.size(path).await,
            Backend::Remote(remote) => remote.size(path).await,
        };
        self.placed(path, size)
    }

    /// Replaces the object if it is at `expected`, or creates it if that is `None` and it is absent.
    ///
    /// A lost race is [`ErrorKind::Conflict`]. Even that may mean "applied", since a client that
    /// retries can lose to its own first attempt. Only [`ErrorKind::Unsupported`], from the probe
    /// that precedes the first swap, says that nothing was sent.
    pub(crate) async fn swap(
        &self,
        path: &Path,
        bytes: Bytes,
        expected: Option<&Version>,
    ) -> Result<Version> {
        self.probe().await?;
        let mode = expected.cloned().map_or(PutMode::Create, PutMode::Update);
        let swapped = self.write(path, bytes, mode).await;
        if swapped.as_ref().is_err_and(|error| error.kind() == ErrorKind::Conflict) {
            self.traffic.add_conflict();
        }
        swapped
    }

    /// Writes an object whatever was there: for fresh names.
    pub(crate) async fn put(&self, path: &Path, bytes: Bytes) -> Result<()> {
        self.write(path, bytes, PutMode::Overwrite).await.map(drop)
    }

    pub(super) async fn write(&self, path: &Path, bytes: Bytes, mode: PutMode) -> Result<Version> {
        self.traffic.add_written(bytes.len());
        let kind = if mode == PutMode::Overwrite { Request::Put } else { Request::Swap };
        let written = match &self.backend {
            Backend::Local(local) => local.write(kind, path, bytes, mode).await,
            Backend::Remote(remote) => remote.write(kind, path, bytes.into(), mode).await,
        };
        self.placed(path, written)
    }

    /// Starts an object that is written piece by piece. Nothing is sent yet.
    pub(crate) fn upload(&self, path: &Path) -> Upload {
        Upload::new(self.clone(), path.clone())
    }

    /// These bytes, or fewer if the object ends among them. One that ends before them is
    /// [`ErrorKind::Corrupt`].
    pub(crate) async fn get_range(&self, path: &Path, range: Range<u64>) -> Result<Bytes> {
        Ok(self.get_ranges(path, &[range]).await?.pop().unwrap_or_default())
    }

    /// As [`Self::get_range`], in the order given. Near ranges share a request to a remote store.
    pub(crate) async fn get_ranges(
        &self,
        path: &Path,
        ranges: &[Range<u64>],
    ) -> Result<Vec<Bytes>> {
        let pieces = match &self.backend {
            _ if ranges.iter().any(|range| range.start > range.end) => {
                Err(Error::corrupt("a recorded byte range ends before it starts"))
            }
            Backend::Local(local) => local.get_ranges(path, ranges).await,
            Backend::Remote(remote) => remote.get_ranges(path, ranges).await,
        };
        let pieces = self.placed(path, pieces)?;
        self.traffic.add_read(pieces.iter().map(Bytes::len).sum());
        Ok(pieces)
    }

    /// Every object at any depth under `prefix`, by path. A name that cannot be a [`Path`] is
    /// listed under a stand-in that names no object.
    pub(crate) async fn list(&self, prefix: &Path) -> Result<Vec<Listed>> {
        let listed = match &self.backend {
            Backend::Local(local) => local.list(prefix).await,
            Backend::Remote(remote) => remote.list(prefix).await,
        };
        let mut listed = self.placed(prefix, listed)?;
        listed.sort();
        Ok(listed)
    }

    /// Deletes an object. One that is already gone is no error.
    pub(crate) async fn delete(&self, path: &Path) -> Result<()> {
        let deleted = match &self.backend {
            Backend::Local(local) => local.delete(path).await,
            Backend::Remote(remote) => remote.delete(path).await,
        };
        match deleted {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            deleted => self.placed(path, deleted),
        }
    }

    /// Removes the temporary files whose writers have died; a dry run only finds them.
    pub(crate) async fn clear_temporaries(&self, dry_run: bool) -> Result<Temporaries> {
        match &self.backend {
            Backend::Local(local) => self.placed(&Path::ROOT, local.sweep(dry_run).await),
            Backend::Remote(_) => Ok(Temporaries::default()),
        }
    }

    /// The absolute file name or the URL by which other programs find an object.
    pub(crate) fn url(&self, path: &Path) -> String {
        match (self.root.is_empty() && self.is_remote(), path.is_root()) {
            (true, true) => "the object store".to_owned(),
            (true, false) => path.to_string(),
            (false, true) => self.root.to_string(),
            (false, false) => format!("{}/{path}", self.root),
        }
    }

    /// Whether a request is slow enough that reading ahead pays.
    pub(crate) fn is_remote(&self) -> bool {
        matches!(self.backend, Backend::Remote(_))
    }

    /// The same objects with byte counters of their own, which also count towards this one's.
    pub(crate) fn metered(&self) -> Self {
        Self { traffic: Arc::new(Traffic::part_of(self.traffic.clone())), ..self.clone() }
    }

    pub(crate) fn bytes_read(&self) -> u64 {
        self.traffic.bytes_read()
    }

    pub(crate) fn bytes_written(&self) -> u64 {
        self.traffic.bytes_written()
    }

    pub(crate) fn traffic(&self) -> &Arc<Traffic> {
        &self.traffic
    }

    pub(super) fn placed<T>(&self, path: &Path, result: Result<T>) -> Result<T> {
        result.map_err(|error| error.at(self.url(path)))
    }
}

impl fmt::Debug for Objects {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Objects").field(&self.root).finish()
    }
}

/// The temporary files of a local store.
#[derive(Debug, Default)]
pub(crate) struct Temporaries {
    pub(crate) abandoned: Vec<Listed>,
    /// How many are still being written.
    pub(crate) in_flight: u64,
}

pub(super) fn missing() -> Error {
    Error::new(ErrorKind::NotFound, "there is no such object")
}

pub(super) fn lost_race() -> Error {
    Error::new(ErrorKind::Conflict, "another writer changed it first; try again")
}

pub(super) fn too_short(start: u64) -> Error {
    Error::corrupt(format!("it is damaged: it ends before byte {start}; restore it from a backup"))
}
