//! Schema inference: the narrowest type that holds for every value seen.
//!
//! Shapes form a lattice, so chunks of an input are observed side by side and merged afterwards.

use datafusion::arrow::array::AsArray;
use datafusion::arrow::datatypes::{DataType, Field, Fields, TimeUnit};
use futures::{StreamExt, TryStreamExt};

use super::digits::Digits;
use super::token::{self, Member};
use crate::log::{Topic, ahead};
use crate::sql::{JSON, Schema, json};
use crate::{Error, Result};

/// The most fields that inference gives a topic. The rest stay readable, as JSON.
const TOP_FIELDS: usize = 1000;
/// A nested object with more names than this is used as a map, and becomes JSON.
const NESTED_FIELDS: usize = 250;
/// Deeper values become JSON.
const DEPTH: usize = 8;

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) enum Shape {
    /// Nothing but nulls so far.
    #[default]
    Unknown,
    Boolean,
    Number(Digits),
    Date,
    Timestamp,
    Text,
    /// The input declares the type.
    Declared(DataType),
    List(Box<Shape>),
    Object(Object),
    Mixed,
}

impl Shape {
    fn observe(&mut self, value: &[u8], depth: usize) {
        match (value.first(), &mut *self) {
            (None | Some(b'n'), _) | (_, Self::Mixed) | (Some(b'"'), Self::Text) => {}
            (Some(b'-' | b'0'..=b'9'), Self::Number(digits)) => digits.observe(value),
            (Some(b'"'), _) => self.merge(Self::of_string(&value[1..value.len() - 1])),
            (Some(b't' | b'f'), _) => self.merge(Self::Boolean),
            (Some(b'['), Self::List(item)) => {
                json::elements(value, |element| item.observe(element, depth + 1));
            }
            (Some(b'{'), Self::Object(object)) => {
                let mut next = 0;
                json::members(value, |name, value| {
                    if let Some(shape) = object.field(name, &mut next, NESTED_FIELDS) {
                        shape.observe(value, depth + 1);
                    }
                });
                if object.overflowed {
                    *self = Self::Mixed;
                }
            }
            (Some(first), Self::Unknown) => {
                *self = match first {
                    b'[' | b'{' if depth >= DEPTH => Self::Mixed,
                    b'[' => Self::List(Box::default()),
                    b'{' => Self::Object(Object::default()),
                    _ => Self::Number(Digits::default()),
                };
                self.observe(value, depth);
            }
            _ => *self = Self::Mixed,
        }
    }

    /// Only RFC 3339 counts as an instant in JSON, and only as far as microseconds.
    fn of_string(text: &[u8]) -> Self {
        if !matches!(text, [_, _, _, _, b'-', _, _, b'-', _, _, ..]) {
            return Self::Text;
        }
        let Ok(text) = str::from_utf8(text) else { return Self::Text };
        match chrono::DateTime::parse_from_rfc3339(text) {
            Ok(instant) if instant.timestamp_subsec_nanos() % 1000 == 0 => Self::Timestamp,
            _ if text.len() == 10 && text.parse::<chrono::NaiveDate>().is_ok() => Self::Date,
            _ => Self::Text,
        }
    }

    pub fn merge(&mut self, other: Self) {
        match (&mut *self, other) {
            (_, Self::Unknown) => {}
            (Self::Unknown, other) => *self = other,
            (Self::Number(digits), Self::Number(more)) => digits.merge(more),
            (Self::List(item), Self::List(more)) => item.merge(*more),
            (Self::Object(object), Self::Object(more)) => {
                object.merge(more, NESTED_FIELDS);
                if object.overflowed {
                    *self = Self::Mixed;
                }
            }
            (this, other) if *this == other => {}
            (
                Self::Date | Self::Timestamp | Self::Text,
                Self::Date | Self::Timestamp | Self::Text,
            ) => {
                *self = Self::Text;
            }
            (this, other) if this.data_type() == other.data_type() && this.data_type() != JSON => {
                *self = Self::Declared(other.data_type());
            }
            _ => *self = Self::Mixed,
        }
    }

    pub fn data_type(&self) -> DataType {
        match self {
            Self::Boolean => DataType::Boolean,
            Self::Number(digits) => digits.data_type().unwrap_or(JSON),
            Self::Date => DataType::Date32,
            Self::Timestamp => DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into())),
            Self::Text => DataType::Utf8View,
            Self::Declared(data_type) => data_type.clone(),
            Self::List(item) if **item != Self::Unknown => {
                DataType::new_list(item.data_type(), true)
            }
            Self::Object(object) if !object.fields.is_empty() => DataType::Struct(object.fields()),
            Self::List(_) | Self::Object(_) | Self::Unknown | Self::Mixed => JSON,
        }
    }
}

/// Names are so short that a call to `memcmp` would cost more than comparing them here.
fn same(a: &[u8], b: &[u8]) -> bool {
    a.len() == b.len() && a.iter().zip(b).all(|(a, b)| a == b)
}

/// The fields of an object, in order of first sight.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Object {
    fields: Vec<(Vec<u8>, Shape)>,
    overflowed: bool,
}

impl Object {
    /// The shape of a field. Members mostly come in the same order, so the search starts at `next`.
    fn field(&mut self, name: &[u8], next: &mut usize, limit: usize) -> Option<&mut Shape> {
        let known =
            (*next..self.fields.len()).chain(0..*next).find(|&i| same(&self.fields[i].0, name));
        let index = known.unwrap_or(self.fields.len());
        if index == limit {
            self.overflowed = true;
            return None;
        }
        if known.is_none() {
            self.fields.push((name.to_vec(), Shape::Unknown));
        }
        *next = index + 1;
        Some(&mut self.fields[index].1)
    }

    fn merge(&mut self, other: Self, limit: usize) {
        self.overflowed |= other.overflowed;
        let mut next = 0;
        for (name, more) in other.fields {
            if let Some(shape) = self.field(&name, &mut next, limit) {
                shape.merge(more);
            }
        }
    }

    fn fields(&self) -> Fields {
        let field = |(name, shape): &(Vec<u8>, Shape)| {
            Field::new(String::from_utf8_lossy(name), shape.data_type(), true)
        };
        self.fields.iter().map(field).collect()
    }
}

/// The schema of a topic's values, as far as they have been seen.
#[derive(Clone, Debug, Default)]
pub(super) struct Inference {
    root: Object,
    objects: u64,
    others: u64,
}

impl Inference {
    /// Takes in a value: its members, or `None` if it is not a JSON object.
    pub fn observe(&mut self, members: Option<&[Member]>) {
        match members {
            Some(members) => {
                self.objects += 1;
                let mut next = 0;
                for member in members {
                    if let Some(shape) = self.root.field(&member.name, &mut next, TOP_FIELDS) {
                        shape.observe(member.value, 0);
                    }
                }
            }
            None => self.others += 1,
        }
    }

    /// The columns of an input that knows its own types.
    pub fn declared(columns: impl IntoIterator<Item = (String, Shape)>) -> Self {
        let fields = columns.into_iter().map(|(name, shape)| (name.into_bytes(), shape)).collect();
        Self { root: Object { fields, overflowed: false }, objects: 1, others: 0 }
    }

    pub fn merge(&mut self, other: Self) {
        self.root.merge(other.root, TOP_FIELDS);
        self.objects += other.objects;
        self.others += other.others;
    }

    /// `None` unless at least half of the values are JSON objects, and they have fields.
    pub fn schema(&self) -> Result<Option<Schema>> {
        let fields = self.root.fields();
        if fields.is_empty() || self.objects < self.others {
            return Ok(None);
        }
        Schema::from_fields(fields).map(Some)
    }

    /// What the schema does not cover.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        if self.others > 0 {
            let count = crate::words::counted(self.others, "value");
            warnings
                .push(format!("the schema does not describe what is not a JSON object: {count}"));
        }
        if self.root.overflowed {
            warnings.push(format!(
                "the schema has only the first {TOP_FIELDS} fields; the rest read as JSON"
            ));
        }
        warnings
    }
}

impl Topic {
    /// The schema that holds for every value in the log.
    pub(crate) async fn infer_schema(&self) -> Result<Schema> {
        if let Some(codec) = crate::sql::avro::Codec::new(&self.config().avro)? {
            return Schema::parse(&codec.columns()?);
        }
        let observe = |batch: Result<datafusion::arrow::array::RecordBatch>| async move {
            let batch = batch?;
            let task = tokio::task::spawn_blocking(move || {
                let mut inference = Inference::default();
                let values = batch.column_by_name("value").and_then(|c| c.as_binary_view_opt());
                for value in values.into_iter().flatten().flatten() {
                    inference.observe(token::object(value).as_deref());
                }
                inference
            });
            Ok::<_, Error>(task.await?)
        };
        let mut parts = ahead(self.store().threads(), self.records(None, None).await?.map(observe));
        let mut inference = Inference::default();
        while let Some(part) = parts.try_next().await? {
            inference.merge(part);
        }
        inference.schema()?.ok_or_else(|| {
            Error::invalid(format!(
                "topic {}: cannot infer a schema from {} and {}; declare one with --schema COLUMNS",
                self.name(),
                crate::words::counted(inference.objects, "JSON object"),
                crate::words::counted(inference.others, "other value"),
            ))
        })
    }
}
