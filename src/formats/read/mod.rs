//! Everything that `append` reads.
//!
//! ```text
//! source ──► frame ──► json | console | table ──► batch ──► Appender
//!    └─────► parquet ─────────────────────────────┘
//! ```
//!
//! One thread decompresses and cuts the input into chunks; the others parse them. Nothing is
//! committed until the last line of the last source has been accepted.

mod batch;
mod console;
mod detect;
mod findings;
mod frame;
mod json;
mod options;
mod parallel;
mod parquet;
mod select;
mod source;
mod table;
mod time;

use std::sync::atomic::Ordering;

use self::batch::{Parsed, Rules};
use self::detect::{Detected, Kind};
use self::findings::Findings;
use self::frame::Framing;
pub(crate) use self::options::ReadOptions;
use self::parallel::Ordered;
pub(crate) use self::source::Source;
use self::table::{Survey, Table, Types};
use super::infer::Inference;
use crate::log::{AppendOptions, Appended, Appender, OffsetMode, Topic};
use crate::sql::Schema;
use crate::{Error, Result};

/// Sources whose formats are known.
pub(crate) struct Input {
    sources: Vec<Detected>,
    rules: Rules,
}

pub(crate) struct Imported {
    pub appended: Appended,
    /// The schema that this append inferred and gave the topic.
    pub schema: Option<String>,
    pub warnings: Vec<String>,
}

impl Input {
    /// Tells what each source is, and refuses what its start shows to be wrong. None means stdin.
    pub async fn open(mut sources: Vec<Source>, options: ReadOptions) -> Result<Self> {
        let rules = Rules::new(options)?;
        match sources.iter().filter(|source| **source == Source::Stdin).count() {
            0 if sources.is_empty() => sources.push(Source::Stdin),
            0 | 1 => {}
            _ => return Err(Error::invalid("stdin can be read only once; give `-` once")),
        }
        let (opening, mut detected) = (rules.clone(), Vec::new());
        let open =
            move |source: Source| Detected::new(source.clone(), &opening).map_err(|e| e.at(source));
        let mut opened = Ordered::new(sources.into_iter().map(open), 1, Ok)?;
        while let Some(source) = opened.next().await? {
            detected.push(source);
        }
        Ok(Self { sources: detected, rules })
    }

    /// What each source was taken for.
    pub fn descriptions(&self) -> Vec<String> {
        self.sources.iter().map(|detected| detected.description.clone()).collect()
    }

    /// The size of the sources as they are stored, unless one is a pipe.
    pub fn bytes(&self) -> Option<u64> {
        self.sources.iter().map(|detected| detected.source.size()).sum()
    }

    /// How many partitions the first records of a dump name. Later ones may name more.
    pub fn partitions(&self) -> i32 {
        self.sources.iter().map(|detected| detected.partitions).max().unwrap_or(1)
    }

    /// Appends every record or none, and gives a topic that has no schema the inferred one.
    /// `progress` is told how many of [`Input::bytes`] are done.
    pub async fn append(
        mut self,
        topic: &Topic,
        options: AppendOptions,
        progress: impl FnMut(u64) + Send,
    ) -> Result<Imported> {
        let config = topic.config();
        let rules = Rules {
            infer: config.schema.is_none() && config.avro.is_empty(),
            partitions: options.partition.is_none().then(|| topic.partitions()),
            keep_offsets: options.offsets != OffsetMode::Assign,
            ..self.rules
        };
        let mut run = Run {
            schema: config.schema.as_deref().map(Schema::parse).transpose()?,
            appender: topic.appender(options),
            threads: topic.store().threads(),
            rules,
            types: Types::default(),
            findings: Findings::default(),
            warnings: Vec::new(),
            done: 0,
            progress,
        };
        let mut surveys = Vec::new();
        for source in &mut self.sources {
            surveys.push(run.survey(source).await.map_err(|error| error.at(&source.source))?);
        }
        for (mut source, survey) in self.sources.into_iter().zip(surveys) {
            run.read(&mut source, survey).await.map_err(|error| error.at(&source.source))?;
        }
        let Run { rules, appender, findings, mut warnings, .. } = run;
        findings.check_topics(&rules, true)?;
        warnings.extend(findings.warnings());
        let appended = appender.commit().await?;
        let mut schema = None;
        if rules.infer {
            // The records are in, so a failure here must not read as the append's.
            schema = adopt(topic, &findings.inference).await.unwrap_or_else(|error| {
                let way_out = "run `topic alter --schema infer`";
                warnings.push(format!("no schema was stored ({error}); {way_out}"));
                None
            });
        }
        if schema.is_some() {
            warnings.extend(findings.inference.warnings());
        }
        Ok(Imported { appended, schema, warnings })
    }
}

async fn adopt(topic: &Topic, inference: &Inference) -> Result<Option<String>> {
    let Some(schema) = inference.schema()? else { return Ok(None) };
    // Another append may have been first.
    let stored = topic.adopt_schema(&schema).await?.config().schema.clone();
    Ok(stored.filter(|stored| *stored == schema.to_string()))
}

/// An append under way.
struct Run<P> {
    rules: Rules,
    schema: Option<Schema>,
    appender: Appender,
    threads: usize,
    types: Types,
    findings: Findings,
    warnings: Vec<String>,
    /// Out of [`Input::bytes`].
    done: u64,
    progress: P,
}

impl<P: FnMut(u64) + Send> Run<P> {
    /// The first pass over a table. Each of its two passes counts as half of its bytes.
    async fn survey(&mut self, source: &mut Detected) -> Result<Option<Survey>> {
        let Kind::Table(layout) = source.kind.clone() else { return Ok(None) };
        let chunks = source.text(&self.rules, true)?.chunks(Framing::Rows(layout.delimiter));
        let (shared, options) = (layout.clone(), self.rules.options.clone());
        let mut parts =
            Ordered::new(chunks, self.threads, move |chunk| Survey::of(chunk, &shared, &options))?;
        let (mut survey, start) = (Survey::new(&layout), self.done);
        while let Some(part) = parts.next().await? {
            survey.merge(part);
            self.done = start + source.read.load(Ordering::Relaxed) / 2;
            (self.progress)(self.done);
        }
        self.types.add(&layout, &survey, &self.rules);
        Ok(Some(survey))
    }

    async fn read(&mut self, source: &mut Detected, survey: Option<Survey>) -> Result<()> {
        let mut rules = self.rules.clone();
        rules.options.date_order = source.date_order;
        let mut findings = Findings::default();
        let mut parts: Ordered<Parsed> = match (source.kind.clone(), survey) {
            (Kind::Json(framing, dump), _) => {
                let chunks = source.text(&rules, false)?.chunks(framing);
                Ordered::new(chunks, self.threads, move |chunk| json::parse(&chunk, dump, &rules))?
            }
            (Kind::Console(layout), _) => {
                let chunks = source.text(&rules, false)?.chunks(Framing::Lines);
                Ordered::new(chunks, self.threads, move |chunk| layout.parse(&chunk, &rules))?
            }
            (Kind::Table(layout), Some(survey)) => {
                let chunks = source.text(&rules, false)?.chunks(Framing::Rows(layout.delimiter));
                let table = Table::new(
                    layout,
                    &survey,
                    &self.types,
                    self.schema.as_ref().map(Schema::fields),
                    &rules,
                );
                findings.inference = table.inference();
                self.warnings.extend(
                    table.warnings.iter().map(|warning| format!("{}: {warning}", source.source)),
                );
                Ordered::new(chunks, self.threads, move |chunk| table.parse(chunk))?
            }
            (Kind::Parquet(footer), _) => {
                if !footer.is_dump {
                    (findings.inference, rules.infer) = (footer.inference(), false);
                }
                let batches = footer.batches(source.file()?)?;
                Ordered::new(batches, self.threads, move |(before, batch)| {
                    footer.parse(before, &batch, &rules)
                })?
            }
            (Kind::Empty | Kind::Table(_), _) => return Ok(()),
        };
        let (start, size) = (self.done, source.source.size().unwrap_or(0));
        while let Some(part) = parts.next().await? {
            findings.merge(part.findings);
            findings.check_topics(&self.rules, false)?;
            self.appender.write(part.records).await?;
            let read = source.read.load(Ordering::Relaxed);
            self.done = start
                + match &source.kind {
                    Kind::Table(_) => read / 2,
                    Kind::Parquet(footer) => {
                        (size as f64 * findings.records as f64 / footer.rows() as f64) as u64
                    }
                    _ => read,
                };
            (self.progress)(self.done);
        }
        source.check(&findings, &self.rules)?;
        if findings.records == 0 {
            // A header without rows says nothing about types.
            findings.inference = Inference::default();
        }
        self.findings.merge(findings);
        Ok(())
    }
}
