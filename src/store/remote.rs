//! Requests to an [`ObjectStore`]: few, large, concurrent and bounded.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures::TryStreamExt;
use futures::future::try_join_all;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt, PutMode, PutPayload};
use tokio::sync::{OnceCell, Semaphore};
use tokio::task::JoinSet;

use super::objects::{lost_race, missing, too_short};
use super::redact::redact;
use super::{Listed, Request, Traffic, Version};
use crate::{Error, ErrorKind, Result};

const CONCURRENT_REQUESTS: usize = 64;
/// Reading a gap of this size takes less time than another request.
const GAP_BYTES: u64 = 1 << 20;
/// Ranges are not joined past this size, so that a long read uses several connections.
const SPAN_BYTES: u64 = 16 << 20;

#[derive(Clone)]
pub(super) struct Remote {
    store: Arc<dyn ObjectStore>,
    pub(super) traffic: Arc<Traffic>,
    permits: Arc<Semaphore>,
    pub(super) probed: Arc<OnceCell<()>>,
}

impl Remote {
    pub(super) fn new(store: Arc<dyn ObjectStore>, traffic: Arc<Traffic>) -> Self {
        let permits = Arc::new(Semaphore::new(CONCURRENT_REQUESTS));
        Self { store, traffic, permits, probed: Arc::default() }
    }

    /// Runs one request as a task of its own, which is cancelled with its caller. A caller that
    /// reads ahead and then looks away would otherwise sit on a permit, and let the request time out.
    pub(super) async fn request<T, F>(
        &self,
        kind: Request,
        path: &Path,
        send: impl FnOnce(Arc<dyn ObjectStore>, Path) -> F,
    ) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = object_store::Result<T>> + Send + 'static,
    {
        self.traffic.add_request(kind);
        let (permits, response) = (self.permits.clone(), send(self.store.clone(), path.clone()));
        let mut task = JoinSet::new();
        task.spawn(async move {
            let _permit = permits.acquire().await;
            response.await
        });
        let ended = task.join_next().await;
        ended
            .ok_or_else(|| Error::new(ErrorKind::Io, "the request was cancelled"))??
            .map_err(explain)
    }

    pub(super) async fn read(&self, path: &Path) -> Result<(Bytes, Version)> {
        self.request(Request::Get, path, |store, path| async move {
            let found = store.get(&path).await?;
            let (e_tag, version) = (found.meta.e_tag.clone(), found.meta.version.clone());
            Ok((found.bytes().await?, Version { e_tag, version }))
        })
        .await
    }

    pub(super) async fn size(&self, path: &Path) -> Result<u64> {
        self.request(
            Request::Get,
            path,
            |store, path| async move { Ok(store.head(&path).await?.size) },
        )
        .await
    }

    pub(super) async fn get_ranges(
        &self,
        path: &Path,
        ranges: &[Range<u64>],
    ) -> Result<Vec<Bytes>> {
        let spans = coalesce(ranges);
        let fetched = try_join_all(spans.iter().map(|span| self.get_span(path, span))).await?;
        let cut = |range: &Range<u64>| {
            if range.is_empty() {
                return Ok(Bytes::new());
            }
            let index = spans.partition_point(|span| span.end < range.end);
            let (base, bytes) = (spans[index].start, &fetched[index]);
            let (start, end) = ((range.start - base) as usize, (range.end - base) as usize);
            if start >= bytes.len() {
                return Err(too_short(range.start));
            }
            Ok(bytes.slice(start..end.min(bytes.len())))
        };
        ranges.iter().map(cut).collect()
    }

    async fn get_span(&self, path: &Path, span: &Range<u64>) -> Result<Bytes> {
        let range = span.clone();
        let get = |store: Arc<dyn ObjectStore>, path: Path| async move {
            store.get_range(&path, range).await
        };
        match self.request(Request::Get, path, get).await {
            // Every store has its own error for a range that starts past the end.
            Err(error) if error.kind() == ErrorKind::Io => match self.size(path).await {
                Ok(size) if size <= span.start => Err(too_short(span.start)),
                _ => Err(error),
            },
            got => got,
        }
    }

    pub(super) async fn write(
        &self,
        kind: Request,
        path: &Path,
        payload: PutPayload,
        mode: PutMode,
    ) -> Result<Version> {
        self.request(kind, path, |store, path| async move {
            Ok(store.put_opts(&path, payload, mode.into()).await?.into())
        })
        .await
    }

    pub(super) async fn list(&self, prefix: &Path) -> Result<Vec<Listed>> {
        self.request(Request::List, prefix, |store, prefix| async move {
            let entries = store.list(Some(&prefix));
            entries
                .map_ok(|meta| Listed { path: meta.location, bytes: meta.size })
                .try_collect()
                .await
        })
        .await
    }

    pub(super) async fn delete(&self, path: &Path) -> Result<()> {
        self.request(Request::Delete, path, |store, path| async move { store.delete(&path).await })
            .await
    }
}

/// Disjoint spans in ascending order, such that each range that is not empty lies within one.
fn coalesce(ranges: &[Range<u64>]) -> Vec<Range<u64>> {
    let mut sorted: Vec<_> = ranges.iter().filter(|range| !range.is_empty()).cloned().collect();
    sorted.sort_by_key(|range| range.start);
    sorted.dedup_by(|next, span| {
        let joins = next.start < span.end
            || (next.start - span.end <= GAP_BYTES && next.end - span.start <= SPAN_BYTES);
        if joins {
            span.end = span.end.max(next.end);
        }
        joins
    });
    sorted
}

pub(super) fn explain(error: object_store::Error) -> Error {
    use object_store::Error::*;
    let text = error.to_string();
    let with = |kind, advice| Error::new(kind, format!("{}{advice}", redact(&text)));
    match error {
        _ if text.contains("NoSuchBucket") || text.contains("ContainerNotFound") => {
            Error::invalid("the bucket does not exist; check its name, or create it first")
        }
        NotFound { .. } => missing(),
        // S3 answers 409 to one of two racing writes, which surfaces as `AlreadyExists`.
        AlreadyExists { .. } | Precondition { .. } => lost_race(),
        NotImplemented { .. } | NotSupported { .. } => with(ErrorKind::Unsupported, ""),
        PermissionDenied { .. } | Unauthenticated { .. } => {
            with(ErrorKind::Io, "; check the credentials in the environment, and what they allow")
        }
        _ => with(ErrorKind::Io, ""),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn near_ranges_share_a_request_and_far_or_long_ones_do_not() {
        const M: u64 = 1 << 20;
        assert_eq!(coalesce(&[90..100, 0..10, 5..7, 3 * M..4 * M, 7..7]), [0..100, 3 * M..4 * M]);
        assert_eq!(coalesce(&[0..9 * M, 9 * M..18 * M]), [0..9 * M, 9 * M..18 * M]);
    }
}
