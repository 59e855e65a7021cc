//! Queries over topics, their states and their metadata.

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch, StringViewArray};
use datafusion::common::TableReference;
use datafusion::datasource::{MemTable, provider_as_source};
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use datafusion::sql::parser::Statement as DfStatement;
use datafusion::sql::resolve::resolve_table_references;
use datafusion::sql::sqlparser::ast::Statement as Sql;

use super::program::{self, Program, reads_only};
use crate::log::{Store, Topic};
use crate::sql::body::Body;
use crate::sql::dialect::{self, Parsed};
use crate::sql::view::View;
use crate::sql::{Engine, Metadata, Purpose, Relation, Rows, Source, Sources, type_name};
use crate::{Error, ErrorKind, Result};

/// How [`Store::query`] finds its tables.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct QueryOptions {
    /// The topic that `messages`, `state`, `segments`, `cursors` and `setting()` refer to, and whose
    /// policy's functions can be called.
    pub topic: Option<String>,
    /// Read every topic at its checkpoint of this name.
    pub at: Option<String>,
    /// The URL of a `lithify cluster scheduler`, whose executors then read the segments. It needs the
    /// cargo feature `cluster`, and a store from [`Store::open`].
    pub cluster: Option<String>,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Table {
    Log,
    State,
    Metadata(Metadata),
}

/// The tables that one query reads. Each topic is read at one snapshot, however often it is named.
pub(super) struct Catalog {
    pub engine: Engine,
    relations: BTreeMap<TableReference, Relation>,
    topics: BTreeMap<String, (Topic, Option<Program>)>,
}

fn state_of(topic: &str) -> String {
    format!("state of {topic}")
}

impl Catalog {
    pub fn new(store: &Store, cluster: Option<&str>) -> Result<Self> {
        Ok(Self {
            engine: Engine::new(store, store.now())?.on_cluster(cluster, store)?,
            relations: BTreeMap::new(),
            topics: BTreeMap::new(),
        })
    }

    pub fn add(&mut self, name: TableReference, topic: &Topic, table: Table) -> Result<()> {
        let (topic, program) =
            self.topics.entry(topic.name().into()).or_insert_with(|| (topic.clone(), None));
        let relation = match table {
            Table::Log => Relation::Messages(Body::of(topic.name(), topic.config())?),
            Table::Metadata(table) => Relation::Metadata(table, topic.name().into()),
            Table::State => {
                let program = program.insert(Program::for_state(
                    self.engine.clone(),
                    topic.store(),
                    topic.config(),
                    topic.settings(),
                )?);
                Relation::View(program.state_plan(&state_of(topic.name()), topic.config())?)
            }
        };
        self.relations.insert(name, relation);
        Ok(())
    }

    /// Only if the query names one, so that a broken module does not keep the log from being read.
    fn declare_functions_of(&mut self, topic: &Topic, query: &Parsed) -> Result<()> {
        if let Some(policy) = &topic.config().policy
            && policy.functions().keys().any(|name| query.words.contains(name))
        {
            let statements = program::parse(topic.config(), &|name| topic.settings().get(name))?;
            self.engine = self.engine.clone().declaring(policy, &statements)?;
        }
        Ok(())
    }

    pub fn plan(&self, parsed: &Parsed) -> Result<LogicalPlan> {
        let tables = |name: &TableReference| {
            self.relations
                .get(name)
                .cloned()
                .ok_or_else(|| Error::sql(format!("there is no table {name}")))
        };
        let plan = self.engine.plan(parsed, &tables, Purpose::Query)?.plan;
        reads_only(&plan).map(|()| plan)
    }

    /// Takes the snapshots, and works out the states that are needed.
    pub async fn bind(&self, at: Option<&str>) -> Result<(Sources, Vec<(String, i32, i64, i64)>)> {
        let (mut sources, mut spans) = (Sources::default(), Vec::new());
        for (name, (topic, program)) in &self.topics {
            let (store, snapshots) = (topic.store(), topic.snapshots(at).await?);
            spans.extend(
                snapshots
                    .iter()
                    .map(|s| (name.clone(), s.partition(), s.log_start(), s.next_offset())),
            );
            let view = |snapshot| {
                View::of(
                    snapshot,
                    store.objects(),
                    snapshot.live_cursors(self.engine.now(), topic.settings()),
                )
            };
            sources.0.insert(
                name.clone(),
                Arc::new(Source::new(store, name, snapshots.iter().map(view).collect())),
            );
            if let Some(program) = program {
                sources.0.insert(
                    state_of(name),
                    Arc::new(program.state_source(topic, &snapshots).await?),
                );
            }
        }
        Ok((sources, spans))
    }

    async fn run(&self, plan: LogicalPlan, at: Option<&str>) -> Result<Rows> {
        let (sources, spans) = self.bind(at).await?;
        self.engine.rows(plan, sources, spans).await
    }

    /// Rows of text that come from no topic.
    async fn listing(&self, names: [&str; 2], rows: Vec<[String; 2]>) -> Result<Rows> {
        let column = |index: usize| {
            (
                names[index],
                Arc::new(StringViewArray::from_iter_values(rows.iter().map(|row| &row[index])))
                    as ArrayRef,
            )
        };
        let batch = RecordBatch::try_from_iter([column(0), column(1)])?;
        let table =
            provider_as_source(Arc::new(MemTable::try_new(batch.schema(), vec![vec![batch]])?));
        self.engine
            .rows(
                LogicalPlanBuilder::scan("listing", table, None)?.build()?,
                Sources::default(),
                Vec::new(),
            )
            .await
    }
}

pub(super) fn one_statement(sql: &str, topic: Option<&Topic>) -> Result<Parsed> {
    let lookup = |name: &str| {
        topic
            .map(|topic| topic.settings().get(name))
            .ok_or_else(|| Error::sql("setting() needs a topic: add --topic"))
    };
    match <[_; 1]>::try_from(dialect::parse(sql, &lookup)?) {
        Ok([parsed]) => Ok(parsed),
        Err(all) => {
            Err(Error::sql(format!("a query is one statement, and this has {}", all.len())))
        }
    }
}

impl Store {
    /// Runs one `SELECT`, `EXPLAIN`, `DESCRIBE` or `SHOW TABLES` in lithify's dialect.
    ///
    /// A topic is a table by its name, and its state is `state.<name>`. Each partition is read at
    /// one snapshot, which holds for `gc.grace.ms`. A query cannot change the store.
    pub async fn query(&self, sql: &str, options: QueryOptions) -> Result<Rows> {
        let topic = match &options.topic {
            Some(name) => Some(self.topic(name).await?),
            None => None,
        };
        let mut parsed = one_statement(sql, topic.as_ref())?;
        let mut catalog = Catalog::new(self, options.cluster.as_deref())?;
        if let Some(topic) = &topic {
            catalog.declare_functions_of(topic, &parsed)?;
        }
        let describe = match &parsed.statement {
            Sql::Query(_) => false,
            Sql::Explain { statement, .. } if matches!(**statement, Sql::Query(_)) => false,
            Sql::ExplainTable { table_name, .. } => {
                parsed = one_statement(&format!("SELECT * FROM {table_name}"), None)?;
                true
            }
            Sql::ShowTables { .. } => {
                let tables = |topic: &Topic| {
                    [
                        [topic.name().into(), "log".into()],
                        [format!("state.{}", topic.name()), "state".into()],
                    ]
                };
                return catalog
                    .listing(
                        ["table", "kind"],
                        self.topics().await?.iter().flat_map(tables).collect(),
                    )
                    .await;
            }
            _ => {
                return Err(Error::sql(
                    "a query can only read: use SELECT, EXPLAIN, DESCRIBE or SHOW TABLES",
                ));
            }
        };
        let (names, _) = resolve_table_references(
            &DfStatement::Statement(Box::new(parsed.statement.clone())),
            true,
        )?;
        for name in names
            .into_iter()
            .filter(|name| !catalog.engine.is_table_function(name))
            .collect::<Vec<_>>()
        {
            let (topic, table) = self.resolve(&name, topic.as_ref()).await?;
            catalog.add(name, &topic, table)?;
        }
        let plan = catalog.plan(&parsed)?;
        if !describe {
            return catalog.run(plan, options.at.as_deref()).await;
        }
        let mut rows: Vec<_> = plan
            .schema()
            .fields()
            .iter()
            .map(|field| [field.name().clone(), type_name(field.data_type())])
            .collect();
        if let Some(Relation::Messages(body)) = catalog.relations.values().next() {
            rows.extend(
                body.schema
                    .fields()
                    .iter()
                    .map(|field| [format!("body->{}", field.name()), type_name(field.data_type())]),
            );
        }
        catalog.listing(["column", "type"], rows).await
    }

    async fn resolve(&self, name: &TableReference, own: Option<&Topic>) -> Result<(Topic, Table)> {
        let kind = |word: &str| match word {
            "state" => Some(Table::State),
            "segments" => Some(Table::Metadata(Metadata::Segments)),
            "cursors" => Some(Table::Metadata(Metadata::Cursors)),
            _ => None,
        };
        let parts = name.to_vec();
        let of_own = kind(&parts[0])
            .or((parts[0] == "messages").then_some(Table::Log))
            .filter(|_| parts.len() == 1);
        if let (Some(own), Some(table)) = (own, of_own) {
            return Ok((own.clone(), table));
        }
        // Dots in a topic's name need no quotes.
        let (table, name) = match kind(&parts[0]).filter(|_| parts.len() > 1) {
            Some(table) => (table, parts[1..].join(".")),
            None => (Table::Log, parts.join(".")),
        };
        let error = match self.topic(&name).await {
            Err(error) if error.kind() == ErrorKind::NotFound => error,
            found => return Ok((found?, table)),
        };
        // SQL has lowered the case of a name without quotes.
        let mut alike = self.topics().await?;
        alike.retain(|topic| topic.name().eq_ignore_ascii_case(&name));
        match (alike.pop(), alike.is_empty()) {
            (Some(topic), true) => Ok((topic, table)),
            _ if of_own.is_some() => Err(Error::new(
                ErrorKind::NotFound,
                format!(
                    "the table {name} needs a topic: add --topic, or select from the topic by its name"
                ),
            )),
            _ => Err(error),
        }
    }
}

impl Topic {
    /// What the policy would leave now if there were no cursors and no lag, without tombstones.
    /// It is the same whether or not a pass has run. `at` names a checkpoint.
    pub async fn state(&self, at: Option<&str>) -> Result<Rows> {
        self.state_on(at, None).await
    }

    pub(crate) async fn state_on(&self, at: Option<&str>, cluster: Option<&str>) -> Result<Rows> {
        self.select_all("*", Table::State, at, cluster).await
    }

    /// Every record, by partition and offset.
    pub(crate) async fn records(&self, at: Option<&str>, cluster: Option<&str>) -> Result<Rows> {
        self.select_all(
            "partition, offset, timestamp, key, value, headers, appended_at",
            Table::Log,
            at,
            cluster,
        )
        .await
    }

    async fn select_all(
        &self,
        columns: &str,
        table: Table,
        at: Option<&str>,
        cluster: Option<&str>,
    ) -> Result<Rows> {
        let mut catalog = Catalog::new(self.store(), cluster)?;
        catalog.add("topic".into(), self, table)?;
        let plan = catalog.plan(&one_statement(&format!("SELECT {columns} FROM topic"), None)?)?;
        catalog.run(plan, at).await
    }
}
