//! What a pass would do to each record of one key, and which statement decides it.

use std::fmt;

use datafusion::arrow::array::AsArray;
use serde::Serialize;

use crate::Result;
use crate::log::Topic;
use crate::log::segment::Column;
use crate::policy::{Mode, Program, Shown, Step};
use crate::sql::view::{View, scatter};

#[derive(Debug, Serialize)]
pub(crate) struct Fate {
    partition: i32,
    #[serde(flatten)]
    record: Shown,
    fate: &'static str,
    /// The statement that decides, or the last keep or merge that let the record through.
    statement: Option<usize>,
    line: Option<u64>,
    reason: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    becomes: Option<Shown>,
}

impl Fate {
    fn decide(&mut self, fate: &'static str, step: &Step, reason: &str) {
        let statement = &step.statement;
        (self.fate, self.statement, self.line) =
            (fate, Some(statement.number), Some(statement.line));
        self.reason = format!(
            "{reason} statement {}, the {} on line {}",
            statement.number,
            statement.kind(),
            statement.line
        );
    }
}

impl fmt::Display for Fate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "partition {}, {}\n  {}: {}",
            self.partition, self.record, self.fate, self.reason
        )?;
        self.becomes.iter().try_for_each(|record| write!(f, "\n  becomes {}", record.value()))
    }
}

async fn offsets_of(view: &View, key: &[u8]) -> Result<Vec<i64>> {
    let mut offsets = Vec::new();
    for (_, run) in view.runs(|part| part.records > 0).await? {
        let keys = run.read(&[Column::Key], &run.live).await?;
        let matches =
            keys.column(0).as_binary_view().iter().map(|other| other == Some(key)).collect();
        offsets.extend(run.offsets_of(&scatter(&run.live, 0, &matches)).await?);
    }
    Ok(offsets)
}

impl Topic {
    pub(crate) async fn why(&self, key: &[u8]) -> Result<Vec<Fate>> {
        let now = self.store().now();
        let program = Program::new(self.store(), self.config(), self.settings(), now)?;
        let mut all = Vec::new();
        for snapshot in self.snapshots(None).await? {
            let (view, partition) = (self.view(&snapshot, now), snapshot.partition());
            let mut offsets = offsets_of(&view, key).await?;
            if offsets.is_empty() {
                continue;
            }
            let undecided = |record| Fate {
                partition,
                record,
                fate: "kept",
                statement: None,
                line: None,
                reason: "no statement removes it".into(),
                becomes: None,
            };
            let mut fates: Vec<_> =
                Shown::all(&view.records_at(&offsets).await?).into_iter().map(undecided).collect();
            let applied = program
                .apply(view, Mode::Pass)
                .await
                .map_err(|error| error.at(format!("partition {partition}")))?;
            for step in &applied.steps {
                let kind = step.statement.kind();
                if kind == "insert" {
                    offsets = offsets
                        .into_iter()
                        .chain(offsets_of(&step.view, key).await?)
                        .collect::<std::collections::BTreeSet<_>>()
                        .into_iter()
                        .collect();
                }
                let after = Shown::all(&step.view.records_at(&offsets).await?);
                for record in after
                    .iter()
                    .filter(|record| {
                        fates.last().is_some_and(|last| record.offset > last.record.offset)
                    })
                    .cloned()
                    .collect::<Vec<_>>()
                {
                    fates.push_mut(undecided(record)).decide("inserted", step, "by");
                }
                for fate in
                    fates.iter_mut().filter(|fate| !matches!(fate.fate, "dropped" | "merged"))
                {
                    let offset = fate.record.offset;
                    match after
                        .binary_search_by_key(&offset, |record| record.offset)
                        .map(|at| &after[at])
                    {
                        Err(_) => fate.decide(
                            if kind == "merge" { "merged" } else { "dropped" },
                            step,
                            "removed by",
                        ),
                        Ok(record) if record != fate.becomes.as_ref().unwrap_or(&fate.record) => {
                            fate.becomes = Some(record.clone());
                            fate.decide("changed", step, "rewritten by");
                        }
                        Ok(_) if fate.fate != "kept" => {}
                        Ok(_) if step.set_aside.binary_search(&offset).is_ok() => {
                            fate.decide("set aside", step, "its value does not decode for")
                        }
                        Ok(_) if offset >= step.end => fate.decide(
                            "kept",
                            step,
                            "min.compaction.lag.ms or a cursor hides it from",
                        ),
                        Ok(_) if matches!(kind, "keep" | "merge") => {
                            fate.decide("kept", step, "returned by")
                        }
                        Ok(_) => {}
                    }
                }
            }
            for fate in
                fates.iter_mut().filter(|fate| fate.fate == "kept" && fate.record.value.is_none())
            {
                if let Some((name, ..)) =
                    applied.view.cursors.iter().find(|cursor| cursor.1 <= fate.record.offset)
                {
                    fate.reason +=
                        &format!("; the tombstone cannot go before cursor {name} has read it");
                }
            }
            all.extend(fates);
        }
        Ok(all)
    }
}
