//! The law check. Passes run at times that nobody chooses, so for any logs A and B:
//!
//! 1. `pass(pass(A)) = pass(A)`, and
//! 2. `state(pass(A) ++ B) = state(A ++ B)`.
//!
//! Both are tried on seeded logs and on a sample of the topic, and a failure is shrunk.

mod determinism;
mod generate;
mod laws;
mod shown;

use std::collections::BTreeSet;
use std::fmt;

use datafusion::sql::sqlparser::ast::Statement as Sql;
use serde::Serialize;
use serde_json::Value;

use self::generate::{Generator, Sample};
use self::laws::{Case, Law, Trial};
pub(crate) use self::shown::Shown;
use super::program::{self, Program};
use super::{Policy, TopicOptions};
use crate::log::segment::Column;
use crate::log::{Settings, Store, Topic, TopicConfig};
use crate::sql::Engine;
use crate::sql::body::Body;
use crate::sql::view::View;
use crate::{Error, Result};

const SAMPLE_RECORDS: usize = 200;

#[derive(Debug, Default, Serialize)]
pub(crate) struct Verdict {
    pub ok: bool,
    policy: String,
    /// The kind of each statement.
    statements: Vec<&'static str>,
    /// How many logs the laws were tried on.
    logs: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    law: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    counterexample: Option<Counterexample>,
    pub warnings: Vec<String>,
}

#[derive(Debug, Default, Serialize)]
struct Counterexample {
    explanation: String,
    /// A, and then B.
    log: Vec<Shown>,
    /// How many of the records are A.
    pass_after: usize,
    expected: Vec<Value>,
    actual: Vec<Value>,
    #[serde(skip)]
    captions: [&'static str; 2],
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { policy, statements, logs, .. } = self;
        match self.law.zip(self.counterexample.as_ref()) {
            None => write!(
                f,
                "policy {policy} ({}) holds to both laws on {logs} logs",
                statements.join(", ")
            )?,
            Some((law, example)) => {
                write!(f, "policy {policy} breaks the law {law}: {}", example.explanation)?;
                for (index, record) in example.log.iter().enumerate() {
                    let caption =
                        [(0, "\nthe log:"), (example.pass_after, "\nthen, after a pass:")];
                    write!(
                        f,
                        "{}\n  {record}",
                        caption.iter().find(|(at, _)| *at == index).map_or("", |(_, text)| text)
                    )?;
                }
                for (caption, rows) in example
                    .captions
                    .iter()
                    .zip([&example.expected, &example.actual])
                    .filter(|(c, _)| !c.is_empty())
                {
                    write!(f, "\n{caption}:{}", if rows.is_empty() { " nothing" } else { "" })?;
                    rows.iter().try_for_each(|row| write!(f, "\n  {row}"))?;
                }
            }
        }
        self.warnings.iter().try_for_each(|warning| write!(f, "\nwarning: {warning}"))
    }
}

impl Store {
    /// Checks a policy as it would be on `topic`, or on a new one, with that schema and settings.
    pub(crate) async fn check_policy(
        &self,
        policy: &Policy,
        topic: Option<&Topic>,
        schema: Option<&str>,
        set: &[(String, String)],
    ) -> Result<Verdict> {
        let (schema, policy, set) = (schema.map(Into::into), Some(policy.clone()), set.to_vec());
        let options = TopicOptions { schema, policy, set, ..TopicOptions::default() }.resolved()?;
        let before = topic
            .map_or(TopicConfig { partitions: 1, ..TopicConfig::default() }, |topic| {
                topic.config().clone()
            });
        let mut config = before.clone();
        options.apply(&mut config);
        let mut warnings = options.vet_settings(&before, &config)?;
        let defaults = self.defaults().await?;
        if topic.is_none() {
            for (name, value) in
                stand_ins(&config, &Settings::resolve(&config.settings, &defaults))?
            {
                warnings.push(format!("{name} is not set, so it was checked as {value}"));
                config.settings.insert(name, value);
            }
        }
        let mut verdict =
            self.check(&config, &Settings::resolve(&config.settings, &defaults), topic).await?;
        verdict.warnings.splice(..0, warnings);
        Ok(verdict)
    }

    pub(super) async fn check(
        &self,
        config: &TopicConfig,
        settings: &Settings,
        topic: Option<&Topic>,
    ) -> Result<Verdict> {
        // The logs are JSON, whatever the topic stores.
        let config = TopicConfig { avro: Default::default(), ..config.clone() };
        let store = self.clone().with_threads(1);
        let program =
            Program::for_state(Engine::new(&store, self.now())?, &store, &config, settings)?;
        let policy = config.policy.as_ref().map(|policy| policy.name.clone()).unwrap_or_default();
        let statements = program.statements.iter().map(|statement| statement.kind()).collect();
        let mut verdict = Verdict { policy, statements, ..Verdict::default() };
        if let Some(explanation) = determinism::objection(&program)? {
            verdict.law = Some("determinism");
            verdict.counterexample =
                Some(Counterexample { explanation, ..Counterexample::default() });
            return Ok(verdict);
        }
        let trial = Trial::new(&program, &config)?;
        let generator = Generator::new(&program, &config, settings)?;
        let mut cases = generator.cases();
        if let Some(topic) = topic {
            let sample = sample(topic).await?;
            cases.extend(
                [3, 2]
                    .map(|share| Case { split: sample.len() / share, log: sample.clone() })
                    .into_iter()
                    .filter(|case| case.split > 0),
            );
        }
        let (mut dropped, mut failure) = (BTreeSet::new(), None);
        for case in cases {
            match trial.broken_law(&case, &mut dropped).await {
                Ok(None) => verdict.logs += 1,
                Ok(Some(law)) => {
                    return trial
                        .shrink(law, case)
                        .await
                        .map(|example| verdict.broken(law, example));
                }
                Err(error) => failure = failure.or(Some(error)),
            }
        }
        if config.policy.iter().any(|policy| !policy.functions().is_empty()) {
            let advice = "If the functions need values of a format of their own, give some in lines of `-- example: VALUE`";
            failure = failure.map(|error| Error::new(error.kind(), format!("{error}\n{advice}")));
        }
        match failure {
            Some(error) if verdict.logs == 0 => return Err(error),
            Some(error) => verdict
                .warnings
                .push(format!("a pass failed on one of the logs that were tried: {error}")),
            None => {}
        }
        if trial.outlives_tombstone(&generator.record()).await {
            verdict.warnings.push(
                "a key stays in the state after its tombstone, so a tombstone deletes nothing"
                    .into(),
            );
        }
        if !dropped.is_empty() {
            let names =
                dropped.iter().map(|name| format!("{name:?}")).collect::<Vec<_>>().join(", ");
            verdict.warnings.push(format!("a merge drops the fields {names}; json_set(document(body), …) keeps those that it does not set"));
        }
        Ok(Verdict { ok: true, ..verdict })
    }
}

impl Verdict {
    fn broken(self, law: Law, example: Counterexample) -> Self {
        Self { law: Some(law.name()), counterexample: Some(example), ..self }
    }
}

/// Values for the unset settings that the policy's `ASSERT`s are about.
fn stand_ins(config: &TopicConfig, settings: &Settings) -> Result<Vec<(String, String)>> {
    let asserts = program::parse(config, &|_| None)?
        .into_iter()
        .filter(|parsed| matches!(parsed.statement, Sql::Assert { .. }));
    let unset: BTreeSet<_> = asserts
        .flat_map(|parsed| parsed.settings)
        .filter(|name| settings.get(name).is_none())
        .collect();
    let stand_in = |name: String| match name.rsplit_once('.')? {
        (field, "field") => Some((name.clone(), field.replace('.', "_"))),
        (_, "ms") => Some((name, "1h".into())),
        _ => None,
    };
    Ok(unset.into_iter().filter_map(stand_in).collect())
}

/// The first records of the first partition that has any.
async fn sample(topic: &Topic) -> Result<Vec<Sample>> {
    let body = Body::of(topic.name(), topic.config())?;
    let mut sample = Vec::new();
    for partition in 0..topic.partitions() {
        let view = View::of(&topic.snapshot(partition).await?, topic.store().objects(), Vec::new());
        for part in view.parts.iter().take(SAMPLE_RECORDS / 10) {
            let Some(run) = part.runs().await?.first().filter(|_| sample.len() < SAMPLE_RECORDS)
            else {
                break;
            };
            let rows =
                (0..run.stats.rows()).map(|row| sample.len() + row < SAMPLE_RECORDS).collect();
            sample.extend(Sample::all(&run.read(&Column::ALL, &rows).await?, &body)?);
        }
        if !sample.is_empty() {
            break;
        }
    }
    Ok(sample)
}
