//! The types that an export's columns take in Parquet.
//!
//! Keys and values are bytes, but nearly always text, and that is how people want to read them.
//! In Parquet the two differ only by a mark in the footer, so the choice waits until every row has
//! been seen: a column is marked as text, or as JSON, only if all of it is.

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use datafusion::arrow::compute::{CastOptions, cast_with_options};
use datafusion::arrow::datatypes::{
    DataType, Field, FieldRef, Fields, Schema, SchemaRef, TimeUnit,
};

use crate::Result;
use crate::formats::token::quoted_start;
use crate::sql::{JSON, json};

/// What the values of a leaf column are, from the least to the most specific.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Content {
    /// Whatever its Arrow type says: bytes, if that is a binary type.
    Plain,
    Text,
    Json,
}

pub(super) struct Columns {
    /// What is handed to the Parquet writer.
    pub schema: SchemaRef,
    /// The most that each leaf can turn out to be.
    pub hopes: Vec<Content>,
    pub warnings: Vec<String>,
}

impl Columns {
    /// Record bytes come as `BinaryView`. A field declared BYTEA is `Binary`, and stays bytes.
    pub fn new(input: &Schema) -> Self {
        let (mut hopes, mut warnings, mut taken) = (Vec::new(), Vec::new(), BTreeSet::new());
        let mut fields = Vec::new();
        for (index, field) in input.fields().iter().enumerate() {
            let mut name = field.name().clone();
            while name.is_empty() || !taken.insert(name.clone()) {
                name = format!("{name}_{}", index + 1);
            }
            if name != *field.name() {
                let (old, new) =
                    (quoted_start(field.name().as_bytes()), quoted_start(name.as_bytes()));
                warnings.push(format!(
                    "column {} cannot be called {old}, and is written as {new}",
                    index + 1
                ));
            }
            let is_headers = matches!(field.data_type(), DataType::List(item)
                if *item.data_type() == DataType::Struct(crate::log::segment::header_fields()));
            let data_type = map_leaves(field.data_type(), &mut |leaf| {
                let leaf = writable(leaf);
                hopes.push(match leaf {
                    DataType::BinaryView => Content::Text,
                    DataType::Binary if is_headers => Content::Text,
                    _ if leaf == JSON => Content::Json,
                    _ => Content::Plain,
                });
                leaf
            });
            fields.push(Field::new(name, data_type, true));
        }
        Self { schema: Arc::new(Schema::new(fields)), hopes, warnings }
    }

    /// The batch's columns in the writer's types. Lowers `found` to what their leaves really hold.
    pub fn conform(&self, batch: &RecordBatch, found: &mut [Content]) -> Result<Vec<ArrayRef>> {
        let strict = CastOptions { safe: false, ..CastOptions::default() };
        let mut found = found.iter_mut();
        let conform = |(array, field): (&ArrayRef, &FieldRef)| {
            let array = cast_with_options(array, field.data_type(), &strict)?;
            each_leaf(&array, &mut |leaf| {
                if let Some(content) = found.next() {
                    *content = content_of(leaf, *content);
                }
            });
            Ok(array)
        };
        batch.columns().iter().zip(self.schema.fields()).map(conform).collect()
    }

    /// The schema for readers, in the plain Arrow types that every one of them knows.
    pub fn published(&self, found: &[Content]) -> Schema {
        let mut found = found.iter();
        let mut publish = |leaf: &DataType| match (found.next(), leaf) {
            (Some(Content::Text | Content::Json), _) | (_, DataType::Utf8View) => DataType::Utf8,
            (_, DataType::BinaryView) => DataType::Binary,
            _ => leaf.clone(),
        };
        let fields = self.schema.fields().iter().map(|field| map_field(field, &mut publish));
        Schema::new(fields.collect::<Fields>())
    }
}

/// The nearest type that Parquet has.
fn writable(leaf: &DataType) -> DataType {
    match leaf {
        DataType::Dictionary(_, values) => writable(values),
        DataType::Timestamp(TimeUnit::Second, zone) => {
            DataType::Timestamp(TimeUnit::Millisecond, zone.clone())
        }
        DataType::Time32(_) => DataType::Time64(TimeUnit::Microsecond),
        DataType::Date64 => DataType::Date32,
        DataType::Interval(_) | DataType::Duration(_) | DataType::Null => DataType::Utf8View,
        other => other.clone(),
    }
}

fn map_leaves(data_type: &DataType, map: &mut dyn FnMut(&DataType) -> DataType) -> DataType {
    match data_type {
        DataType::Struct(fields) => {
            DataType::Struct(fields.iter().map(|field| map_field(field, map)).collect())
        }
        DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _) => {
            DataType::List(map_field(item, map))
        }
        DataType::Map(entries, sorted) => DataType::Map(map_field(entries, map), *sorted),
        leaf => map(leaf),
    }
}

fn map_field(field: &Field, map: &mut dyn FnMut(&DataType) -> DataType) -> FieldRef {
    Arc::new(Field::new(field.name(), map_leaves(field.data_type(), map), field.is_nullable()))
}

/// Visits the leaves in the order of [`map_leaves`], each cut to the rows of `array`.
fn each_leaf(array: &dyn Array, visit: &mut dyn FnMut(&dyn Array)) {
    let within = |values: &dyn Array, bounds: &[i32]| {
        let (start, end) = (bounds[0] as usize, bounds[bounds.len() - 1] as usize);
        values.slice(start, end - start)
    };
    if let Some(fields) = array.as_struct_opt() {
        fields.columns().iter().for_each(|column| each_leaf(column, visit));
    } else if let Some(list) = array.as_list_opt::<i32>() {
        each_leaf(&within(list.values(), list.value_offsets()), visit);
    } else if let Some(map) = array.as_map_opt() {
        each_leaf(&within(map.entries(), map.value_offsets()), visit);
    } else {
        visit(array);
    }
}

fn content_of(leaf: &dyn Array, so_far: Content) -> Content {
    let is_text = |bytes: &[u8]| bytes.is_ascii() || simdutf8::basic::from_utf8(bytes).is_ok();
    let (holds, otherwise) = match (so_far, leaf.data_type()) {
        (Content::Text, DataType::BinaryView) => {
            (leaf.as_binary_view().iter().flatten().all(is_text), Content::Plain)
        }
        (Content::Text, DataType::Binary) => {
            (leaf.as_binary::<i32>().iter().flatten().all(is_text), Content::Plain)
        }
        (Content::Json, DataType::LargeUtf8) => (
            leaf.as_string::<i64>().iter().flatten().all(|text| json::validate(text.as_bytes())),
            Content::Text,
        ),
        _ => return so_far,
    };
    if holds { so_far } else { otherwise }
}

/// About how large a batch is before encoding.
pub(super) fn plain_bytes(batch: &RecordBatch) -> usize {
    let mut bytes = 0;
    for column in batch.columns() {
        each_leaf(column, &mut |leaf| {
            bytes += match (leaf.as_binary_view_opt(), leaf.as_string_view_opt()) {
                (Some(views), _) => views.total_bytes_len() + 4 * leaf.len(),
                (_, Some(views)) => views.total_bytes_len() + 4 * leaf.len(),
                _ => leaf.to_data().get_slice_memory_size().unwrap_or(0),
            };
        });
    }
    bytes
}

/// The batch with its views in buffers of their own.
pub(super) fn compacted(batch: &RecordBatch) -> Result<RecordBatch> {
    let compact = |column: &ArrayRef| -> ArrayRef {
        match (column.as_binary_view_opt(), column.as_string_view_opt()) {
            (Some(views), _) => Arc::new(views.gc()),
            (_, Some(views)) => Arc::new(views.gc()),
            _ => column.clone(),
        }
    };
    Ok(RecordBatch::try_new(batch.schema(), batch.columns().iter().map(compact).collect())?)
}
