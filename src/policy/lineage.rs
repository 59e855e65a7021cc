//! Follows each row of a `SELECT` back to one record, and each column back to that record's.
//!
//! The plan is rebuilt so that it also carries the record's offset, and what else a merge's result
//! defaults to, up to the top. The optimizer later removes whatever is not used. Any doubt about
//! a column means that it has no origin, which can only turn a keep into a merge.

use std::sync::Arc;

use datafusion::error::Result as DfResult;
use datafusion::functions_aggregate::expr_fn::max;
use datafusion::functions_aggregate::first_last::last_value;
use datafusion::logical_expr::expr::NullTreatment;
use datafusion::logical_expr::{
    Aggregate, Distinct, DistinctOn, Expr, JoinType, LogicalPlan, LogicalPlanBuilder, SortExpr,
    Union, ident,
};

use crate::sql::messages_of;

const CARRIED: [&str; 4] = ["offset", "timestamp", "key", "headers"];

/// The origin of `document(body)`.
pub(super) const DOCUMENT: &str = "document";

/// The column that carries one of [`CARRIED`].
pub(super) fn carried(name: &str) -> Expr {
    ident(carrier(name))
}

fn carrier(name: &str) -> String {
    format!("the record's {name}")
}

#[derive(Clone, Copy)]
pub(super) struct Tracer {
    /// Whether a group stands for the record that its aggregates pick, rather than for its last.
    pub picks: bool,
    /// Which side of a join to try first.
    pub right_first: bool,
}

pub(super) struct Traced {
    /// It has the original's columns, and the carried ones.
    pub plan: LogicalPlan,
    /// For each of the original's columns, the column of the record that it equals.
    pub origins: Origins,
}

type Origins = Vec<Option<String>>;

/// The origin of an expression over `input`.
pub(super) fn origin(expr: &Expr, input: &LogicalPlan, origins: &Origins) -> Option<String> {
    match expr {
        Expr::Alias(alias) => origin(&alias.expr, input, origins),
        Expr::Column(column) => origins[input.schema().maybe_index_of_column(column)?].clone(),
        Expr::ScalarFunction(call) if call.name() == DOCUMENT => {
            (origin(call.args.first()?, input, origins)? == "body").then(|| DOCUMENT.into())
        }
        _ => None,
    }
}

fn with_carried(exprs: impl IntoIterator<Item = Expr>) -> Vec<Expr> {
    exprs.into_iter().chain(CARRIED.map(carried)).collect()
}

fn columns(plan: &LogicalPlan) -> Vec<Expr> {
    plan.schema().columns().into_iter().map(Expr::Column).collect()
}

impl Tracer {
    /// `None` where rows do not come from `messages` in a way that can be followed.
    pub fn trace(self, node: &LogicalPlan) -> DfResult<Option<Traced>> {
        match node {
            LogicalPlan::TableScan(_) if messages_of(node).is_some() => {
                let copies = CARRIED.map(|name| ident(name).alias(carrier(name)));
                let plan = LogicalPlanBuilder::new(node.clone())
                    .project(columns(node).into_iter().chain(copies))?;
                let origins =
                    node.schema().fields().iter().map(|field| Some(field.name().clone())).collect();
                Ok(Some(Traced { plan: plan.build()?, origins }))
            }
            LogicalPlan::Aggregate(aggregate) => self.aggregate(aggregate),
            LogicalPlan::Distinct(Distinct::All(input)) => {
                self.aggregate(&Aggregate::try_new(input.clone(), columns(input), Vec::new())?)
            }
            LogicalPlan::Union(union) => self.union(union),
            LogicalPlan::Join(join) => {
                use JoinType::*;
                let left = matches!(join.join_type, Inner | Left | LeftSemi | LeftAnti | LeftMark)
                    .then_some(0);
                let right =
                    matches!(join.join_type, Inner | Right | RightSemi | RightAnti).then_some(1);
                for side in if self.right_first { [right, left] } else { [left, right] }
                    .into_iter()
                    .flatten()
                {
                    if let Some(traced) = self.through(node, side)? {
                        return Ok(Some(traced));
                    }
                }
                Ok(None)
            }
            LogicalPlan::Projection(_)
            | LogicalPlan::Distinct(Distinct::On(_))
            | LogicalPlan::SubqueryAlias(_)
            | LogicalPlan::Filter(_)
            | LogicalPlan::Sort(_)
            | LogicalPlan::Limit(_)
            | LogicalPlan::Window(_)
            | LogicalPlan::Unnest(_) => self.through(node, 0),
            _ => Ok(None),
        }
    }

    /// A node each of whose rows comes from one row of its input `side`.
    fn through(self, node: &LogicalPlan, side: usize) -> DfResult<Option<Traced>> {
        let input = node.inputs()[side];
        let Some(Traced { plan, origins }) = self.trace(input)? else { return Ok(None) };
        let of = |exprs: &[Expr]| exprs.iter().map(|expr| origin(expr, input, &origins)).collect();
        let (plan, origins) = match node {
            LogicalPlan::Projection(projection) => {
                let plan =
                    LogicalPlanBuilder::new(plan).project(with_carried(projection.expr.clone()))?;
                (plan.build()?, of(&projection.expr))
            }
            LogicalPlan::Distinct(Distinct::On(on)) => {
                let select = datafusion::logical_expr::expr_rewriter::normalize_cols(
                    with_carried(on.select_expr.clone()),
                    &plan,
                )?;
                let rebuilt = DistinctOn::try_new(
                    on.on_expr.clone(),
                    select,
                    on.sort_expr.clone(),
                    Arc::new(plan),
                )?;
                (LogicalPlan::Distinct(Distinct::On(rebuilt)), of(&on.select_expr))
            }
            LogicalPlan::SubqueryAlias(_) => {
                (node.with_new_exprs(Vec::new(), vec![plan])?, origins.clone())
            }
            _ => {
                let mut inputs: Vec<_> = node.inputs().into_iter().cloned().collect();
                inputs[side] = plan;
                // A column passes only under its exact name and type: not from a join's other
                // side, and not once it is unnested.
                let passed = node.schema().iter().map(|(relation, field)| {
                    let mut below = input.schema().iter();
                    let index = below.position(|(r, f)| {
                        r == relation
                            && f.name() == field.name()
                            && f.data_type() == field.data_type()
                    });
                    origins[index?].clone()
                });
                let exprs = if matches!(node, LogicalPlan::Unnest(_)) {
                    Vec::new()
                } else {
                    node.expressions()
                };
                (node.with_new_exprs(exprs, inputs)?, passed.collect())
            }
        };
        Ok(Some(Traced { plan, origins }))
    }

    fn union(self, union: &Union) -> DfResult<Option<Traced>> {
        let (mut inputs, mut common) = (Vec::new(), None::<Origins>);
        for input in &union.inputs {
            let Some(Traced { plan, origins }) = self.trace(input)? else { return Ok(None) };
            inputs.push(Arc::new(
                LogicalPlanBuilder::new(plan).project(with_carried(columns(input)))?.build()?,
            ));
            let agreed = |common: Origins| {
                common
                    .into_iter()
                    .zip(&origins)
                    .map(|(a, b)| a.filter(|a| Some(a) == b.as_ref()))
                    .collect()
            };
            common = Some(common.map_or(origins.clone(), agreed));
        }
        let plan = LogicalPlan::Union(Union::try_new_with_loose_types(inputs)?);
        Ok(common.map(|origins| Traced { plan, origins }))
    }

    fn aggregate(self, aggregate: &Aggregate) -> DfResult<Option<Traced>> {
        let input = &*aggregate.input;
        let sets = aggregate.group_expr.iter().any(|group| matches!(group, Expr::GroupingSet(_)));
        let Some(Traced { plan, origins }) = self.trace(input)?.filter(|_| !sets) else {
            return Ok(None);
        };
        let origin = |expr: &Expr| origin(expr, input, &origins);
        let by_offset = |ascending| carried("offset").sort(ascending, false);
        // The aggregate's argument, and the order in which it picks the last row. Offsets break ties.
        let pick = |call: &Expr| {
            let Expr::AggregateFunction(call) = call.clone().unalias_nested().data else {
                return None;
            };
            let params = &call.params;
            let plain = params.filter.is_none()
                && params.null_treatment != Some(NullTreatment::IgnoreNulls);
            let argument = origin(params.args.first()?).filter(|_| plain)?;
            let (last, terms) = match call.func.name() {
                name @ ("max" | "min") if argument == "offset" => (name == "max", &[][..]),
                name @ ("last_value" | "first_value") => {
                    (name == "last_value", &params.order_by[..])
                }
                _ => return None,
            };
            let mut order: Vec<SortExpr> = Vec::new();
            for term in terms.iter().map(|term| if last { term.clone() } else { term.reverse() }) {
                if origin(&term.expr).as_deref() == Some("offset") {
                    order.push(by_offset(term.asc));
                    return Some((argument, order));
                }
                order.push(term);
            }
            order.push(by_offset(last));
            Some((argument, order))
        };
        let picked: Vec<_> = aggregate.aggr_expr.iter().map(pick).collect();
        let chosen =
            picked.iter().flatten().filter(|_| self.picks).map(|(_, order)| order.clone()).next();
        let order = chosen.unwrap_or_else(|| vec![by_offset(true)]);
        let carriers = CARRIED.map(|name| {
            let greatest = name == "offset" && order == [by_offset(true)]
                || name == "timestamp" && !self.picks;
            if greatest { max(carried(name)) } else { last_value(carried(name), order.clone()) }
                .alias(carrier(name))
        });
        let calls = aggregate.aggr_expr.iter().cloned().chain(carriers);
        let plan = LogicalPlanBuilder::new(plan)
            .aggregate(aggregate.group_expr.clone(), calls)?
            .build()?;
        let picked = picked
            .into_iter()
            .map(|pick| pick.filter(|(_, own)| *own == order).map(|(argument, _)| argument));
        Ok(Some(Traced {
            plan,
            origins: aggregate.group_expr.iter().map(origin).chain(picked).collect(),
        }))
    }
}
