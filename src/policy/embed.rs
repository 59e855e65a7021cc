//! Topics as tables of a `SessionContext` that belongs to the caller.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::{MemorySchemaProvider, Session, TableProvider};
use datafusion::common::TableReference;
use datafusion::error::Result as DfResult;
use datafusion::logical_expr::expr_rewriter::unnormalize_col;
use datafusion::logical_expr::{
    Expr, LogicalPlan, LogicalPlanBuilder, TableProviderFilterPushDown, TableType,
};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::prelude::SessionContext;

use super::query::{Catalog, Table, one_statement};
use crate::log::{Store, Topic};
use crate::sql::{Engine, Schema, functions};
use crate::{Error, Result};

/// A table that is planned in lithify's own engine, and takes new snapshots, at every scan.
#[derive(Debug)]
struct Embedded {
    topic: Topic,
    table: Table,
    schema: SchemaRef,
}

impl Embedded {
    fn new(topic: &Topic, table: Table) -> Result<Arc<Self>> {
        let (catalog, plan) = plan(topic, table)?;
        let schema = catalog.engine.optimize(&plan)?.schema().inner().clone();
        Ok(Arc::new(Self { topic: topic.clone(), table, schema }))
    }
}

fn plan(topic: &Topic, table: Table) -> Result<(Catalog, LogicalPlan)> {
    let mut catalog = Catalog::new(topic.store(), None)?;
    catalog.add("topic".into(), topic, table)?;
    let mut columns = "*".to_owned();
    if let (Table::Log, Some(schema)) = (table, &topic.config().schema) {
        let fields = Schema::parse(schema)?
            .fields()
            .iter()
            .map(|field| format!("body->\"{0}\" AS \"{0}\"", field.name().replace('"', "\"\"")))
            .collect::<Vec<_>>();
        columns += &format!(
            " REPLACE (CASE WHEN value IS NOT NULL THEN STRUCT({}) END AS body)",
            fields.join(", ")
        );
    }
    let plan = catalog.plan(&one_statement(&format!("SELECT {columns} FROM topic"), None)?)?;
    Ok((catalog, Engine::shown(plan)?))
}

#[async_trait]
impl TableProvider for Embedded {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> DfResult<Vec<TableProviderFilterPushDown>> {
        // On other columns the caller's SQL and lithify's could differ in meaning.
        let plain = |name: &str| {
            self.schema
                .field_with_name(name)
                .is_ok_and(|f| f.data_type().is_primitive() || f.data_type().is_binary())
        };
        let support =
            |filter: &&Expr| match filter.column_refs().iter().all(|column| plain(&column.name)) {
                true => TableProviderFilterPushDown::Exact,
                false => TableProviderFilterPushDown::Unsupported,
            };
        Ok(filters.iter().map(support).collect())
    }

    async fn scan(
        &self,
        _: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> DfResult<Arc<dyn ExecutionPlan>> {
        let (catalog, plan) = plan(&self.topic, self.table)?;
        let mut plan = filters.iter().try_fold(LogicalPlanBuilder::new(plan), |plan, filter| {
            plan.filter(unnormalize_col(filter.clone()))
        })?;
        if let Some(projection) = projection {
            plan = plan.select(projection.iter().copied())?;
        }
        let plan = catalog.engine.optimize(&plan.limit(0, limit)?.build()?)?;
        Ok(catalog.engine.operators(&plan, &catalog.bind(None).await?.0, false).await?)
    }
}

impl Store {
    /// Registers every topic in `context` under its name, its state as `state.<name>`, and those of
    /// lithify's functions that need no clock.
    ///
    /// Each query reads the records as they are then, under the schema and policy that the topic
    /// has now. The context keeps its own dialect: `body` is a struct of the schema's fields, read
    /// as `body['field']`, or JSON text where there is no schema. For `->`, use [`Store::query`].
    pub async fn register(&self, context: &SessionContext) -> Result<()> {
        let name = context.state().config_options().catalog.default_catalog.clone();
        let catalog = context
            .catalog(&name)
            .ok_or_else(|| Error::invalid(format!("the context has no catalog {name}")))?;
        if catalog.schema("state").is_none() {
            catalog.register_schema("state", Arc::new(MemorySchemaProvider::new()))?;
        }
        for topic in self.topics().await? {
            let tables = [
                (TableReference::bare(topic.name()), Table::Log),
                (TableReference::partial("state", topic.name()), Table::State),
            ];
            for (name, table) in tables {
                context.deregister_table(name.clone())?;
                context.register_table(
                    name,
                    Embedded::new(&topic, table)
                        .map_err(|error| error.at(format!("topic {}", topic.name())))?,
                )?;
            }
        }
        functions::all().for_each(|function| context.register_udf((*function).clone()));
        Ok(())
    }
}
