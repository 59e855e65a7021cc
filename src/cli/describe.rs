//! `topic describe`: the configuration, and a drawing of each partition along its offsets.
//!
//! ```text
//!   0 [=========......[=========#####[######## 4000
//!                ^ cursor billing at 1100
//! ```

use serde::Serialize;
use serde_json::json;

use super::failure::Outcome;
use super::table::{Kind, Table};
use super::{Context, output, topic, units};
use crate::log::{CheckpointInfo, CursorInfo, Settings, Snapshot, Topic};
use crate::maintain::Outlook;
use crate::words::counted;

const AXIS_CELLS: usize = 48;
const LEGEND: &str = "[ a segment starts   = clean   # dirty   . no segment";

#[derive(Serialize)]
struct Partition {
    partition: i32,
    earliest: i64,
    latest: i64,
    records: u64,
    bytes: u64,
    segments: usize,
    #[serde(flatten)]
    outlook: Outlook,
    cursors: Vec<CursorInfo>,
    checkpoints: Vec<CheckpointInfo>,
    #[serde(skip)]
    snapshot: Snapshot,
}

pub(super) async fn run(topic: &Topic, only: Option<i32>, context: &Context) -> Outcome {
    let snapshots = match only {
        Some(partition) => vec![topic.snapshot(partition).await?],
        None => topic.snapshots(None).await?,
    };
    let mut partitions = Vec::new();
    for snapshot in snapshots {
        partitions.push(Partition {
            partition: snapshot.partition(),
            earliest: snapshot.log_start(),
            latest: snapshot.next_offset(),
            records: snapshot.records(),
            bytes: snapshot.bytes(),
            segments: snapshot.segments().len(),
            outlook: topic.outlook(&snapshot).await?,
            cursors: snapshot.cursors(topic.store().now(), topic.settings()),
            checkpoints: snapshot.checkpoints(),
            snapshot,
        });
    }
    let (config, policy) = (topic.config(), topic::policy_name(topic));
    let functions =
        config.policy.as_ref().map(|policy| policy.functions().clone()).unwrap_or_default();
    if context.json {
        return output::emit_json(&json!({
            "name": topic.name(),
            "policy": policy,
            "policy_text": config.policy.as_ref().map(|policy| &policy.text),
            "functions": functions,
        "schema": config.schema,
            "settings": topic.settings(),
            "partitions": partitions,
        }));
    }
    let code = functions.iter().map(|(name, hash)| format!("\n        {name} from module {hash}"));
    output::print(format_args!(
        "topic   {}\npolicy  {}{}\nschema  {}\n\n",
        topic.name(),
        policy.unwrap_or("none: it keeps everything"),
        code.collect::<String>(),
        config.schema.as_deref().unwrap_or("none"),
    ))?;
    settings(topic.settings()).print()?;
    output::print(format_args!("\n{LEGEND}"))?;
    partitions.iter().try_for_each(|partition| output::print(partition.lines().join("\n")))
}

/// Each value as it was typed, and where it came from.
pub(super) fn settings(settings: &Settings) -> Table {
    let mut table = Table::new(["setting", "value", "source"].map(|name| (name, Kind::Text)));
    for (name, setting) in settings.iter() {
        table.push([name, setting.text.as_deref().unwrap_or("unset"), &setting.source.to_string()]);
    }
    table
}

impl Partition {
    fn lines(&self) -> Vec<String> {
        let Self { partition, earliest, latest, outlook, .. } = self;
        let start = match self.origin() {
            origin if origin == *earliest => format!("  {earliest} "),
            origin => format!("  {earliest} ... {origin} "),
        };
        let mut lines = vec![
            format!(
                "\npartition {partition}: {} in {}, {}, {:.0}% dirty",
                counted(self.records, "record"),
                counted(self.segments, "segment"),
                units::size(self.bytes),
                outlook.dirty_ratio * 100.0,
            ),
            format!("{start}{} {latest}", self.axis()),
        ];
        let marks = self.marks().into_iter();
        lines.extend(
            marks.map(|(at, mark)| format!("{}^ {mark}", " ".repeat(start.len() + self.cell(at)))),
        );
        lines.extend([
            format!("  last pass  {}", outlook.last_pass_at.map_or("never".into(), units::time)),
            format!("  next pass  {}", outlook.next_pass_text()),
            format!("  erasure    {}", outlook.erasure),
        ]);
        let holding =
            self.cursors.iter().filter(|cursor| cursor.live && !cursor.refused && cursor.lag > 0);
        lines.extend(holding.map(|CursorInfo { name, offset, .. }| {
            format!("  held back  cursor {name}: no merge, and no purge of a deletion, from offset {offset} on")
        }));
        lines
    }

    /// Where the axis starts: at the log start, unless a gap would then take most of it, as it does
    /// in a topic that was copied with its offsets.
    fn origin(&self) -> i64 {
        let first = self.snapshot.segments().first().map_or(self.earliest, |s| s.first_offset);
        if (first - self.earliest) / 3 > self.latest - first { first } else { self.earliest }
    }

    /// Where an offset falls on the axis. The latest is just past its end.
    fn cell(&self, offset: i64) -> usize {
        let origin = self.origin();
        let along = |offset: i64| u128::from(offset.clamp(origin, self.latest).abs_diff(origin));
        (along(offset) * AXIS_CELLS as u128 / along(self.latest).max(1)) as usize
    }

    fn axis(&self) -> String {
        let mut cells = ['.'; AXIS_CELLS];
        let clean_to = self.outlook.clean_to;
        for segment in self.snapshot.segments() {
            let from = self.cell(segment.first_offset);
            let to = self.cell(segment.last_offset + 1).max(from + 1);
            let dirty_from = if segment.last_offset < clean_to { to } else { self.cell(clean_to) };
            for (index, cell) in cells.iter_mut().enumerate().take(to).skip(from) {
                // A segment of one cell has no room to show where it starts.
                *cell = match index {
                    _ if index == from && to > from + 1 => '[',
                    _ if index < dirty_from => '=',
                    _ => '#',
                };
            }
        }
        cells.iter().collect()
    }

    /// The cursors and active checkpoints, by offset.
    fn marks(&self) -> Vec<(i64, String)> {
        let cursors = self.cursors.iter().map(|cursor| {
            let CursorInfo { name, offset, lag, .. } = cursor;
            (
                *offset,
                format!(
                    "cursor {name} at {offset}, {lag} behind, {}",
                    super::cursor::state(cursor)
                ),
            )
        });
        let active = self.checkpoints.iter().filter(|checkpoint| checkpoint.released_at.is_none());
        let checkpoints = active.filter_map(|CheckpointInfo { name, offsets, .. }| {
            offsets.get(&self.partition).map(|&at| (at, format!("checkpoint {name} at {at}")))
        });
        let mut marks: Vec<_> = cursors.chain(checkpoints).collect();
        marks.sort();
        marks
    }
}
