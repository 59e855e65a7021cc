//! A hash aggregate for very many groups, which is what compaction has.
//!
//! It takes over any `GROUP BY` whose aggregates fit in a few machine words ([`lanes`]). A row is
//! then the same thing as the state of a group of one: some words, and its whole key. Rows
//! are dealt to [`shards`], and folded into each one's [`table`] many at a time.

mod exec;
mod keys;
mod lanes;
mod packed;
mod shards;
mod table;

use std::cmp::Ordering;
use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::datatypes::DataType;
use datafusion::catalog::Session;
use datafusion::common::DFSchemaRef;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::Result as DfResult;
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::{
    Aggregate, Expr, ExprSchemable, Extension, LogicalPlan, Projection, UserDefinedLogicalNode,
    UserDefinedLogicalNodeCore,
};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_planner::{ExtensionPlanner, PhysicalPlanner};

use self::exec::FoldExec;
use self::lanes::Lane;

/// Its input is the keys, followed by the columns that the lanes read.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Fold {
    input: Arc<LogicalPlan>,
    keys: usize,
    /// Whether the keys are in the result. Often only the aggregates are wanted.
    gives_keys: bool,
    lanes: Vec<Lane>,
    schema: DFSchemaRef,
}

pub(super) fn rewrite(plan: LogicalPlan) -> DfResult<LogicalPlan> {
    let rewritten = plan.transform_down(|node| {
        let folded = match &node {
            LogicalPlan::Aggregate(aggregate) => fold(aggregate, true)?,
            LogicalPlan::Projection(projection)
                if let LogicalPlan::Aggregate(aggregate) = &*projection.input =>
            {
                let keys = &aggregate.schema.columns()
                    [..aggregate.schema.fields().len() - aggregate.aggr_expr.len()];
                let mut used = projection.expr.iter().flat_map(Expr::column_refs);
                let input = fold(
                    aggregate,
                    used.any(|column| keys.iter().any(|key| key.name == column.name)),
                )?;
                let project = |input| {
                    Projection::try_new_with_schema(
                        projection.expr.clone(),
                        Arc::new(input),
                        projection.schema.clone(),
                    )
                };
                input.map(project).transpose()?.map(LogicalPlan::Projection)
            }
            _ => None,
        };
        Ok(folded.map_or(Transformed::no(node), Transformed::yes))
    });
    Ok(rewritten?.data)
}

fn fold(aggregate: &Aggregate, gives_keys: bool) -> DfResult<Option<LogicalPlan>> {
    let groups: Vec<_> = aggregate.group_expr.iter().map(|group| group.clone().unalias()).collect();
    // Equal floats can differ in their bits.
    let exact = |t: DataType| {
        !t.is_floating()
            && !t.is_nested()
            && !matches!(t, DataType::Dictionary(..) | DataType::Null)
    };
    let schema = aggregate.input.schema();
    if groups.is_empty()
        || !groups
            .iter()
            .all(|g| !matches!(g, Expr::GroupingSet(_)) && g.get_type(schema).is_ok_and(exact))
    {
        return Ok(None);
    }
    let mut inputs = groups.clone();
    let lanes = aggregate.aggr_expr.iter().map(|call| Lane::of(call, &groups, schema, &mut inputs));
    let Some(lanes) = lanes.collect::<Option<Vec<_>>>().filter(|lanes| !lanes.is_empty()) else {
        return Ok(None);
    };
    let inputs =
        inputs.into_iter().enumerate().map(|(index, expr)| expr.alias(format!("input {index}")));
    let input = Arc::new(LogicalPlan::Projection(Projection::try_new(
        inputs.collect(),
        aggregate.input.clone(),
    )?));
    let results = aggregate.schema.iter().skip(if gives_keys { 0 } else { groups.len() });
    let results = results.map(|(relation, field)| (relation.cloned(), field.clone())).collect();
    let schema =
        Arc::new(datafusion::common::DFSchema::new_with_metadata(results, Default::default())?);
    let node = Arc::new(Fold { input, keys: groups.len(), gives_keys, lanes, schema });
    Ok(Some(LogicalPlan::Extension(Extension { node })))
}

impl PartialOrd for Fold {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        (self == other).then_some(Ordering::Equal)
    }
}

impl UserDefinedLogicalNodeCore for Fold {
    fn name(&self) -> &str {
        "Fold"
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        vec![&self.input]
    }

    fn schema(&self) -> &DFSchemaRef {
        &self.schema
    }

    fn expressions(&self) -> Vec<Expr> {
        Vec::new()
    }

    fn fmt_for_explain(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Fold: keys={}, aggregates={}", self.keys, self.lanes.len())
    }

    fn with_exprs_and_inputs(&self, _: Vec<Expr>, mut inputs: Vec<LogicalPlan>) -> DfResult<Self> {
        Ok(Self { input: Arc::new(inputs.swap_remove(0)), ..self.clone() })
    }
}

pub(super) struct FoldPlanner;

#[async_trait]
impl ExtensionPlanner for FoldPlanner {
    async fn plan_extension(
        &self,
        _: &dyn PhysicalPlanner,
        node: &dyn UserDefinedLogicalNode,
        _: &[&LogicalPlan],
        inputs: &[Arc<dyn ExecutionPlan>],
        session: &dyn Session,
        _: &PhysicalPlanningContext,
    ) -> DfResult<Option<Arc<dyn ExecutionPlan>>> {
        let partitions = session.config().target_partitions();
        let fold = node.as_any().downcast_ref::<Fold>();
        Ok(fold
            .map(|fold| Arc::new(FoldExec::new(fold.clone(), inputs[0].clone(), partitions)) as _))
    }
}
