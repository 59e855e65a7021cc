//! `body`: a value's own bytes, together with those of its fields that one statement reads.
//!
//! The column is a struct. Its first child is the bytes, and is named after its source, so that the
//! planner finds the schema wherever a `body` travels. Each further child is one [`Read`].

mod parser;

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, BinaryViewArray, BinaryViewBuilder, StructArray,
};
use datafusion::arrow::buffer::{BooleanBuffer, NullBuffer};
use datafusion::arrow::compute::{is_not_null, is_null};
use datafusion::arrow::datatypes::{DataType, Field, Fields};

use self::parser::Parser;
use super::Schema;
use super::avro::{Codec, SCHEMA_ID_HEADER};
use super::functions::last_header;
use super::json::{self, Fit, Sink};
use super::schema::type_name;
use crate::Result;
use crate::log::TopicConfig;

const BYTES_OF: &str = "value of ";

/// The source whose `body` has this type.
pub(crate) fn source(data_type: &DataType) -> Option<&str> {
    let DataType::Struct(fields) = data_type else { return None };
    fields.first().filter(|f| *f.data_type() == DataType::BinaryView)?.name().strip_prefix(BYTES_OF)
}

/// The bytes of a `body` column.
pub(crate) fn bytes(array: &dyn Array) -> Option<BinaryViewArray> {
    source(array.data_type())?;
    let values = array.as_struct().column(0).as_binary_view();
    if array.null_count() <= values.null_count() {
        return Some(values.clone());
    }
    let (views, buffers, nulls) = values.clone().into_parts();
    BinaryViewArray::try_new(views, buffers, NullBuffer::union(nulls.as_ref(), array.nulls())).ok()
}

/// One field that a statement reads, as one type.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[cfg_attr(feature = "cluster", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Read {
    pub path: Vec<String>,
    #[cfg_attr(feature = "cluster", serde(with = "super::cluster::wire::data_type"))]
    pub data_type: DataType,
    pub fit: Fit,
}

impl Read {
    /// The name of its child in the struct.
    pub fn label(&self) -> String {
        format!("{:?} {} {:?}", self.path, self.data_type, self.fit)
    }

    /// As a user would name it: `a.b BIGINT`.
    pub fn describe(&self) -> String {
        format!("{} {}", self.path.join("."), type_name(&self.data_type))
    }
}

/// How one statement sees one topic's values.
#[derive(Clone, Debug, Default)]
pub(crate) struct Body {
    pub source: String,
    pub schema: Schema,
    pub avro: Option<Arc<Codec>>,
    pub reads: Vec<Read>,
    /// Whether the statement needs values to be objects: it reads a field, or calls `document`.
    pub parses: bool,
    /// The paths of the reads that a value must have.
    pub required: BTreeSet<Vec<String>>,
    /// Whether to look for members that no read covers.
    pub survey: bool,
}

pub(crate) struct Decoded {
    pub body: StructArray,
    /// The rows that are no object, or in which a field that is read has the wrong type.
    pub misfits: BooleanBuffer,
    /// Members that the types which are read have no field for.
    pub unknown: BTreeSet<String>,
}

impl Body {
    /// A body of which nothing is read yet. `source` is the name that its records are bound to.
    pub fn of(source: &str, config: &TopicConfig) -> Result<Self> {
        let schema = config.schema.as_deref().map(Schema::parse).transpose()?.unwrap_or_default();
        let avro = Codec::new(&config.avro)?.map(Arc::new);
        let source = source.into();
        Ok(Self { source, schema, avro, ..Self::default() })
    }

    pub fn fields(&self) -> Fields {
        let bytes = Field::new(format!("{BYTES_OF}{}", self.source), DataType::BinaryView, true);
        let reads =
            self.reads.iter().map(|read| Field::new(read.label(), read.data_type.clone(), true));
        [bytes].into_iter().chain(reads).collect()
    }

    /// The values as JSON text. An Avro value that does not decode stays as it is.
    pub fn text(&self, values: &BinaryViewArray, headers: Option<&ArrayRef>) -> BinaryViewArray {
        let Some(codec) = &self.avro else { return values.clone() };
        let mut texts = BinaryViewBuilder::with_capacity(values.len());
        let mut text = Vec::new();
        for (row, value) in values.iter().enumerate() {
            let id =
                headers.and_then(|headers| last_header(headers.as_list(), row, SCHEMA_ID_HEADER));
            text.clear();
            let decoded = value.is_some_and(|value| codec.to_json(value, id, &mut text));
            texts.append_option(if decoded { Some(&text[..]) } else { value });
        }
        texts.finish()
    }

    /// Parses each value once, for all the fields that are read.
    pub fn decode(&self, values: BinaryViewArray) -> Result<Decoded> {
        let rows = values.len();
        let reads = &self.reads;
        let sinks = reads.iter().map(|read| Sink::new(&read.data_type, read.fit, rows));
        let mut sinks = sinks.collect::<Result<Vec<_>>>()?;
        let mut parser = Parser::new(self, rows);
        if self.parses {
            parser.fill(&values, &mut sinks);
        }
        let (mut misfits, mut unknown) = parser.finish();
        let prefix =
            |read: &Read| read.path.iter().map(|name| format!("{name}.")).collect::<String>();
        unknown
            .extend(reads.iter().zip(&sinks).flat_map(|(read, sink)| sink.unknown(&prefix(read))));
        let nulls = values.nulls().cloned();
        let bytes = Ok(Arc::new(values) as ArrayRef);
        let columns = [bytes]
            .into_iter()
            .chain(sinks.into_iter().map(Sink::finish))
            .collect::<Result<_>>()?;
        let body = StructArray::try_new(self.fields(), columns, nulls)?;
        for (_, field) in reads
            .iter()
            .zip(&body.columns()[1..])
            .filter(|(read, _)| self.required.contains(&read.path))
        {
            misfits = &misfits | &(is_null(field)?.values() & is_not_null(&body)?.values());
        }
        Ok(Decoded { body, misfits, unknown })
    }

    /// Why a single value does not fit.
    pub fn complaint(&self, value: BinaryViewArray) -> Result<String> {
        if json::members(value.value(0), |_, _| {}) {
            for read in &self.reads {
                let alone = Self { reads: vec![read.clone()], ..self.clone() };
                if alone.decode(value.clone())?.misfits.value(0) {
                    return Ok(format!("expected {}", read.describe().escape_debug()));
                }
            }
        }
        Ok("the value is not a JSON object".into())
    }
}
