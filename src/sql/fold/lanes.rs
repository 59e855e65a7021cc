//! Aggregates as a few words each. `min`, `max`, `first_value` and `last_value` are all one thing:
//! the greatest tuple of words, under an encoding that puts the wanted row last.

use std::array::from_fn;
use std::iter::repeat;
use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, Decimal128Array, Float64Array, Int64Array, RecordBatch,
};
use datafusion::arrow::buffer::NullBuffer;
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Decimal128Type, Float64Type, Int64Type};
use datafusion::common::DFSchema;
use datafusion::logical_expr::expr::NullTreatment;
use datafusion::logical_expr::{Expr, ExprSchemable};

use crate::Result;

const SIGN: u64 = 1 << 63;

/// The numbers are columns of the operator's input.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Lane {
    /// Gives the term `result` of the row whose terms are greatest.
    Pick {
        terms: Vec<Term>,
        result: usize,
    },
    /// Words: the low half of the sum, then its high half above a bit that says that it has a value.
    Sum(usize),
    /// Words: how many values there were, then their sum.
    FloatSum(usize),
    Count(usize),
}

/// One word, after one more that says whether it is NULL, if it can be.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Term {
    column: usize,
    least_wins: bool,
    null_wins: Option<bool>,
}

impl Term {
    fn words(&self) -> usize {
        1 + usize::from(self.null_wins.is_some())
    }

    fn flip(&self) -> u64 {
        if self.least_wins { !SIGN } else { SIGN }
    }
}

/// Rows of `width` words, which are written a column at a time.
pub(super) struct Words<'a> {
    pub rows: &'a mut [u64],
    pub width: usize,
    pub column: usize,
}

impl Words<'_> {
    /// Fills the next column with `values`, and with `of_null` where the array is NULL.
    fn put(&mut self, array: &dyn Array, of_null: u64, values: impl Iterator<Item = u64>) {
        self.rows
            .chunks_exact_mut(self.width)
            .zip(values)
            .for_each(|(row, value)| row[self.column] = value);
        if let Some(nulls) = array.logical_nulls() {
            (!nulls.inner())
                .set_indices()
                .for_each(|row| self.rows[row * self.width + self.column] = of_null);
        }
        self.column += 1;
    }
}

/// Swaps a float's bits for a signed integer in the same order, and back.
fn float_order(bits: i64) -> i64 {
    bits ^ ((bits >> 63) as u64 >> 1) as i64
}

impl Lane {
    /// The lane for an aggregate, if there is one. What it reads is added to `inputs`.
    pub fn of(
        call: &Expr,
        groups: &[Expr],
        schema: &DFSchema,
        inputs: &mut Vec<Expr>,
    ) -> Option<Self> {
        let Expr::AggregateFunction(call) = call.clone().unalias_nested().data else { return None };
        let params = &call.params;
        let ([argument], false, None) = (&params.args[..], params.distinct, &params.filter) else {
            return None;
        };
        let mut column = |expr: &Expr| {
            inputs.iter().position(|input| input == expr).unwrap_or_else(|| {
                inputs.push(expr.clone());
                inputs.len() - 1
            })
        };
        let mut term = |expr: &Expr, least_wins, null_wins| {
            let data_type = expr.get_type(schema).ok()?;
            let fits = data_type.is_signed_integer()
                || matches!(
                    data_type,
                    DataType::Timestamp(..) | DataType::Float64 | DataType::Boolean
                );
            let null_wins = expr.nullable(schema).ok()?.then_some(null_wins);
            fits.then(|| Term { column: column(expr), least_wins, null_wins })
        };
        match call.func.name() {
            name @ ("min" | "max") => {
                Some(Self::Pick { terms: vec![term(argument, name == "min", false)?], result: 0 })
            }
            name @ ("first_value" | "last_value")
                if params.null_treatment != Some(NullTreatment::IgnoreNulls) =>
            {
                let first = name == "first_value";
                let order: Vec<_> =
                    params.order_by.iter().filter(|sort| !groups.contains(&sort.expr)).collect();
                let terms = order
                    .iter()
                    .map(|sort| term(&sort.expr, sort.asc == first, sort.nulls_first == first));
                let mut terms = terms.collect::<Option<Vec<_>>>()?;
                let result =
                    order.iter().position(|sort| sort.expr == *argument).unwrap_or(terms.len());
                if result == terms.len() {
                    terms.push(term(argument, false, false)?);
                }
                Some(Self::Pick { terms, result })
            }
            "sum" => match (argument, argument.get_type(schema).ok()?) {
                (Expr::Cast(cast), DataType::Decimal128(38, 0))
                    if cast.expr.get_type(schema).ok()? == DataType::Int64 =>
                {
                    Some(Self::Sum(column(&cast.expr)))
                }
                (_, DataType::Decimal128(..)) => Some(Self::Sum(column(argument))),
                (_, DataType::Float64) => Some(Self::FloatSum(column(argument))),
                _ => None,
            },
            "count" => Some(Self::Count(column(argument))),
            _ => None,
        }
    }

    pub fn words(&self) -> usize {
        match self {
            Self::Pick { terms, .. } => terms.iter().map(Term::words).sum(),
            Self::Sum(_) | Self::FloatSum(_) => 2,
            Self::Count(_) => 1,
        }
    }

    /// Writes the lane's words for each row of a batch.
    pub fn encode(&self, batch: &RecordBatch, mut words: Words<'_>) -> Result<()> {
        match *self {
            Self::Pick { ref terms, .. } => {
                for term in terms {
                    let (array, flip) = (batch.column(term.column), term.flip());
                    if let Some(null_wins) = term.null_wins {
                        words.put(array, null_wins.into(), repeat((!null_wins).into()));
                    }
                    if let Some(floats) = array.as_primitive_opt::<Float64Type>() {
                        words.put(
                            array,
                            0,
                            floats
                                .values()
                                .iter()
                                .map(|v| float_order(v.to_bits() as i64) as u64 ^ flip),
                        );
                    } else {
                        let integers = cast(array, &DataType::Int64)?;
                        words.put(
                            array,
                            0,
                            integers
                                .as_primitive::<Int64Type>()
                                .values()
                                .iter()
                                .map(|&v| v as u64 ^ flip),
                        );
                    }
                }
            }
            Self::Count(column) => words.put(batch.column(column), 0, repeat(1)),
            Self::Sum(column) | Self::FloatSum(column) => {
                let array = batch.column(column);
                let high = |high: i64| (high as u64) << 1 | 1;
                if let Some(floats) = array.as_primitive_opt::<Float64Type>() {
                    words.put(array, 0, repeat(1));
                    words.put(array, 0, floats.values().iter().map(|v| v.to_bits()));
                } else if let Some(integers) = array.as_primitive_opt::<Int64Type>() {
                    words.put(array, 0, integers.values().iter().map(|&v| v as u64));
                    words.put(array, 0, integers.values().iter().map(|&v| high(v >> 63)));
                } else {
                    let decimals = array.as_primitive::<Decimal128Type>().values();
                    words.put(array, 0, decimals.iter().map(|&v| v as u64));
                    words.put(array, 0, decimals.iter().map(|&v| high((v >> 64) as i64)));
                }
            }
        }
        Ok(())
    }

    /// Folds the lane's words of rows, or of other states, into states. Each pair is a place in
    /// `states` and one in `rows`.
    #[inline(always)]
    pub fn fold(
        &self,
        states: &mut [u64],
        rows: &[u64],
        pairs: impl Iterator<Item = (usize, usize)>,
    ) {
        #[inline(always)]
        fn each<const N: usize>(
            (states, rows): (&mut [u64], &[u64]),
            pairs: impl Iterator<Item = (usize, usize)>,
            fold: impl Fn([u64; N], [u64; N]) -> [u64; N],
        ) {
            for (to, from) in pairs {
                let (state, row) = (&mut states[to..to + N], &rows[from..from + N]);
                let folded = fold(from_fn(|at| state[at]), from_fn(|at| row[at]));
                state.copy_from_slice(&folded);
            }
        }
        let wide = |high: u64, low: u64| u128::from(high) << 64 | u128::from(low);
        match (self, self.words()) {
            (Self::Pick { .. }, 1) => each((states, rows), pairs, |[a], [b]| [a.max(b)]),
            (Self::Pick { .. }, 2) => each((states, rows), pairs, |[a, b], [c, d]| {
                let most = wide(a, b).max(wide(c, d));
                [(most >> 64) as u64, most as u64]
            }),
            (Self::Pick { .. }, words) => pairs.for_each(|(to, from)| {
                let (state, row) = (&mut states[to..to + words], &rows[from..from + words]);
                // A choice by masks, since which row wins is not a thing to be predicted.
                let order = |wins, (a, b): (&u64, &u64)| (b > a) | (b == a) & wins;
                let wins = u64::from(state.iter().zip(row).rev().fold(false, order)).wrapping_neg();
                state.iter_mut().zip(row).for_each(|(a, b)| *a ^= (*a ^ b) & wins);
            }),
            // No 64-bit values or decimals of up to 18 digits can overflow this, and others do not come here.
            (Self::Sum(_), _) => each((states, rows), pairs, |[low, high], [other, above]| {
                let sum = wide(high >> 1, low).wrapping_add(wide(above >> 1, other));
                [sum as u64, ((sum >> 64) as u64) << 1 | (high | above) & 1]
            }),
            (Self::FloatSum(_), _) => each((states, rows), pairs, |[count, sum], [more, other]| {
                [count + more, (f64::from_bits(sum) + f64::from_bits(other)).to_bits()]
            }),
            (Self::Count(_), _) => each((states, rows), pairs, |[count], [more]| [count + more]),
        }
    }

    /// The results, from states that each start with this lane's words.
    pub fn finish<'a>(
        &self,
        states: impl Iterator<Item = &'a [u64]> + Clone,
        data_type: &DataType,
    ) -> Result<ArrayRef> {
        let word = |at: usize| states.clone().map(move |state| state[at]);
        let unless =
            |at: usize, null: u64| Some(word(at).map(|word| word != null).collect::<NullBuffer>());
        Ok(match self {
            Self::Pick { terms, result } => {
                let term = &terms[*result];
                let at: usize = terms[..*result].iter().map(Term::words).sum();
                let nulls = term.null_wins.and_then(|null_wins| unless(at, null_wins.into()));
                let values = word(at + term.words() - 1).map(|word| (word ^ term.flip()) as i64);
                match data_type {
                    DataType::Float64 => Arc::new(Float64Array::new(
                        values.map(|v| f64::from_bits(float_order(v) as u64)).collect(),
                        nulls,
                    )),
                    _ => cast(&Int64Array::new(values.collect(), nulls), data_type)?,
                }
            }
            Self::Sum(_) => {
                let sums = word(0)
                    .zip(word(1))
                    .map(|(low, high)| i128::from(high as i64 >> 1) << 64 | i128::from(low));
                let nulls = word(1).map(|high| high & 1 == 1).collect();
                Arc::new(
                    Decimal128Array::new(sums.collect(), Some(nulls))
                        .with_data_type(data_type.clone()),
                )
            }
            Self::FloatSum(_) => {
                Arc::new(Float64Array::new(word(1).map(f64::from_bits).collect(), unless(0, 0)))
            }
            Self::Count(_) => {
                Arc::new(Int64Array::from_iter_values(word(0).map(|count| count as i64)))
            }
        })
    }
}
