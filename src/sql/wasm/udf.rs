//! A declared function as DataFusion sees it.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray};
use datafusion::arrow::datatypes::DataType;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, ScalarValue, plan_err};
use datafusion::config::ConfigOptions;
use datafusion::error::Result as DfResult;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ExprSchemable, LogicalPlan, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl,
    Signature, cast, lit,
};
use datafusion::optimizer::AnalyzerRule;
use serde::{Deserialize, Serialize};

use super::declaration::Type;
use super::runtime::Instance;
use super::{Declaration, Function, fold};
use crate::sql::JSON;
use crate::sql::functions::{ANY, at, build_bytes, bytes_of, encoded, internal};
use crate::sql::typing::rewrite_expressions;
use crate::words::excerpt;
use crate::{Error, ErrorKind, Result};

/// The results for a batch of rows have at most this, and four times the size of their arguments.
const SPARE_BYTES: usize = 1 << 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) enum Role {
    Call,
    /// These two are the halves of a [`fold`].
    Term,
    Fold,
}

impl Role {
    fn prefix(self) -> &'static str {
        match self {
            Self::Call => "",
            Self::Term => "term of ",
            Self::Fold => "fold of ",
        }
    }

    pub fn name(self, function: &str) -> String {
        format!("{}{function}", self.prefix())
    }

    /// The reverse of [`Self::name`].
    pub fn of(name: &str) -> (Self, &str) {
        let played = |role: Self| Some((role, name.strip_prefix(role.prefix())?));
        played(Self::Term).or(played(Self::Fold)).unwrap_or((Self::Call, name))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(in crate::sql) struct WasmUdf {
    function: Arc<Function>,
    pub(super) role: Role,
    name: String,
    /// Whether [`BindArguments`] has been at this call.
    bound: bool,
}

/// Whether any part of the expression runs a module.
pub(crate) fn calls_a_module(expr: &Expr) -> DfResult<bool> {
    expr.exists(|expr| Ok(WasmUdf::of(expr).is_some()))
}

impl WasmUdf {
    pub(super) fn new(function: Arc<Function>, role: Role) -> Self {
        Self { name: role.name(&function.declaration.name), function, role, bound: false }
    }

    pub fn into_udf(self) -> Arc<ScalarUDF> {
        Arc::new(ScalarUDF::new_from_impl(self))
    }

    pub(super) fn of(expr: &Expr) -> Option<&Self> {
        let Expr::ScalarFunction(call) = expr else { return None };
        call.func.inner().downcast_ref()
    }

    fn run(&self, arguments: &[ArrayRef]) -> Result<ArrayRef> {
        let Declaration { name, parameters, returns, .. } = &self.function.declaration;
        let (keys, arguments) = match (self.role, arguments) {
            (Role::Term, [values, description, order @ ..]) => {
                let description = bytes_of(&description.slice(0, description.len().min(1)))?;
                let description = description.iter().flatten().next().unwrap_or_default();
                let values = returns.bytes(values)?;
                return fold::terms(&values, &String::from_utf8_lossy(description), order);
            }
            (_, [arguments @ .., keys]) if self.bound => (keys, arguments),
            _ => return Err(Error::sql(format!("{name} cannot be called here"))),
        };
        // Each batch has an instance of its own, so a module that leaks does so only for that long.
        let mut instance = Instance::new(&self.function).map_err(|error| error.at(name))?;
        let given: usize = arguments.iter().map(|column| column.get_array_memory_size()).sum();
        let (mut before, mut last) = (0, (0, 0));
        let mut call = |row: usize, arguments: &[&[u8]], out: &mut Vec<u8>| {
            let called = instance.call(arguments, out).and_then(|valid| {
                // Only a row's last result is kept.
                before += if row == last.0 { 0 } else { last.1 };
                last = (row, out.len());
                if before > SPARE_BYTES + 4 * given {
                    return Err(Error::new(
                        ErrorKind::Exhausted,
                        "its results for one batch of rows exceed 1 GiB",
                    ));
                }
                match returns.misfit(out).filter(|_| valid) {
                    Some(wanted) => {
                        Err(Error::sql(format!("its result \"{}\" is not {wanted}", excerpt(out))))
                    }
                    None => Ok(valid),
                }
            });
            called.or_else(|error| {
                let place = match at(&encoded(&keys.slice(row, 1))?, 0) {
                    Some(key) => format!("on key \"{}\"", excerpt(key)),
                    None => "on a row without a key".into(),
                };
                Err(error.at(format!("function {name} failed {place}")))
            })
        };
        let mut values = Vec::new();
        let groups = arguments.first().and_then(|groups| groups.as_list_opt::<i32>());
        let terms = groups.and_then(|groups| groups.values().as_binary_opt::<i64>());
        let results = if let (Role::Fold, Some(groups), Some(terms)) = (self.role, groups, terms) {
            build_bytes(keys.len(), |row, out| {
                let ends = groups.value_offsets();
                let group = (ends[row] as usize..ends[row + 1] as usize)
                    .filter(|&term| groups.is_valid(row) && terms.is_valid(term));
                values.clear();
                values.extend(group.map(|term| terms.value(term)));
                fold::fold(&mut values, out, |arguments, out| call(row, arguments, out))
            })
        } else {
            let columns = parameters.iter().zip(arguments).map(|(of, column)| of.bytes(column));
            let columns = columns.collect::<Result<Vec<_>>>()?;
            let mut values = Vec::new();
            build_bytes(keys.len(), |row, out| {
                values.clear();
                values.extend(columns.iter().map_while(|column| at(column, row)));
                Ok(values.len() == columns.len() && call(row, &values, out)?)
            })
        };
        returns.column(results?)
    }

    fn bind(&self, mut arguments: Vec<Expr>, schema: &DFSchema, key: Expr) -> DfResult<Expr> {
        let parameters = &self.function.declaration.parameters[..];
        let typed = match self.role {
            Role::Call => parameters,
            Role::Term => &parameters[..parameters.len().min(1)],
            Role::Fold => &[],
        };
        for (index, argument) in arguments.iter_mut().enumerate() {
            *argument = match typed.get(index) {
                None if argument.get_type(schema)? == JSON => {
                    internal::JSON_ORDER.call(vec![argument.clone()])
                }
                // Anything can be bytes, as it can be a record's value.
                None | Some(Type::Bytes) => continue,
                Some(of) => cast(argument.clone(), of.data_type()),
            };
        }
        arguments.extend((self.role != Role::Term).then_some(key));
        Ok(Self { bound: true, ..self.clone() }.into_udf().call(arguments))
    }
}

impl ScalarUDFImpl for WasmUdf {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &ANY
    }

    fn return_type(&self, given: &[DataType]) -> DfResult<DataType> {
        let Declaration { name, parameters, returns, .. } = &self.function.declaration;
        match (self.role, parameters.len()) {
            (Role::Call, wanted) if !self.bound && given.len() != wanted => {
                plan_err!("wrong number of arguments: {name} takes {wanted}")
            }
            (Role::Call | Role::Fold, _) => Ok(returns.data_type()),
            (Role::Term, _) => Ok(DataType::LargeBinary),
        }
    }

    fn invoke_with_args(&self, args: ScalarFunctionArgs) -> DfResult<ColumnarValue> {
        let arguments = args.args.iter().map(|argument| argument.to_array(args.number_rows));
        Ok(ColumnarValue::Array(self.run(&arguments.collect::<DfResult<Vec<_>>>()?)?))
    }
}

/// Casts each call's arguments to the declared types, and adds the row's key for errors to name.
#[derive(Debug)]
pub(in crate::sql) struct BindArguments;

impl AnalyzerRule for BindArguments {
    fn name(&self) -> &str {
        "bind_wasm_arguments"
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> DfResult<LogicalPlan> {
        let rewritten = plan.transform_up_with_subqueries(|node| {
            if !node.expressions().iter().any(|expr| calls_a_module(expr).unwrap_or(true)) {
                return Ok(Transformed::no(node));
            }
            let schema = merge_schema(&node.inputs());
            let key = key_of(&node).unwrap_or(lit(ScalarValue::BinaryView(None)));
            rewrite_expressions(node, &schema, |expr, schema| match (WasmUdf::of(&expr), &expr) {
                (Some(udf), Expr::ScalarFunction(call)) if !udf.bound => {
                    udf.bind(call.args.clone(), schema, key.clone())
                }
                _ => Ok(expr),
            })
        });
        Ok(rewritten?.data)
    }
}

/// The column `key` of the node's input or, failing that, what the input is grouped by.
fn key_of(node: &LogicalPlan) -> Option<Expr> {
    let [input] = node.inputs()[..] else { return None };
    let columns = input.schema().columns();
    let grouped = matches!(input, LogicalPlan::Aggregate(groups) if !groups.group_expr.is_empty());
    let key = columns.iter().find(|column| column.name == "key");
    key.or(columns.first().filter(|_| grouped)).cloned().map(Expr::Column)
}
