//! `kafka mirror`, `kafka replay` and `kafka schemas`.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{join_all, try_join_all};
use serde_json::json;

use super::failure::{Failure, Outcome};
use super::progress::{Progress, Unit};
use super::{Context, output, units};
use crate::Error;
use crate::formats::kafka::{self, Cluster, Counter, MirrorOptions, Mirrored, Registry};
use crate::sql::avro::SchemaId;
use crate::words::counted;

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    Mirror(Mirror),
    Replay(Replay),
    Schemas(Schemas),
}

pub(super) async fn run(args: Args, context: &Context) -> Outcome {
    match args.command {
        Command::Mirror(command) => command.run(context).await,
        Command::Replay(command) => command.run(context).await,
        Command::Schemas(command) => unless_stopped(context, command.run(context)).await,
    }
}

async fn unless_stopped<T, E: Into<Failure>>(
    context: &Context,
    work: impl Future<Output = Result<T, E>>,
) -> Outcome<T> {
    context.stop.run_until_cancelled(work).await.ok_or(Failure::Interrupted)?.map_err(Into::into)
}

#[derive(clap::Args)]
struct Connection {
    /// HOST:PORT of one or more brokers, separated by commas
    #[arg(long, short, required_unless_present_any = ["file", "properties"])]
    brokers: Option<String>,
    /// A librdkafka property, such as security.protocol=SASL_SSL
    #[arg(short = 'X', long = "property", value_name = "NAME=VALUE")]
    #[arg(value_parser = units::parse_setting)]
    properties: Vec<(String, String)>,
    /// A file of librdkafka properties, one NAME=VALUE a line
    #[arg(short = 'F', long = "properties", value_name = "FILE")]
    file: Option<PathBuf>,
    /// How long the brokers may stay silent
    #[arg(long, value_name = "DURATION", default_value = "15s")]
    #[arg(value_parser = units::parse_duration)]
    timeout: Duration,
}

impl Connection {
    fn cluster(self) -> crate::Result<Cluster> {
        let brokers = self.brokers.map(|brokers| ("bootstrap.servers".to_owned(), brokers));
        Cluster::new(self.file.as_deref(), self.properties.into_iter().chain(brokers), self.timeout)
    }
}

#[derive(clap::Args)]
struct RegistryUrl {
    /// The Schema Registry that has the Avro schemas, as http[s]://[USER:PASSWORD@]HOST[:PORT]
    #[arg(long, value_name = "URL", env = "LITHIFY_SCHEMA_REGISTRY", hide_env_values = true)]
    schema_registry: Option<String>,
}

impl RegistryUrl {
    fn registry(&self) -> crate::Result<Option<Registry>> {
        self.schema_registry.as_deref().map(Registry::new).transpose()
    }
}

/// Copy Kafka topics into the store, with their partitions and offsets
#[derive(clap::Args)]
#[command(after_help = "Examples:
  lithify kafka mirror --brokers localhost:9092 --once orders
  lithify kafka mirror -F client.properties --schema-registry http://localhost:8081 orders users")]
struct Mirror {
    /// Kafka topics. Each is copied to the topic of the same name, which is created if need be
    #[arg(required = true, value_name = "TOPIC")]
    topics: Vec<String>,
    #[command(flatten)]
    connection: Connection,
    /// Stop at the present end of each partition
    #[arg(long)]
    once: bool,
    #[command(flatten)]
    registry: RegistryUrl,
    /// Commit once this much of a topic has been read
    #[arg(long, value_name = "SIZE", default_value = "128MiB", value_parser = units::parse_size)]
    batch_bytes: u64,
    /// Commit at the latest this long after a record was read
    #[arg(long, value_name = "DURATION", default_value = "5s")]
    #[arg(value_parser = units::parse_duration)]
    batch_interval: Duration,
    /// Go on where Kafka has removed records that were not copied yet
    #[arg(long)]
    skip_lost: bool,
}

impl Mirror {
    async fn run(self, context: &Context) -> Outcome {
        let Self { once, skip_lost, batch_bytes, batch_interval, .. } = self;
        let (cluster, registry) = (self.connection.cluster()?, self.registry.registry()?);
        let options =
            MirrorOptions { cluster, registry, once, skip_lost, batch_bytes, batch_interval };
        let names: BTreeSet<_> = self.topics.iter().collect();
        let opening =
            names.iter().map(|name| kafka::Mirror::open(&context.store, name, options.clone()));
        let mirrors = unless_stopped(context, try_join_all(opening)).await?;

        let read = Arc::new(Counter::default());
        let backlog = mirrors.iter().map(kafka::Mirror::backlog).sum();
        let progress = once.then(|| watch("mirroring", backlog, read.clone()));
        // A daemon that has lost a topic for good ends, so that whoever runs it gets to know.
        let stop = context.stop.child_token();
        let runs = mirrors.into_iter().map(async |mirror| {
            let outcome = mirror.run(&stop, &read).await;
            if outcome.is_err() && !once {
                stop.cancel();
            }
            outcome
        });
        let outcomes = join_all(runs).await;
        drop(progress);

        let topics: Vec<&Mirrored> = outcomes.iter().flatten().collect();
        if !topics.is_empty() {
            let line = |mirrored: &&Mirrored| {
                let records = counted(mirrored.records, "record");
                let partitions = counted(mirrored.partitions, "partition");
                format!("mirrored {records} to {} ({partitions})\n", mirrored.topic)
            };
            let records: u64 = topics.iter().map(|mirrored| mirrored.records).sum();
            let text: String = topics.iter().map(line).collect();
            context.report(&json!({ "records": records, "topics": topics }), text)?;
        }
        let mut outcome = Ok(());
        if once && context.stop.is_cancelled() {
            outcome = Err(Failure::Interrupted);
        }
        for error in outcomes.into_iter().filter_map(Result::err) {
            Failure::from(error).report();
            outcome = Err(Failure::Reported);
        }
        outcome
    }
}

/// Produce a topic's log to Kafka, with the same partitions, keys, timestamps and headers
#[derive(clap::Args)]
#[command(after_help = "Examples:
  lithify compact orders
  lithify kafka replay orders --brokers localhost:9092 --to orders-compacted")]
struct Replay {
    /// The store's topic
    topic: String,
    /// The Kafka topic, which needs as many partitions
    #[arg(long, value_name = "TOPIC")]
    to: String,
    /// Produce this checkpoint instead of the present log
    #[arg(long, value_name = "CHECKPOINT")]
    at: Option<String>,
    #[command(flatten)]
    connection: Connection,
}

impl Replay {
    async fn run(self, context: &Context) -> Outcome {
        let topic = context.store.topic(&self.topic).await?;
        let opening = kafka::Replay::open(topic, self.at, self.connection.cluster()?, self.to);
        let replay = unless_stopped(context, opening).await?;
        let (total, delivered) = replay.progress();
        let progress = watch("replaying", total, delivered);
        let replayed = replay.run(&context.stop).await?;
        drop(progress);
        output::warn(&replayed.warnings);
        let records = counted(replayed.records, "record");
        context.report(&replayed, format_args!("replayed {records} to {}", replayed.topic))
    }
}

/// Store Avro writer schemas with a topic, so that `body` decodes its values; and list them
#[derive(clap::Args)]
#[command(after_help = "Examples:
  lithify kafka schemas orders --schema-registry http://localhost:8081
  lithify kafka schemas orders --add 7=order.avsc")]
struct Schemas {
    /// The store's topic. With a registry, it gets every schema that its records name
    topic: String,
    #[command(flatten)]
    registry: RegistryUrl,
    /// Also store the schema of this id, from a file or else from the registry
    #[arg(long, value_name = "ID[=FILE]", value_parser = parse_addition)]
    add: Vec<(SchemaId, Option<PathBuf>)>,
}

impl Schemas {
    async fn run(self, context: &Context) -> Outcome {
        let (registry, mut ids, mut given) = (self.registry.registry()?, Vec::new(), Vec::new());
        for (id, file) in self.add {
            match file {
                Some(file) => {
                    let text = std::fs::read_to_string(&file);
                    given.push((id, text.map_err(|e| Error::invalid(e).at(file.display()))?));
                }
                None if registry.is_some() => ids.push(id),
                None => {
                    return Err(Failure::Usage(format!(
                        "--add {id} needs =FILE or --schema-registry"
                    )));
                }
            }
        }
        let topic = context.store.topic(&self.topic).await?;
        let topic = kafka::Schemas::new(registry).adopt(&topic, &ids, &given).await?;
        let config = topic.config();
        let mut text =
            format!("{} has {}", topic.name(), counted(config.avro.len(), "Avro schema"));
        text.extend(config.avro.keys().map(|id| format!("\n  {id}")));
        text.extend(config.schema.iter().map(|schema| format!("\nschema: {schema}")));
        context.report(&json!({ "avro": config.avro, "schema": config.schema }), text)
    }
}

fn parse_addition(text: &str) -> Result<(SchemaId, Option<PathBuf>), &'static str> {
    let (id, file) =
        text.split_once('=').map_or((text, None), |(id, file)| (id, Some(file.into())));
    Ok((
        SchemaId::parse(id).ok_or("expected a schema's number or GUID, such as 7=order.avsc")?,
        file,
    ))
}

fn watch(label: &str, total: u64, done: Arc<Counter>) -> Progress {
    Progress::watching(label, Unit::Records, Some(total), move || Some(done.get()))
}
