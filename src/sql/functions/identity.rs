//! One of the dialect's functions without its code, as it travels in a plan.

use std::sync::Arc;

use datafusion::logical_expr::ScalarUDF;
use serde::{Deserialize, Serialize};

use super::{Function, Returns, documents, internal, of_the_clock, records};

#[derive(Serialize, Deserialize)]
pub(crate) struct Identity {
    name: String,
    returns: Returns,
    bound: Option<i64>,
}

impl Function {
    pub fn identity(&self) -> Identity {
        Identity { name: self.name.into(), returns: self.returns.clone(), bound: self.bound }
    }
}

impl Identity {
    pub fn udf(self) -> Option<Arc<ScalarUDF>> {
        if let Some(now) = self.bound {
            return of_the_clock(&self.name, now);
        }
        let mut all = documents::ALL.into_iter().chain(records::ALL).chain(internal::ALL);
        let function = all.find(|function| function.name == self.name)?;
        Some(Function { returns: self.returns, ..function.clone() }.udf())
    }
}
