//! When a policy will next have work on a partition that nobody appends to.
//!
//! The policy is planned once with the clock at zero. A comparison with a constant instant is then
//! a timer: it flips for a record that long after the record's own instant, which HEAD bounds.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Expr, LogicalPlan, Operator, ident};
use parking_lot::Mutex;

use super::program::{Kind, MESSAGES, Program, Statement};
use crate::Result;
use crate::log::segment::Stats;
use crate::log::{Snapshot, Store, Topic};
use crate::sql::prune::{Facts, NANOS_PER_MILLI};
use crate::sql::view::View;
use crate::sql::{Source, Sources, messages_of, table_scans};

/// A segment whose records expire one by one is rewritten at most this often, or at a tenth of
/// the timer's duration if that is sooner.
const LONGEST_PAUSE: i64 = 5 * 60 * 1000;

const CACHED_POLICIES: usize = 1024;

struct Timetable {
    program: Program,
    timers: Vec<Timer>,
    /// Whether some statement reads the clock in a way that no timer describes.
    opaque: bool,
}

struct Timer {
    instant: Expr,
    duration: i64,
    /// What else a record must meet for the timer to matter.
    conditions: Vec<Expr>,
    waits_for_cursors: bool,
}

fn constant_instant(expr: &Expr) -> Option<i64> {
    let bounds = Facts(&View::default(), &Stats::default())
        .bounds(expr)
        .filter(|b| b.instant && matches!(expr, Expr::Literal(..)))?;
    Some((bounds.range?.0 / NANOS_PER_MILLI) as i64)
}

fn timers(statement: &Statement) -> Result<Vec<Timer>> {
    let mut timers = Vec::new();
    statement.plan.apply_with_subqueries(|node| {
        let found_before = timers.len();
        let mut conditions = Vec::new();
        node.apply_expressions(|expr| {
            let known = timers.len();
            expr.apply(|expr| {
                if let Expr::BinaryExpr(test) = expr
                    && matches!(
                        test.op,
                        Operator::Lt | Operator::LtEq | Operator::Gt | Operator::GtEq
                    )
                {
                    for (instant, limit) in [(&test.left, &test.right), (&test.right, &test.left)] {
                        timers.extend(constant_instant(limit).map(|limit| Timer {
                            instant: (**instant).clone(),
                            duration: limit.saturating_neg(),
                            conditions: Vec::new(),
                            waits_for_cursors: statement.mentions(&["cursors"])
                                || statement.purges(),
                        }));
                    }
                }
                Ok(TreeNodeRecursion::Continue)
            })?;
            conditions.extend(
                (timers.len() == known && messages_of(node).is_some()).then(|| expr.clone()),
            );
            Ok(TreeNodeRecursion::Continue)
        })?;
        if matches!(statement.kind, Kind::Delete) {
            timers[found_before..]
                .iter_mut()
                .for_each(|timer| timer.conditions = conditions.clone());
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(timers)
}

impl Timer {
    /// When it next matters for these records, given that a pass dealt with all up to `passed`.
    fn next(&self, view: &View, stats: &Stats, passed: i64, cursor_expiry: i64) -> Option<i64> {
        let facts = Facts(view, stats);
        facts.judge(&self.conditions).true_.then_some(())?;
        let (earliest, latest) =
            facts.bounds(&self.instant).or_else(|| facts.bounds(&ident("timestamp")))?.range?;
        let flips =
            |instant: i128| ((instant / NANOS_PER_MILLI) as i64).saturating_add(self.duration);
        let (first, last) = (flips(earliest), flips(latest));
        // The cursor that stood in these records at the last pass, and has not moved since.
        let holding = view.cursors.iter().filter(|cursor| {
            cursor.1 <= stats.first_offset || cursor.1 <= stats.last_offset && cursor.2 < passed
        });
        let released = holding
            .map(|cursor| cursor.2.saturating_add(cursor_expiry).saturating_add(1))
            .max()
            .filter(|_| self.waits_for_cursors);
        if last >= passed {
            let paused = passed.saturating_add(LONGEST_PAUSE.min(self.duration / 10));
            let held_whole =
                view.slowest_cursor().is_some_and(|cursor| cursor <= stats.first_offset);
            return Some(
                first
                    .max(paused.min(last))
                    .max(released.filter(|_| held_whole).unwrap_or(i64::MIN)),
            );
        }
        // Markers that outlived their time were held back.
        let moved = view.cursors.iter().any(|cursor| cursor.2 >= passed);
        released.or((self.waits_for_cursors && (stats.tombstones > 0 || moved)).then_some(last))
    }
}

impl Topic {
    fn timetable(&self) -> Result<Arc<Timetable>> {
        static CACHE: LazyLock<Mutex<HashMap<String, Arc<Timetable>>>> =
            LazyLock::new(Mutex::default);
        let config = self.config();
        let key =
            format!("{:?}", (&config.policy, &config.schema, config.partitions, self.settings()));
        if let Some(known) = CACHE.lock().get(&key) {
            return Ok(known.clone());
        }
        // The cache outlives this store, and these plans read no object.
        let nowhere = Store::new(Arc::new(object_store::memory::InMemory::new())).with_threads(1);
        let program = Program::new(&nowhere, config, self.settings(), 0)?;
        let mut timetable = Timetable { program, timers: Vec::new(), opaque: false };
        for statement in
            timetable.program.statements.iter().filter(|statement| statement.reads_the_clock())
        {
            let found = timers(statement)?;
            timetable.opaque |= found.is_empty()
                && !statement.mentions(&["ago"])
                && !table_scans(&statement.plan)?.is_empty();
            timetable.timers.extend(found);
        }
        let mut cache = CACHE.lock();
        if cache.len() >= CACHED_POLICIES {
            cache.clear();
        }
        Ok(cache.entry(key).or_insert(Arc::new(timetable)).clone())
    }

    /// Whether the policy has a keep or a merge.
    pub(crate) fn cleans(&self) -> Result<bool> {
        Ok(self
            .timetable()?
            .program
            .statements
            .iter()
            .any(|s| matches!(s.kind, Kind::Keep | Kind::Merge(_))))
    }

    pub(crate) fn merges(&self) -> Result<bool> {
        Ok(self.timetable()?.program.statements.iter().any(|s| matches!(s.kind, Kind::Merge(_))))
    }

    /// The earliest instant at which a statement that goes by time or size may have work. It reads
    /// no object, and errs towards too early.
    pub(crate) async fn next_due(&self, snapshot: &Snapshot) -> Result<Option<i64>> {
        let (timetable, settings, now) = (self.timetable()?, self.settings(), self.store().now());
        let view = View::of(snapshot, self.store().objects(), snapshot.live_cursors(now, settings));
        let passed = snapshot.last_pass_at().filter(|_| !snapshot.reconfigured());
        let next = |timer: &Timer| {
            view.parts
                .iter()
                .filter_map(|part| {
                    timer.next(
                        &view,
                        &part.stats,
                        passed.unwrap_or(i64::MIN),
                        settings.cursor_expiry(),
                    )
                })
                .min()
        };
        let mut due: Vec<_> = timetable.timers.iter().filter_map(next).collect();
        if timetable.opaque && !view.parts.is_empty() {
            due.push(passed.map_or(now, |passed| passed.saturating_add(12 * LONGEST_PAUSE)));
        }
        for statement in &timetable.program.statements {
            let by_size = statement.is_retention()
                && !statement.mentions(&["timestamp", "appended_at"])
                && !statement.reads_the_clock();
            if by_size && table_scans(&statement.plan)?.len() == 1 {
                let source = Source::new(self.store(), MESSAGES, vec![view.clone()]);
                let sources = Sources::one(MESSAGES, Arc::new(source));
                let plan =
                    timetable.program.engine.specialize(statement.plan.clone(), &sources).await?;
                due.extend((!matches!(plan, LogicalPlan::EmptyRelation(_))).then_some(now));
            }
        }
        Ok(due.into_iter().min())
    }
}
