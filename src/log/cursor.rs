//! Cursors: named positions in HEAD. Merges and purges of deletion markers wait for the live ones.

use serde::Serialize;

use super::head::Cursor;
use super::position::Place;
use super::topic::validate_name;
use super::{Partition, Settings, Snapshot, Topic, each};
use crate::{Error, ErrorKind, Result};

/// Keeps HEAD small.
const MAX_CURSORS: usize = 256;

/// A cursor in one partition.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub(crate) struct CursorInfo {
    pub name: String,
    pub partition: i32,
    pub offset: i64,
    /// The offsets between it and the end.
    pub lag: i64,
    pub updated_at: i64,
    /// Whether it holds anything back. If not, it has expired.
    pub live: bool,
    /// Whether its reader must start again.
    pub refused: bool,
}

impl Snapshot {
    /// Every cursor by name, expired ones included.
    pub fn cursors(&self, now: i64, settings: &Settings) -> Vec<CursorInfo> {
        let info = |(name, cursor): (&String, &Cursor)| CursorInfo {
            name: name.clone(),
            partition: self.partition(),
            offset: cursor.place.offset,
            lag: self.next_offset() - cursor.place.offset,
            updated_at: cursor.updated_at,
            live: cursor.is_live(now, settings.cursor_expiry()),
            refused: self.head().contents.refusal(cursor.place).is_some(),
        };
        self.head().cursors.iter().map(info).collect()
    }
}

impl Topic {
    /// Puts a cursor at `offset` in one partition or in all, and returns warnings. An offset below
    /// the log start means the log start, and one past the end of a partition is refused.
    pub async fn set_cursor(
        &self,
        name: &str,
        offset: i64,
        partition: Option<i32>,
    ) -> Result<Vec<String>> {
        validate_name("cursor", name)?;
        let snapshots = self.snapshots_reaching(offset, partition).await?;
        let set = |snapshot: Snapshot| async move {
            let (index, contents) = (snapshot.partition(), &snapshot.head().contents);
            self.store_cursor(name, index, contents.place(offset)).await?;
            Ok(contents.warning(offset).map(|warning| format!("partition {index}: {warning}")))
        };
        Ok(each(snapshots.into_iter().map(set).collect()).await?.into_iter().flatten().collect())
    }

    /// Removes a cursor from every partition, or fails with [`ErrorKind::NotFound`].
    pub async fn delete_cursor(&self, name: &str) -> Result<()> {
        validate_name("cursor", name)?;
        let delete = |partition: Partition| async move {
            let mut found = false;
            loop {
                let mut revision = partition.open().await?;
                if revision.head.cursors.remove(name).is_none() {
                    return Ok(found);
                }
                found = true;
                if revision.commit().await? {
                    return Ok(found);
                }
            }
        };
        if each(self.select(None)?.into_iter().map(delete).collect()).await?.contains(&true) {
            return Ok(());
        }
        let topic = self.name();
        let message =
            format!("topic {topic} has no cursor {name}; see `lithify cursor list {topic}`");
        Err(Error::new(ErrorKind::NotFound, message))
    }

    /// Every cursor, by name and partition.
    pub(crate) async fn cursors(&self) -> Result<Vec<CursorInfo>> {
        let (snapshots, now) = (self.snapshots(None).await?, self.store().now());
        let mut cursors: Vec<_> =
            snapshots.iter().flat_map(|snapshot| snapshot.cursors(now, self.settings())).collect();
        cursors.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(cursors)
    }

    /// Stores a place with its own epoch, so one that was crossed meanwhile is refused later.
    pub(super) async fn store_cursor(
        &self,
        name: &str,
        partition: i32,
        place: Place,
    ) -> Result<()> {
        let partition = self.partition(partition)?;
        loop {
            let mut revision = partition.open().await?;
            let cursors = &mut revision.head.cursors;
            cursors.insert(name.into(), Cursor { place, updated_at: self.store().now() });
            if cursors.len() > MAX_CURSORS {
                let message = format!("a partition has at most {MAX_CURSORS} cursors; delete one");
                return Err(Error::invalid(message).at(revision.place()));
            }
            if revision.commit().await? {
                return Ok(());
            }
        }
    }

    /// Snapshots of one partition or of all, provided that `offset` is past the end of none.
    pub(super) async fn snapshots_reaching(
        &self,
        offset: i64,
        only: Option<i32>,
    ) -> Result<Vec<Snapshot>> {
        let snapshots = self.read_snapshots(only, None).await?;
        let Some(short) = snapshots.iter().find(|s| !(0..=s.next_offset()).contains(&offset))
        else {
            return Ok(snapshots);
        };
        Err(Error::invalid(format!(
            "topic {}, partition {}: offset {offset} is out of range; give 0 to {}{}",
            self.name(),
            short.partition(),
            short.next_offset(),
            if snapshots.len() > 1 { ", or choose a partition with --partition" } else { "" }
        )))
    }
}
