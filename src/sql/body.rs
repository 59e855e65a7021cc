//! `body`: a value's own bytes, together with those of its fields that one statement reads.
//!
//! The column is a struct. Its first child is the bytes, and is named after its source, so that the
//! planner finds the schema wherever a `body` travels. Each further child is one [`Read`].

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, BinaryViewArray, BinaryViewBuilder, BooleanBufferBuilder, ByteView,
    MAX_INLINE_VIEW_LEN, StructArray,
};
use datafusion::arrow::buffer::{BooleanBuffer, NullBuffer};
use datafusion::arrow::compute::{is_not_null, is_null};
use datafusion::arrow::datatypes::{DataType, Field, Fields};

use super::avro::{Codec, SCHEMA_ID_HEADER};
use super::functions::last_header;
use super::json::{self, AT_ONCE, Fit, Padded, Shape, Sink};
use super::schema::type_name;
use super::{JSON, Schema};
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
        let names: Vec<_> =
            reads.iter().map(|read| read.path.first().map(String::as_bytes)).collect();
        let mut misfits = BooleanBufferBuilder::new(rows);
        misfits.append_n(rows, false);
        let mut unknown = BTreeSet::new();
        let (mut shape, mut spare) = (Shape::default(), Vec::new());
        // The first value goes alone, to give a shape.
        let ends = (1..rows).step_by(AT_ONCE).chain([rows]).take_while(|_| self.parses);
        for (start, end) in [0].into_iter().chain(ends.clone()).zip(ends) {
            let texts = Padded::all((start..end).map(|row| with_rest(&values, row)), &mut spare);
            let matched = shape.matches(&texts);
            let mut fits = [true; AT_ONCE];
            let (mut found, mut objects) = (Vec::new(), Vec::new());
            for (row, text) in texts.iter().enumerate().filter(|(row, _)| !matched[*row]) {
                found.resize(texts.len() * names.len(), None);
                let found = &mut found[row * names.len()..][..names.len()];
                if values.is_valid(start + row) {
                    fits[row] = self.find(text.text(), &names, found, &mut unknown);
                    if fits[row] { objects.push(row) } else { found.fill(None) }
                }
            }
            for (index, (read, sink)) in reads.iter().zip(&mut sinks).enumerate() {
                let shaped = shape.member(index);
                let members = texts.iter().enumerate().map(|(row, &text)| match matched[row] {
                    true => shaped(text.text(), row),
                    false => found[row * names.len() + index].map(|member| (member, false)),
                });
                match read.path.len() {
                    1 => sink.extend(members, &mut fits),
                    _ => members.zip(&mut fits).for_each(|(member, fits)| {
                        *fits &= push_nested(sink, read, member.map(|(member, _)| member));
                    }),
                }
            }
            if fits.contains(&false) {
                (start..end).zip(fits).for_each(|(row, fits)| misfits.set_bit(row, !fits));
            }
            let valid = || objects.len() + matched.iter().filter(|&&matched| matched).count();
            if let Some(&row) =
                objects.last().filter(|_| !self.survey && 2 * objects.len() > valid())
                && shape.is_due()
            {
                shape.learn(texts[row].text(), &found[row * names.len()..][..names.len()]);
            }
        }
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
        let mut misfits = misfits.finish();
        for (_, field) in reads
            .iter()
            .zip(&body.columns()[1..])
            .filter(|(read, _)| self.required.contains(&read.path))
        {
            misfits = &misfits | &(is_null(field)?.values() & is_not_null(&body)?.values());
        }
        Ok(Decoded { body, misfits, unknown })
    }

    /// Looks for the members that have these names, unless the value is no object.
    fn find<'a>(
        &self,
        value: &'a [u8],
        names: &[Option<&[u8]>],
        found: &mut [Option<&'a [u8]>],
        unknown: &mut BTreeSet<String>,
    ) -> bool {
        json::members(value, |name, member| {
            let mut known = !self.survey;
            for (wanted, found) in names.iter().zip(&mut *found) {
                if wanted.is_some_and(|wanted| wanted.first() == name.first() && wanted == name) {
                    (*found, known) = (Some(member), true);
                }
            }
            if !known {
                json::note_unknown(unknown, name, member);
            }
        })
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

/// The length of a value, and its buffer from there on. A NULL counts as empty.
#[inline(always)]
fn with_rest(values: &BinaryViewArray, row: usize) -> (usize, &[u8]) {
    let view = ByteView::from(values.views()[row]);
    match view.length {
        _ if values.is_null(row) => (0, &[]),
        ..=MAX_INLINE_VIEW_LEN => (view.length as usize, values.value(row)),
        length => {
            let buffer = &values.data_buffers()[view.buffer_index as usize];
            (length as usize, &buffer[view.offset as usize..])
        }
    }
}

/// Adds what lies below `value`, the member that the read's path starts with.
fn push_nested(sink: &mut Sink, read: &Read, mut value: Option<&[u8]>) -> bool {
    let typed = read.fit == Fit::Exact && read.data_type != JSON;
    let mut fits = true;
    for name in read.path.iter().skip(1) {
        let can_have = |parent: &[u8]| match parent.first() {
            Some(b'[') => name.parse::<usize>().is_ok(),
            first => matches!(first, Some(b'{' | b'n')),
        };
        fits &= !typed || value.is_none_or(can_have);
        value = value.and_then(|value| json::get(value, name));
    }
    sink.push(value) && fits
}

#[cfg(test)]
mod tests {
    use datafusion::arrow::datatypes::Int64Type;
    use serde_json::Value;

    use super::*;

    /// Stretches of one shape, among other shapes, short values, damage and tombstones.
    #[test]
    fn fields_are_what_serde_finds_however_shapes_change() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut value = |row: usize| {
            let n = random.i64(..) >> random.u32(..64);
            let text = match if random.u8(..10) > 0 { row / 300 % 4 } else { random.usize(..9) } {
                0 => format!(r#"{{"n":{n},"j":{{"a":"x{row}","b":1}}}}"#),
                1 => format!(r#"{{ "j": {{"b":{n},"a":"é\n"}}, "n": {row} }}"#),
                2 => format!(r#"{{"n":{}}}"#, n % 100),
                3 => format!(r#"{{"n":1,"j":[{n}],"n":2}}"#),
                4 => format!(r#"{{"n":"{n}","j":{{"a":"x","b":1}}}}"#),
                5 => format!(r#"{{"n":null,"j":{{"a":{{"z":{n},"y":0}},"b":1}}}}"#),
                6 => format!(r#"{{"n":{n},"j":{{"a":"x","b":01}}}}"#),
                7 => String::new(),
                _ => return None,
            };
            Some(text.into_bytes())
        };
        let values: BinaryViewArray = (0..3000).map(&mut value).collect();
        let read =
            |name: &str, data_type| Read { path: vec![name.into()], data_type, fit: Fit::Exact };
        let reads = vec![read("n", DataType::Int64), read("j", JSON)];
        let body = Body { reads, parses: true, ..Body::default() };
        let Decoded { body, misfits, .. } = body.decode(values.clone()).unwrap();
        let mut numbers = body.column(1).as_primitive::<Int64Type>().iter();
        let mut documents = body.column(2).as_string::<i64>().iter();
        for (value, misfit) in values.iter().zip(&misfits) {
            let parsed = value.map_or(Ok(Value::Null), serde_json::from_slice::<Value>);
            assert_eq!(misfit, !parsed.as_ref().is_ok_and(|parsed| !parsed["n"].is_string()));
            let mut parsed = parsed.unwrap_or_default();
            parsed.sort_all_objects();
            assert_eq!(numbers.next().unwrap(), parsed["n"].as_i64());
            assert_eq!(documents.next().unwrap(), parsed.get("j").map(Value::to_string).as_deref());
        }
    }
}
