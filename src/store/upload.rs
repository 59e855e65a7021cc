//! An object written piece by piece, which appears whole or not at all.

use std::collections::VecDeque;

use bytes::Bytes;
use object_store::path::Path;
use object_store::{MultipartUpload, ObjectStoreExt, PutMode, PutPayload};
use tokio::task::{JoinSet, spawn_blocking};

use super::local::Staged;
use super::objects::Backend;
use super::remote::{Remote, explain};
use super::{Objects, Request};
use crate::{Error, ErrorKind, Result};

/// Every part but the last has this size: S3 wants at least 5 MiB, and R2 wants them equal.
const PART_BYTES: usize = 8 << 20;
const CONCURRENT_PARTS: usize = 4;
/// What is gathered before a write to a local file.
const LOCAL_BYTES: usize = 1 << 20;

/// An upload in progress. Dropping it abandons the object; after an error, that is all it is good for.
pub(crate) struct Upload {
    objects: Objects,
    path: Path,
    buffer: VecDeque<Bytes>,
    buffered: usize,
    sink: Sink,
}

enum Sink {
    Unopened,
    File(Staged),
    Parts(Parts),
    Failed,
}

impl Upload {
    pub(super) fn new(objects: Objects, path: Path) -> Self {
        Self { objects, path, buffer: VecDeque::new(), buffered: 0, sink: Sink::Unopened }
    }

    /// Adds bytes to the object, and waits while too many are on their way.
    pub(crate) async fn write(&mut self, bytes: Bytes) -> Result<()> {
        self.objects.traffic().add_written(bytes.len());
        self.buffered += bytes.len();
        self.buffer.push_back(bytes);
        let remote = self.objects.is_remote();
        while self.buffered >= self.enough() {
            let piece = self.take(if remote { PART_BYTES } else { self.buffered });
            let sent = self.send(piece).await;
            self.objects.placed(&self.path, sent)?;
        }
        Ok(())
    }

    /// How many bytes are gathered before any are sent.
    fn enough(&self) -> usize {
        match (self.objects.is_remote(), &self.sink) {
            (false, _) => LOCAL_BYTES,
            // Parts take three round trips where a single request takes one.
            (true, Sink::Unopened) => 2 * PART_BYTES,
            (true, _) => PART_BYTES,
        }
    }

    /// Makes the object visible and durable.
    pub(crate) async fn finish(mut self) -> Result<()> {
        let finished = self.complete().await;
        self.objects.placed(&self.path, finished)
    }

    async fn complete(&mut self) -> Result<()> {
        let rest = self.take(self.buffered);
        let unopened = matches!(self.sink, Sink::Unopened);
        if unopened && let Backend::Remote(remote) = &self.objects.backend {
            return remote
                .write(Request::Put, &self.path, rest, PutMode::Overwrite)
                .await
                .map(drop);
        }
        if unopened || rest.content_length() > 0 {
            self.send(rest).await?;
        }
        match std::mem::replace(&mut self.sink, Sink::Failed) {
            Sink::File(staged) => spawn_blocking(|| staged.publish(&PutMode::Overwrite)).await?,
            Sink::Parts(parts) => parts.complete().await,
            Sink::Unopened | Sink::Failed => Err(broken()),
        }
    }

    /// Takes bytes off the front of the buffer, without copying them.
    fn take(&mut self, mut bytes: usize) -> PutPayload {
        self.buffered -= bytes;
        let mut pieces = Vec::new();
        while let Some(front) = self.buffer.pop_front_if(|front| front.len() <= bytes) {
            bytes -= front.len();
            pieces.push(front);
        }
        pieces.extend(self.buffer.front_mut().map(|front| front.split_to(bytes)));
        pieces.into_iter().filter(|piece| !piece.is_empty()).collect()
    }

    async fn send(&mut self, piece: PutPayload) -> Result<()> {
        // The sink stays `Failed` unless the whole piece is accepted, so no object can have a hole.
        let sink = match (std::mem::replace(&mut self.sink, Sink::Failed), &self.objects.backend) {
            (Sink::Unopened, Backend::Local(local)) => Sink::File(local.stage(&self.path).await?),
            (Sink::Unopened, Backend::Remote(remote)) => {
                Sink::Parts(Parts::open(remote.clone(), &self.path).await?)
            }
            (sink, _) => sink,
        };
        self.sink = match sink {
            Sink::File(mut staged) => {
                let write = move || piece.iter().try_for_each(|b| staged.write(b)).map(|()| staged);
                Sink::File(spawn_blocking(write).await??)
            }
            Sink::Parts(mut parts) => {
                parts.send(&self.path, piece).await?;
                Sink::Parts(parts)
            }
            Sink::Unopened | Sink::Failed => return Err(broken()),
        };
        Ok(())
    }
}

/// A multipart upload, which is aborted if it is dropped before it is complete.
struct Parts {
    remote: Remote,
    // The mutex is never locked. It makes the upload `Sync`, as callers' futures need.
    upload: Option<parking_lot::Mutex<Box<dyn MultipartUpload>>>,
    sending: JoinSet<Result<()>>,
}

impl Parts {
    async fn open(remote: Remote, path: &Path) -> Result<Self> {
        let upload =
            remote
                .request(Request::Put, path, |store, path| async move {
                    store.put_multipart(&path).await
                })
                .await?;
        Ok(Self { remote, upload: Some(upload.into()), sending: JoinSet::new() })
    }

    async fn send(&mut self, path: &Path, piece: PutPayload) -> Result<()> {
        self.drain_to(CONCURRENT_PARTS - 1).await?;
        let part = self.upload.as_mut().ok_or_else(broken)?.get_mut().put_part(piece);
        let (remote, path) = (self.remote.clone(), path.clone());
        self.sending.spawn(async move { remote.request(Request::Put, &path, |_, _| part).await });
        Ok(())
    }

    async fn drain_to(&mut self, parts: usize) -> Result<()> {
        while self.sending.len() > parts {
            self.sending.join_next().await.ok_or_else(broken)???;
        }
        Ok(())
    }

    async fn complete(mut self) -> Result<()> {
        self.drain_to(0).await?;
        self.remote.traffic.add_request(Request::Put);
        self.upload.as_mut().ok_or_else(broken)?.get_mut().complete().await.map_err(explain)?;
        self.upload = None;
        Ok(())
    }
}

impl Drop for Parts {
    fn drop(&mut self) {
        if let (Some(upload), Ok(runtime)) =
            (self.upload.take(), tokio::runtime::Handle::try_current())
        {
            // If this fails too, the bucket's lifecycle rule is what removes the parts.
            runtime.spawn(async move { upload.into_inner().abort().await });
        }
    }
}

fn broken() -> Error {
    Error::new(ErrorKind::Io, "an earlier write to this object failed")
}
