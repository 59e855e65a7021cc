//! One pass over a partition: apply the policy to a snapshot, write what changed, and commit.

mod combine;
#[cfg(feature = "cluster")]
mod remote;
mod report;
mod rewrite;
mod why;

use futures::future::OptionFuture;

pub use self::report::Report;
use crate::log::segment::Segment;
use crate::log::{Destination, Pass, Snapshot, Topic, TopicConfig};
use crate::policy::{Mode, Policy, Program};
use crate::sql::Engine;
use crate::sql::view::View;
use crate::{Error, ErrorKind, Result};

/// How often a pass starts again after losing to another writer.
const ATTEMPTS: usize = 8;

/// A program has the clock built in, and serves further partitions while that is this close.
const PROGRAM_LIFE_MS: i64 = 1000;

/// What [`Topic::compact`] works on.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct CompactOptions {
    /// One partition, rather than all.
    pub partition: Option<i32>,
    /// Only report what a pass would do. Nothing is written.
    pub dry_run: bool,
    /// Try this policy in place of the topic's. It needs `dry_run`.
    pub policy: Option<Policy>,
    /// Do nothing while `compaction.paused` is set.
    pub unless_paused: bool,
    /// The URL of a `lithify cluster scheduler`, whose executors then read and write the segments.
    /// It needs the cargo feature `cluster`, and a store from [`Store::open`](crate::Store::open).
    pub cluster: Option<String>,
}

/// The program of the last partition, with the configuration that it was planned under.
type Planned = Option<(Topic, Program)>;

impl Topic {
    /// Runs one pass of the topic's policy over each partition.
    ///
    /// A partition changes whole or not at all, and appends that arrive meanwhile are kept. Any
    /// number of processes may call this at once. If one partition fails, the others still get
    /// their pass, and the first error is returned. It is always safe to call again.
    pub async fn compact(&self, options: CompactOptions) -> Result<Report> {
        if options.policy.is_some() && !options.dry_run {
            return Err(Error::invalid(
                "another policy can only be tried in a dry run; `topic alter --policy` sets one",
            ));
        }
        let objects = self.store().objects().metered();
        let topic = self.with_store(&self.store().clone().with_objects(objects.clone()));
        let mut report = Report::new(self.name(), options.dry_run);
        let (mut planned, mut failures) = (None, Vec::new());
        for partition in options.partition.map_or(0..=self.partitions() - 1, |only| only..=only) {
            let mut attempts = 1..ATTEMPTS;
            loop {
                match topic.pass(partition, &options, &mut planned).await {
                    Ok(done) => report.add(done),
                    Err(error)
                        if error.kind() == ErrorKind::Conflict && attempts.next().is_some() =>
                    {
                        continue;
                    }
                    Err(error) => failures
                        .push(error.at(format!("topic {}, partition {partition}", self.name()))),
                }
                break;
            }
        }
        (report.bytes_read, report.bytes_written) = (objects.bytes_read(), objects.bytes_written());
        match failures.split_first() {
            None => Ok(report),
            Some((error, [])) if report.committed == 0 => Err(error.clone()),
            Some((error, others)) => {
                let (failed, committed) = (others.len() + 1, report.committed);
                Err(Error::new(
                    error.kind(),
                    format!(
                        "{error} (partitions that failed: {failed}; that were compacted: {committed})"
                    ),
                ))
            }
        }
    }

    async fn pass(
        &self,
        partition: i32,
        options: &CompactOptions,
        planned: &mut Planned,
    ) -> Result<Report> {
        let (topic, snapshot) = self.begin(partition).await?;
        if options.unless_paused && topic.settings().paused() {
            return Ok(Report::default());
        }
        let now = topic.store().now();
        planned.take_if(|(under, program)| {
            let same = under.config() == topic.config() && under.settings() == topic.settings();
            !same || !(0..PROGRAM_LIFE_MS).contains(&now.saturating_sub(program.now()))
        });
        let (_, program) = match planned {
            Some(planned) => planned,
            none => {
                let policy =
                    options.policy.as_ref().map(Policy::source).or(topic.config().policy.clone());
                let config = TopicConfig { policy, ..topic.config().clone() };
                let (store, setting) = (topic.store(), |name: &str| topic.settings().get(name));
                let engine =
                    Engine::new(store, now)?.on_cluster(options.cluster.as_deref(), store)?;
                none.insert((topic.clone(), Program::on(engine, store, &config, &setting)?))
            }
        };
        let mut before = topic.view(&snapshot, now);
        if options.policy.as_ref().is_some_and(|policy| {
            topic.config().policy.as_ref().is_none_or(|own| !own.is_same(&policy.source()))
        }) {
            // As setting it would.
            before.cleaned.clear();
        }
        #[cfg(feature = "cluster")]
        if !options.dry_run {
            program.upload_merges(&topic, &snapshot);
        }
        let applied = program.apply(before.clone(), Mode::Pass).await?;
        let mut report = Report::of(&before, &applied, options.dry_run).await?;
        if options.dry_run {
            return Ok(report);
        }
        let written = topic.rewrite(program, &snapshot, &applied.view).await?;
        let pass = Pass {
            now,
            read: snapshot.segments().iter().map(|segment| segment.path.clone()).collect(),
            log_start: applied.log_start,
            cleaned_to: applied.cleaned_to,
            crossed: applied.crossed,
            cursors_past: applied.cursors_past,
            ..rewrite::changes(&applied.view, written).await?
        };
        let untouched = snapshot
            .segments()
            .iter()
            .filter(|segment| pass.replaced.binary_search(&segment.path).is_err());
        report.bytes_after = untouched.chain(&pass.written).map(|segment| segment.bytes).sum();
        report.committed = topic.commit_pass(&snapshot, pass).await?.into();
        Ok(report)
    }

    #[cfg_attr(not(feature = "cluster"), expect(unused_variables))]
    async fn rewrite(
        &self,
        program: &Program,
        snapshot: &Snapshot,
        view: &View,
    ) -> Result<Vec<Segment>> {
        let destination = Destination::replacing(snapshot, self.settings(), view.bytes());
        let stretches = rewrite::stretches(view).await?;
        #[cfg(feature = "cluster")]
        if let Some(cluster) = program.engine.cluster() {
            let Some(what) = crate::sql::view::Runs::too_heavy(&[view]) else {
                return remote::write_on(cluster, self.store(), &destination, view, stretches)
                    .await;
            };
            tracing::warn!("the segments are written here, since a cluster cannot be sent {what}");
        }
        // The commit would otherwise wait for the probe's round trips.
        let objects = self.store().objects();
        let probe = OptionFuture::from((!stretches.is_empty()).then(|| objects.probe()));
        futures::join!(rewrite::write(self.store(), &destination, stretches), probe).0
    }

    fn view(&self, snapshot: &Snapshot, now: i64) -> View {
        View::of(snapshot, self.store().objects(), snapshot.live_cursors(now, self.settings()))
    }
}
