//! What a condition can come to over a run of records, judged by their statistics alone.

use datafusion::arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{Expr, Operator};

use super::view::View;
use crate::log::segment::Stats;

/// The results that a condition can have. It errs towards more of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Outcomes {
    pub true_: bool,
    false_: bool,
    null: bool,
}

impl Outcomes {
    const ANY: Self = Self { true_: true, false_: true, null: true };
    const TRUE: Self = Self { true_: true, false_: false, null: false };

    pub fn always(self) -> bool {
        self == Self::TRUE
    }

    fn not(self) -> Self {
        Self { true_: self.false_, false_: self.true_, ..self }
    }

    fn and(self, other: Self) -> Self {
        let null = |a: Self, b: Self| a.null && (b.null || b.true_);
        Self {
            true_: self.true_ && other.true_,
            false_: self.false_ || other.false_,
            null: null(self, other) || null(other, self),
        }
    }

    fn or(self, other: Self) -> Self {
        self.not().and(other.not()).not()
    }
}

/// The values that an integer or an instant can have. Instants are in nanoseconds.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Bounds {
    /// `None` where every value is NULL.
    pub range: Option<(i128, i128)>,
    nullable: bool,
    pub instant: bool,
}

pub(crate) const NANOS_PER_MILLI: i128 = 1_000_000;

impl Bounds {
    fn integers(min: i64, max: i64) -> Self {
        Self { range: Some((min.into(), max.into())), nullable: false, instant: false }
    }

    fn instants(min: i64, max: i64, nanoseconds: i128) -> Self {
        let range = Some((i128::from(min) * nanoseconds, i128::from(max) * nanoseconds));
        Self { range, nullable: false, instant: true }
    }

    fn compare(self, operator: Operator, other: Self) -> Outcomes {
        let null = self.nullable || other.nullable;
        let (Some((min, max)), Some((other_min, other_max))) = (self.range, other.range) else {
            return Outcomes { true_: false, false_: false, null };
        };
        let (less, greater) = (min < other_max, max > other_min);
        let equal = min <= other_max && max >= other_min;
        let (true_, false_) = match operator {
            _ if self.instant != other.instant => return Outcomes::ANY,
            Operator::Eq => (equal, less || greater),
            Operator::NotEq => (less || greater, equal),
            Operator::Lt => (less, equal || greater),
            Operator::LtEq => (less || equal, greater),
            Operator::Gt => (greater, less || equal),
            Operator::GtEq => (greater || equal, less),
            _ => return Outcomes::ANY,
        };
        Outcomes { true_, false_, null }
    }
}

/// Records of a view that have these statistics, or any subset of them.
#[derive(Clone, Copy)]
pub(crate) struct Facts<'a>(pub &'a View, pub &'a Stats);

impl Facts<'_> {
    /// What the conditions come to together.
    pub fn judge<'e>(self, conditions: impl IntoIterator<Item = &'e Expr>) -> Outcomes {
        conditions
            .into_iter()
            .fold(Outcomes::TRUE, |all, condition| all.and(self.outcomes(condition)))
    }

    fn outcomes(self, condition: &Expr) -> Outcomes {
        let compare =
            |left: &Expr, operator, right: &Expr| match (self.bounds(left), self.bounds(right)) {
                (Some(left), Some(right)) => left.compare(operator, right),
                _ => Outcomes::ANY,
            };
        let is_true = |inner: &Expr| {
            let inner = self.outcomes(inner);
            Outcomes { true_: inner.true_, false_: inner.false_ || inner.null, null: false }
        };
        match condition {
            Expr::Literal(ScalarValue::Boolean(value), _) => Outcomes {
                true_: *value == Some(true),
                false_: *value == Some(false),
                null: value.is_none(),
            },
            Expr::Not(inner) => self.outcomes(inner).not(),
            Expr::IsTrue(inner) => is_true(inner),
            Expr::IsNotTrue(inner) => is_true(inner).not(),
            Expr::IsNull(inner) => self.is_null(inner),
            Expr::IsNotNull(inner) => self.is_null(inner).not(),
            Expr::BinaryExpr(binary) => match binary.op {
                Operator::And => self.outcomes(&binary.left).and(self.outcomes(&binary.right)),
                Operator::Or => self.outcomes(&binary.left).or(self.outcomes(&binary.right)),
                operator @ (Operator::Eq
                | Operator::NotEq
                | Operator::Lt
                | Operator::LtEq
                | Operator::Gt
                | Operator::GtEq) => compare(&binary.left, operator, &binary.right),
                _ => Outcomes::ANY,
            },
            Expr::InList(list) => {
                let each = list.list.iter().map(|item| compare(&list.expr, Operator::Eq, item));
                let any = each.fold(Outcomes::TRUE.not(), Outcomes::or);
                if list.negated { any.not() } else { any }
            }
            _ => Outcomes::ANY,
        }
    }

    fn is_null(self, expr: &Expr) -> Outcomes {
        let counted = |nulls: u64| (nulls > 0, nulls < self.1.records);
        let (true_, false_) = match expr.try_as_col().map(|column| column.name.as_str()) {
            Some("key") => counted(self.1.keyless),
            Some("value" | "body") => counted(self.1.tombstones),
            _ => self.bounds(expr).map_or((true, true), |b| (b.nullable, b.range.is_some())),
        };
        Outcomes { true_, false_, null: false }
    }

    pub fn bounds(self, expr: &Expr) -> Option<Bounds> {
        let Self(view, stats) = self;
        let millis = |min, max| Bounds::instants(min, max, NANOS_PER_MILLI);
        Some(match expr {
            Expr::Column(column) => match column.name.as_str() {
                "partition" => Bounds::integers(view.partition.into(), view.partition.into()),
                "offset" => Bounds::integers(stats.first_offset, stats.last_offset),
                "timestamp" => millis(stats.min_timestamp, stats.max_timestamp),
                "appended_at" => millis(stats.min_appended_at, stats.max_appended_at),
                "cleaned_at" => {
                    let mark =
                        |offset: i64| view.cleaned.partition_point(|&(end, _)| end <= offset);
                    let (first, last) = (mark(stats.first_offset), mark(stats.last_offset));
                    let marks = view.cleaned.iter().take(last + 1).skip(first).map(|&(_, at)| at);
                    let range =
                        marks.clone().min().zip(marks.max()).and_then(|(a, b)| millis(a, b).range);
                    Bounds { range, nullable: last == view.cleaned.len(), instant: true }
                }
                _ => return None,
            },
            Expr::Literal(value, _) => match *value {
                ScalarValue::Int32(Some(n)) => Bounds::integers(n.into(), n.into()),
                ScalarValue::Int64(Some(n)) => Bounds::integers(n, n),
                ScalarValue::TimestampMillisecond(Some(n), _) => millis(n, n),
                ScalarValue::TimestampMicrosecond(Some(n), _) => Bounds::instants(n, n, 1000),
                ScalarValue::TimestampNanosecond(Some(n), _) => Bounds::instants(n, n, 1),
                _ => return None,
            },
            // Only a cast that loses nothing leaves the bounds as they are.
            Expr::Cast(cast) => {
                self.bounds(&cast.expr).filter(|inner| match cast.field.data_type() {
                    DataType::Int64 => !inner.instant,
                    DataType::Timestamp(unit, _) => {
                        inner.instant
                            && *unit != TimeUnit::Second
                            && cast.expr.try_as_col().is_some()
                    }
                    _ => false,
                })?
            }
            Expr::ScalarFunction(call) if call.name() == "least" => {
                let mut names: Vec<_> =
                    call.args.iter().map(|a| Some(a.try_as_col()?.name.as_str())).collect();
                names.sort();
                (names == [Some("appended_at"), Some("timestamp")])
                    .then(|| millis(stats.min_age_from, stats.max_age_from))?
            }
            _ => return None,
        })
    }
}
