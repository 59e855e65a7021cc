//! Parquet: records where the columns are those of a record, else rows, each written as JSON.

use std::fs::File;
use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, BinaryViewArray, Int64Array, RecordBatch, StringViewArray,
};
use datafusion::arrow::compute::{CastOptions, cast_with_options};
use datafusion::arrow::datatypes::{DataType, FieldRef, Fields, Int64Type, Schema, TimeUnit};
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder,
};
use parquet::basic::{ConvertedType, LogicalType};
use parquet::schema::types::ColumnDescPtr;

use super::batch::{Batch, Parsed, Record, Rules};
use super::options::Format;
use super::select::{Selector, same_name};
use crate::formats::infer::{Inference, Shape};
use crate::sql::{JSON, json};
use crate::{Error, Result};

const RECORD_COLUMNS: [&str; 8] =
    ["partition", "offset", "timestamp", "key", "value", "headers", "appended_at", "cleaned_at"];
const BATCH_BYTES: i64 = 1024 * 1024;
const BATCH_ROWS: i64 = 4096;

/// A file's footer, and what its columns are taken for.
#[derive(Clone)]
pub(super) struct Footer {
    metadata: ArrowReaderMetadata,
    pub is_dump: bool,
    /// The columns of UUIDs, which people know as text.
    uuids: Vec<String>,
}

/// Adds the row with this index.
type Push<'a> = Box<dyn FnMut(usize, &mut Batch) -> Result<()> + 'a>;

fn damaged(error: impl std::fmt::Display) -> Error {
    Error::invalid(format!("not a readable Parquet file: {error}"))
}

impl Footer {
    pub fn read(file: &File, rules: &Rules) -> Result<Self> {
        let options = ArrowReaderOptions::new().with_skip_arrow_metadata(true);
        let plain = ArrowReaderMetadata::load(file, options).map_err(damaged)?;
        let mut leaves = plain.parquet_schema().columns().iter();
        let fields: Fields =
            plain.schema().fields().iter().map(|field| hint(field, &mut leaves)).collect();
        let options = ArrowReaderOptions::new().with_schema(Arc::new(Schema::new(fields)));
        let metadata =
            ArrowReaderMetadata::try_new(plain.metadata().clone(), options).map_err(damaged)?;
        let uuids = (plain.parquet_schema().root_schema().get_fields().iter())
            .filter(|field| field.get_basic_info().logical_type_ref() == Some(&LogicalType::Uuid))
            .map(|field| field.name().to_owned());
        let mut footer = Self { metadata, is_dump: false, uuids: uuids.collect() };
        let names = footer.names();
        let has = |name: &str| names.iter().any(|column| column == name);
        let as_rows = rules.options.format == Some(Format::Jsonl)
            || rules.key.as_ref().is_some_and(|key| key.could_fit(&names));
        footer.is_dump =
            !as_rows && names.iter().all(|name| RECORD_COLUMNS.contains(&name.as_str()));
        if footer.is_dump && !has("value") {
            if has("key") || has("offset") {
                return Err(Error::invalid(
                    "the file has a record's columns but no `value`; if these are plain rows, pass --format rows",
                ));
            }
            footer.is_dump = false;
        }
        Ok(footer)
    }

    pub fn names(&self) -> Vec<String> {
        self.metadata.schema().fields().iter().map(|field| field.name().clone()).collect()
    }

    pub fn rows(&self) -> u64 {
        self.metadata.metadata().file_metadata().num_rows().max(0) as u64
    }

    /// The types of the rows' fields.
    pub fn inference(&self) -> Inference {
        let shape = |field: &FieldRef| match self.uuids.contains(field.name()) {
            true => Shape::Text,
            false => Shape::Declared(field.data_type().clone()),
        };
        let fields = self.metadata.schema().fields().iter();
        Inference::declared(fields.map(|field| (field.name().clone(), shape(field))))
    }

    /// The file's batches, each with the number of rows before it.
    pub fn batches(
        &self,
        file: File,
    ) -> Result<impl Iterator<Item = Result<(u64, RecordBatch)>> + Send + use<>> {
        let groups = self.metadata.metadata().row_groups().iter();
        let widest = groups.map(|group| group.total_byte_size() / group.num_rows().max(1)).max();
        let rows = (BATCH_BYTES / widest.unwrap_or(1).max(1)).clamp(1, BATCH_ROWS);
        let builder =
            ParquetRecordBatchReaderBuilder::new_with_metadata(file, self.metadata.clone());
        let mut before = 0;
        Ok(builder.with_batch_size(rows as usize).build().map_err(damaged)?.map(move |batch| {
            let batch = batch.map_err(damaged)?;
            before += batch.num_rows() as u64;
            Ok((before - batch.num_rows() as u64, batch))
        }))
    }

    pub fn parse(&self, before: u64, input: &RecordBatch, rules: &Rules) -> Result<Parsed> {
        let input = &self.with_uuids_as_text(input)?;
        // In a row's JSON bytes are base64, so a key of bytes is taken from the column instead.
        let mut rules = rules.clone();
        let mut columns = input.schema_ref().fields().iter().zip(input.columns());
        let keys = columns.find(|(field, _)| {
            matches!(field.data_type(), DataType::Binary | DataType::FixedSizeBinary(_))
                && rules.key.take_if(|key| same_name(&key.spelled, field.name())).is_some()
        });
        let keys = keys.map(|(_, column)| bytes(column)).transpose()?;
        // Named by --timestamp, a record's own column need not be in milliseconds.
        let own_time = |time: &mut Selector| {
            self.is_dump && time.names("timestamp") && input.column_by_name("timestamp").is_some()
        };
        let any_unit = rules.timestamp.take_if(own_time).is_some() || rules.options.epoch.is_some();
        let mut batch = Batch::new(&rules, input.num_rows());
        batch.findings.key.fits = keys.is_some();
        batch.findings.timestamp.fits = rules.timestamp.is_none();
        let mut push: Push = match self.is_dump {
            true => Box::new(records(input, any_unit)?),
            false => Box::new(rows(input, keys)),
        };
        for row in 0..input.num_rows() {
            push(row, &mut batch)
                .map_err(|error| error.at(format_args!("row {}", before + row as u64 + 1)))?;
        }
        batch.finish()
    }

    fn with_uuids_as_text(&self, input: &RecordBatch) -> Result<RecordBatch> {
        let spell = |bytes: &[u8]| {
            let hex = format!("{:032x}", u128::from_be_bytes(bytes.try_into().ok()?));
            Some([&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-"))
        };
        let column = |(field, column): (&FieldRef, &ArrayRef)| {
            let uuids =
                column.as_fixed_size_binary_opt().filter(|_| self.uuids.contains(field.name()));
            let text = uuids.map(|uuids| uuids.iter().map(|uuid| spell(uuid?)).collect());
            let text = text.map(|text: StringViewArray| Arc::new(text) as ArrayRef);
            (field.name().clone(), text.unwrap_or_else(|| column.clone()))
        };
        let columns = input.schema_ref().fields().iter().zip(input.columns());
        Ok(RecordBatch::try_from_iter(columns.map(column))?)
    }
}

/// Gives text and JSON the Arrow types that stand for them in this crate.
fn hint<'a>(field: &FieldRef, leaves: &mut impl Iterator<Item = &'a ColumnDescPtr>) -> FieldRef {
    let data_type = match field.data_type() {
        DataType::Struct(fields) => {
            DataType::Struct(fields.iter().map(|field| hint(field, leaves)).collect())
        }
        DataType::List(item) => DataType::List(hint(item, leaves)),
        DataType::Map(entries, sorted) => DataType::Map(hint(entries, leaves), *sorted),
        leaf => {
            let is_json = leaves.next().is_some_and(|column| {
                column.logical_type_ref() == Some(&LogicalType::Json)
                    || column.converted_type() == ConvertedType::JSON
            });
            match leaf {
                DataType::Utf8 if is_json => JSON,
                DataType::Utf8 => DataType::Utf8View,
                other => other.clone(),
            }
        }
    };
    Arc::new(field.as_ref().clone().with_data_type(data_type))
}

fn rows(
    input: &RecordBatch,
    keys: Option<BinaryViewArray>,
) -> impl FnMut(usize, &mut Batch) -> Result<()> {
    let mut value = Vec::new();
    move |row, batch| {
        value.clear();
        value.push(b'{');
        for (field, column) in input.schema_ref().fields().iter().zip(input.columns()) {
            if value.len() > 1 {
                value.push(b',');
            }
            json::write_string(field.name(), &mut value);
            value.push(b':');
            json::write_value(column, row, &mut value).map_err(|error| error.at(field.name()))?;
        }
        value.push(b'}');
        let key = keys.as_ref().and_then(|keys| at(keys, row));
        batch.push(Record { key, value: Some(&value), ..Record::default() })
    }
}

fn records(
    input: &RecordBatch,
    any_unit: bool,
) -> Result<impl FnMut(usize, &mut Batch) -> Result<()>> {
    let column = |name: &str| {
        input.column_by_name(name).filter(|array| array.data_type() != &DataType::Null)
    };
    let numbers = |name| {
        column(name).map(|array| integers(array).map_err(|error| error.at(name))).transpose()
    };
    let (partitions, offsets) = (numbers("partition")?, numbers("offset")?);
    let spelled_times = column("timestamp").and_then(|array| array.as_string_view_opt());
    let counted_times = column("timestamp").is_some_and(|array| array.data_type().is_integer());
    let timestamps = if spelled_times.is_some() { None } else { numbers("timestamp")? };
    let (keys, values) =
        (column("key").map(bytes).transpose()?, column("value").map(bytes).transpose()?);
    let headers = column("headers").map(Headers::new).transpose()?;
    Ok(move |row, batch: &mut Batch| {
        let number = |array: &Option<Int64Array>| {
            array.as_ref().filter(|a| a.is_valid(row)).map(|a| a.value(row))
        };
        if let Some(Headers { bounds, names, values, .. }) =
            headers.as_ref().filter(|h| h.list.is_valid(row))
        {
            for header in bounds[row] as usize..bounds[row + 1] as usize {
                let name =
                    at(names, header).ok_or_else(|| Error::invalid("a header has no name"))?;
                batch.header(name, at(values, header))?;
            }
        }
        let timestamp =
            match (spelled_times.filter(|times| times.is_valid(row)), number(&timestamps)) {
                (Some(times), _) => batch.timestamp(times.value(row).as_bytes())?,
                (None, Some(count)) if counted_times && any_unit => {
                    batch.timestamp(count.to_string().as_bytes())?
                }
                (None, millis) => millis,
            };
        batch.push(Record {
            partition: number(&partitions),
            offset: number(&offsets),
            timestamp,
            key: keys.as_ref().and_then(|keys| at(keys, row)),
            value: values.as_ref().and_then(|values| at(values, row)),
        })
    })
}

struct Headers<'a> {
    list: &'a ArrayRef,
    bounds: &'a [i32],
    names: BinaryViewArray,
    values: BinaryViewArray,
}

impl<'a> Headers<'a> {
    fn new(list: &'a ArrayRef) -> Result<Self> {
        let (bounds, pairs) = match (list.as_list_opt::<i32>(), list.as_map_opt()) {
            (Some(list), _) => (list.value_offsets(), list.values().as_struct_opt()),
            (_, Some(map)) => (map.value_offsets(), Some(map.entries())),
            _ => (&[][..], None),
        };
        match pairs.and_then(|pairs| pairs.column_by_name("key").zip(pairs.column_by_name("value")))
        {
            Some((names, values)) => {
                Ok(Self { list, bounds, names: bytes(names)?, values: bytes(values)? })
            }
            None => Err(Error::invalid(
                "`headers` must be a list of structs with `key` and `value`, or a map",
            )),
        }
    }
}

fn at(array: &BinaryViewArray, row: usize) -> Option<&[u8]> {
    array.is_valid(row).then(|| array.value(row))
}

fn convert(array: &dyn Array, to: &DataType) -> Result<ArrayRef> {
    cast_with_options(array, to, &CastOptions { safe: false, ..CastOptions::default() })
        .map_err(Error::invalid)
}

/// Whole numbers, or instants as epoch milliseconds.
fn integers(array: &ArrayRef) -> Result<Int64Array> {
    let array = match array.data_type() {
        DataType::Timestamp(_, zone) => {
            convert(array, &DataType::Timestamp(TimeUnit::Millisecond, zone.clone()))?
        }
        DataType::Date32 => convert(array, &DataType::Timestamp(TimeUnit::Millisecond, None))?,
        integer if integer.is_integer() => array.clone(),
        other => {
            return Err(Error::invalid(format!(
                "expected whole numbers, not {other}; for plain rows, pass --format rows"
            )));
        }
    };
    Ok(convert(&array, &DataType::Int64)?.as_primitive::<Int64Type>().clone())
}

/// Text and bytes as they are, and anything else as its JSON.
fn bytes(array: &ArrayRef) -> Result<BinaryViewArray> {
    let array = match array.data_type() {
        DataType::Binary | DataType::Utf8View => array.clone(),
        DataType::LargeUtf8 => convert(array, &DataType::Utf8View)?,
        DataType::FixedSizeBinary(_) => convert(array, &DataType::Binary)?,
        _ => {
            let text = |row| {
                let mut text = Vec::new();
                json::write_value(array, row, &mut text).map(|()| (text != b"null").then_some(text))
            };
            return (0..array.len()).map(text).collect();
        }
    };
    Ok(convert(&array, &DataType::BinaryView)?.as_binary_view().clone())
}
