//! What `topic describe` foretells: a partition's next pass, and when deleted values will be gone.
//!
//! Both assume that a maintainer is running and that nothing more is appended.

use std::fmt;

use chrono::{DateTime, SecondsFormat};
use serde::Serialize;

use super::schedule::Due;
use crate::Result;
use crate::log::{Partition, Snapshot, Topic};

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Outlook {
    pub dirty_ratio: f64,
    pub dirty_bytes: u64,
    /// The offsets below this are clean.
    pub clean_to: i64,
    pub last_pass_at: Option<i64>,
    pub next_pass: Option<Due>,
    pub erasure: Erasure,
    #[serde(skip)]
    now: i64,
    #[serde(skip)]
    paused: bool,
}

/// When every value that has been deleted or superseded so far will be in no object of the store.
#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct Erasure {
    /// `None` if nothing is waiting, or if a delay has no end.
    pub at: Option<i64>,
    /// The longest first.
    pub delays: Vec<Delay>,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Delay {
    pub cause: String,
    /// The grace period included. `None` until somebody acts.
    pub until: Option<i64>,
}

impl Topic {
    pub(crate) async fn outlook(&self, snapshot: &Snapshot) -> Result<Outlook> {
        let (next_pass, now) = (self.next_pass(snapshot).await?, self.store().now());
        let mut delays = self.delays_of_passes(snapshot, next_pass, now)?;
        delays.extend(self.delays_of_collection(snapshot));
        delays.sort_by_key(|delay| delay.until.map(std::cmp::Reverse));
        Ok(Outlook {
            dirty_ratio: snapshot.dirty_ratio(),
            dirty_bytes: snapshot.dirty_bytes(),
            clean_to: snapshot.dirty_from(),
            last_pass_at: snapshot.last_pass_at(),
            next_pass,
            erasure: Erasure { at: delays.first().and_then(|longest| longest.until), delays },
            now,
            paused: self.settings().paused(),
        })
    }

    /// What keeps a pass from removing the values that dirty records supersede.
    fn delays_of_passes(
        &self,
        snapshot: &Snapshot,
        next: Option<Due>,
        now: i64,
    ) -> Result<Vec<Delay>> {
        let settings = self.settings();
        let dirty = snapshot.segments_from(snapshot.dirty_from());
        let Some(newest) = dirty.iter().map(|segment| segment.max_appended_at).max() else {
            return Ok(Vec::new());
        };
        if self.config().policy.is_none() || !self.cleans()? {
            return Ok(Vec::new());
        }
        if settings.paused() {
            return Ok(vec![self.delay("compaction.paused", None)]);
        }
        let next = next.map(|due| due.at.max(now));
        let mut delays = vec![self.delay("the next pass", next)];
        // What the next pass is too early for may have to wait for the maximum lag.
        let dirt = self.dirt(snapshot, now)?;
        let visible = dirt.get(dirty.len() - 1).map_or(i64::MAX, |last| last.all_at);
        if visible > next.unwrap_or(now) {
            let overdue = settings.max_lag().and_then(|lag| newest.checked_add(lag));
            let last_pass = overdue.map(|at| at.max(visible)).filter(|&at| at < i64::MAX);
            if settings.integer("min.compaction.lag.ms") != Some(0) {
                delays.push(self.delay("min.compaction.lag.ms", last_pass));
            }
            if self.merges()? {
                let cursors = snapshot.live_cursors(now, settings).into_iter();
                let behind = cursors.filter(|&(_, offset, _)| offset < snapshot.next_offset());
                delays.extend(
                    behind.map(|(name, ..)| self.delay(format!("cursor {name}"), last_pass)),
                );
            }
        }
        Ok(delays)
    }

    /// What keeps the collector from deleting segments that are no longer live.
    fn delays_of_collection(&self, snapshot: &Snapshot) -> Vec<Delay> {
        let retired = snapshot.retired_until(self.settings());
        let retired =
            retired.map(|until| Delay { cause: "gc.grace.ms".into(), until: Some(until) });
        let checkpoints = snapshot.checkpoints().into_iter().map(|checkpoint| {
            let cause = match checkpoint.fork {
                Some(fork) => format!("fork {fork}"),
                None => format!("checkpoint {}", checkpoint.name),
            };
            self.delay(cause, checkpoint.released_at.or(checkpoint.expires_at))
        });
        let mut owners = snapshot.segments().iter().filter_map(|s| Partition::owner_of(&s.path));
        let borrows = owners.any(|(incarnation, _)| incarnation != self.config().incarnation);
        let source = borrows.then(|| self.delay("the topic that this one was forked from", None));
        retired.into_iter().chain(checkpoints).chain(source).collect()
    }

    /// A delay that lets go at `ends`, when the grace period begins.
    fn delay(&self, cause: impl Into<String>, ends: Option<i64>) -> Delay {
        let until = ends.and_then(|at| at.checked_add(self.settings().grace()));
        Delay { cause: cause.into(), until }
    }
}

impl Outlook {
    pub fn next_pass_text(&self) -> String {
        match self.next_pass {
            Some(Due { at, reason }) if at <= self.now => format!("due now, by {reason}"),
            Some(Due { at, reason }) => format!("{}, by {reason}", instant(at)),
            None if self.paused => "none while compaction.paused is set".into(),
            None => "none due".into(),
        }
    }
}

impl fmt::Display for Erasure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let causes: Vec<_> = self.delays.iter().map(|delay| delay.cause.as_str()).collect();
        match self.at {
            _ if causes.is_empty() => f.write_str("nothing is waiting"),
            Some(at) => {
                write!(f, "by the first gc after {}; waits for {}", instant(at), causes.join(", "))
            }
            None => write!(f, "no date; waits for {}", causes.join(", ")),
        }
    }
}

fn instant(millis: i64) -> String {
    let time = DateTime::from_timestamp_millis(millis);
    time.map_or_else(
        || millis.to_string(),
        |time| time.to_rfc3339_opts(SecondsFormat::AutoSi, true),
    )
}
