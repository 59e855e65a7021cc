//! `fold(f, x ORDER BY o)`, which is planned as `"fold of f"(array_agg("term of f"(x, '…', o)))`.
//!
//! A *term* is one row as bytes that sort by `o`: the order's columns in Arrow's row format, the
//! value, and the value's length. The aggregate in between is thus DataFusion's own and needs no
//! order, so it spills, and runs on a cluster, as any other does.

use std::ops::ControlFlow;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, BinaryViewArray, LargeBinaryBuilder};
use datafusion::arrow::compute::SortOptions;
use datafusion::arrow::row::{RowConverter, SortField};
use datafusion::logical_expr::Expr;
use datafusion::sql::sqlparser::ast::{
    self, FunctionArg, FunctionArgExpr, FunctionArgumentClause, FunctionArgumentList,
    FunctionArguments, Ident, Statement, visit_expressions_mut,
};

use super::Functions;
use super::udf::{Role, WasmUdf};
use crate::{Error, Result};

const FORM: &str = "write a fold as fold(function, value ORDER BY offset)";

/// The length of a NULL value.
const NULL: u32 = u32::MAX;

/// Starts the description of a fold's order if its NULL values are tombstones.
const TOMBSTONES: char = 't';

impl Functions {
    /// The statement with its folds spelled out.
    pub fn expand(&self, mut statement: Statement) -> Result<Statement> {
        let failed = visit_expressions_mut(&mut statement, |expr| {
            if let ast::Expr::Function(call) = expr
                && call.name.to_string().eq_ignore_ascii_case("fold")
            {
                match self.spelled_out(call) {
                    Ok(spelled) => *call = spelled,
                    Err(error) => return ControlFlow::Break(error),
                }
            }
            ControlFlow::Continue(())
        });
        failed.break_value().map_or(Ok(statement), Err)
    }

    fn spelled_out(&self, fold: &ast::Function) -> Result<ast::Function> {
        use FunctionArg::Unnamed;
        let FunctionArguments::List(list) = &fold.args else { return Err(Error::sql(FORM)) };
        let [
            Unnamed(FunctionArgExpr::Expr(ast::Expr::Identifier(name))),
            Unnamed(FunctionArgExpr::Expr(value)),
        ] = &list.args[..]
        else {
            return Err(Error::sql(FORM));
        };
        let plain = list.duplicate_treatment.is_none()
            && fold.null_treatment.is_none()
            && fold.within_group.is_empty();
        let order = match &list.clauses[..] {
            [] if plain => vec![ast::OrderByExpr::from(Ident::with_quote('"', "offset"))],
            [FunctionArgumentClause::OrderBy(order)] if plain => order.clone(),
            _ => return Err(Error::sql(FORM)),
        };
        let name = name.value.to_ascii_lowercase();
        let declaration =
            self.0.get(&name).map(|function| &function.declaration).ok_or_else(|| {
                Error::sql(format!(
                    "fold needs a function that the topic's policy declares, and it has no {name:?}"
                ))
            })?;
        if declaration.parameters != [declaration.returns; 2] {
            return Err(Error::sql(format!(
                "{name} cannot be folded: it must take two arguments of the type that it returns"
            )));
        }
        let directions = order.iter().map(|term| {
            let descending = term.options.asc == Some(false);
            let nulls_first = term.options.nulls_first.unwrap_or(descending);
            char::from(b'0' + 2 * u8::from(descending) + u8::from(nulls_first))
        });
        let description = is_record(value).then_some(TOMBSTONES).into_iter().chain(directions);
        let description = ast::Expr::value(ast::Value::SingleQuotedString(description.collect()));
        let call = |name: String, arguments: Vec<ast::Expr>| ast::Function {
            name: Ident::with_quote('"', name).into(),
            args: FunctionArguments::List(FunctionArgumentList {
                duplicate_treatment: None,
                args: arguments.into_iter().map(|expr| Unnamed(expr.into())).collect(),
                clauses: Vec::new(),
            }),
            filter: None,
            over: None,
            ..fold.clone()
        };
        let arguments = [value.clone(), description].into_iter();
        let term = call(
            Role::Term.name(&name),
            arguments.chain(order.into_iter().map(|term| term.expr)).collect(),
        );
        let terms = ast::Function {
            filter: fold.filter.clone(),
            over: fold.over.clone(),
            ..call("array_agg".into(), vec![ast::Expr::Function(term)])
        };
        Ok(call(Role::Fold.name(&name), vec![ast::Expr::Function(terms)]))
    }
}

/// Whether the expression is a record's whole value, which is NULL for a tombstone alone.
fn is_record(expr: &ast::Expr) -> bool {
    let named = |name: &Ident| ["value", "body"].iter().any(|n| name.value.eq_ignore_ascii_case(n));
    match expr {
        ast::Expr::Identifier(name) => named(name),
        ast::Expr::CompoundIdentifier(names) => names.last().is_some_and(named),
        ast::Expr::Nested(inner) => is_record(inner),
        ast::Expr::Cast {
            kind: ast::CastKind::Cast | ast::CastKind::DoubleColon, expr, ..
        } => is_record(expr),
        _ => false,
    }
}

/// Whether the expression makes the terms of a fold, whose order is in them.
pub(crate) fn is_term(expr: &Expr) -> bool {
    WasmUdf::of(expr).is_some_and(|udf| udf.role == Role::Term)
}

/// Each row's term, or NULL if the fold passes over it.
pub(super) fn terms(
    values: &BinaryViewArray,
    description: &str,
    order: &[ArrayRef],
) -> Result<ArrayRef> {
    let directions = description.trim_start_matches(TOMBSTONES).bytes();
    let fields = order.iter().zip(directions).map(|(column, direction)| {
        let options = SortOptions::new(direction & 2 != 0, direction & 1 != 0);
        SortField::new_with_options(column.data_type().clone(), options)
    });
    let rows = RowConverter::new(fields.collect())?.convert_columns(order)?;
    let (mut terms, mut term) = (LargeBinaryBuilder::new(), Vec::new());
    for (row, value) in rows.iter().zip(values) {
        term.clear();
        term.extend_from_slice(row.data());
        term.extend_from_slice(value.unwrap_or_default());
        term.extend(value.map_or(NULL, |value| value.len() as u32).to_le_bytes());
        let counts = value.is_some() || description.starts_with(TOMBSTONES);
        terms.append_option(counts.then_some(&term));
    }
    Ok(Arc::new(terms.finish()))
}

fn value_of(term: &[u8]) -> Option<&[u8]> {
    let (rest, length) = term.split_last_chunk()?;
    let length = Some(u32::from_le_bytes(*length)).filter(|&length| length != NULL)?;
    rest.get(rest.len().checked_sub(length as usize)?..)
}

/// Folds one group into `result`, and returns false if that is NULL. After a NULL, be it a
/// tombstone or the function's result, the next value starts afresh, as it would after a pass.
pub(super) fn fold(
    terms: &mut [&[u8]],
    result: &mut Vec<u8>,
    mut call: impl FnMut(&[&[u8]], &mut Vec<u8>) -> Result<bool>,
) -> Result<bool> {
    terms.sort_unstable();
    let deleted = terms.iter().rposition(|term| value_of(term).is_none()).map_or(0, |at| at + 1);
    let (mut valid, mut before) = (false, Vec::new());
    for value in terms[deleted..].iter().filter_map(|term| value_of(term)) {
        std::mem::swap(result, &mut before);
        result.clear();
        valid = if valid {
            call(&[&before, value], result)?
        } else {
            result.extend_from_slice(value);
            true
        };
    }
    Ok(valid)
}
