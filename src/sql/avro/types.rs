//! Writer schemas compiled for transcoding, and resolved against each other.
//!
//! A record is read as the newest record of the same name would see it: its fields take their
//! newest names (through aliases), and fields added since take their defaults. Unlike in Avro's own
//! resolution, a field that was removed stays visible, since a pass must not lose it.

use std::collections::HashMap;

use apache_avro::Schema;
use apache_avro::schema::{InnerDecimalSchema, Name, RecordSchema, UuidSchema};

use super::{decode, encode};
use crate::error::{Error, Result};

/// Deeper fields, those of recursive types among them, are columns of type JSON.
const MAX_COLUMN_DEPTH: usize = 8;
const MAX_SQL_PRECISION: usize = 38;

#[derive(Clone, Debug)]
pub(super) enum Type {
    Null,
    Boolean,
    Int,
    Long,
    Float,
    Double,
    String,
    /// Bytes with their length in front, or of a fixed size; and what they stand for.
    Bytes(Option<usize>, Content),
    Date,
    /// With the number of ticks in a second.
    Time(i64),
    Timestamp(i64),
    Enum(Vec<String>),
    Array(Box<Type>),
    Map(Box<Type>),
    Union(Union),
    /// An index into [`Types::records`], so that a record can contain itself.
    Record(usize),
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Content {
    Opaque,
    Uuid,
    Decimal { precision: usize, scale: usize },
}

/// Branches, each with its name in Avro's JSON encoding.
#[derive(Clone, Debug)]
pub(super) struct Union(pub(super) Vec<(String, Type)>);

impl Union {
    /// The one branch besides null. Such a union is a nullable value, and needs no tag in JSON.
    pub(super) fn sole(&self) -> Option<&Type> {
        let mut others = self.0.iter().map(|(_, ty)| ty).filter(|ty| !matches!(ty, Type::Null));
        others.next().filter(|_| others.next().is_none())
    }
}

#[derive(Debug, Default)]
pub(super) struct Record {
    /// The full name, then its aliases.
    names: Vec<String>,
    pub(super) fields: Vec<Field>,
    /// The fields that a newer version added, with their defaults as JSON.
    pub(super) added: Vec<(String, Vec<u8>)>,
}

#[derive(Debug)]
pub(super) struct Field {
    pub(super) name: String,
    aliases: Vec<String>,
    pub(super) ty: Type,
    /// As the schema spells it, which is not how [`decode`] would.
    pub(super) default: Option<String>,
}

/// The records of all versions, newest version first.
#[derive(Debug, Default)]
pub(super) struct Types {
    pub(super) records: Vec<Record>,
}

impl Types {
    /// Adds a schema, which must be older than those added before, and returns its root.
    pub(super) fn compile(&mut self, text: &str) -> Result<Type> {
        self.lower(&Schema::parse_str(text).map_err(Error::invalid)?, &mut HashMap::new())
    }

    fn lower(&mut self, schema: &Schema, named: &mut HashMap<Name, Type>) -> Result<Type> {
        let ty = match schema {
            Schema::Null => Type::Null,
            Schema::Boolean => Type::Boolean,
            Schema::Int => Type::Int,
            Schema::Long => Type::Long,
            Schema::Float => Type::Float,
            Schema::Double => Type::Double,
            Schema::String | Schema::Uuid(UuidSchema::String) => Type::String,
            Schema::Bytes | Schema::BigDecimal => Type::Bytes(None, Content::Opaque),
            Schema::Fixed(fixed) | Schema::Duration(fixed) => {
                Type::Bytes(Some(fixed.size), Content::Opaque)
            }
            Schema::Uuid(UuidSchema::Bytes) => Type::Bytes(None, Content::Uuid),
            Schema::Uuid(UuidSchema::Fixed(fixed)) => Type::Bytes(Some(fixed.size), Content::Uuid),
            Schema::Decimal(decimal) => Type::Bytes(
                match &decimal.inner {
                    InnerDecimalSchema::Bytes => None,
                    InnerDecimalSchema::Fixed(fixed) => Some(fixed.size),
                },
                match (decimal.precision.get(), decimal.scale) {
                    (precision @ ..=76, scale @ ..=76) => Content::Decimal { precision, scale },
                    _ => Content::Opaque,
                },
            ),
            Schema::Date => Type::Date,
            Schema::TimeMillis => Type::Time(1_000),
            Schema::TimeMicros => Type::Time(1_000_000),
            Schema::TimestampMillis | Schema::LocalTimestampMillis => Type::Timestamp(1_000),
            Schema::TimestampMicros | Schema::LocalTimestampMicros => Type::Timestamp(1_000_000),
            Schema::TimestampNanos | Schema::LocalTimestampNanos => Type::Timestamp(1_000_000_000),
            Schema::Enum(choices) => Type::Enum(choices.symbols.clone()),
            Schema::Array(array) => Type::Array(self.lower(&array.items, named)?.into()),
            Schema::Map(map) => Type::Map(self.lower(&map.types, named)?.into()),
            Schema::Union(union) => {
                let branches = union.variants().iter().map(|branch| {
                    let ty = self.lower(branch, named)?;
                    let name = branch.name().map(|name| name.fullname(None));
                    Ok((name.unwrap_or_else(|| tag(&ty).to_owned()), ty))
                });
                Type::Union(Union(branches.collect::<Result<_>>()?))
            }
            Schema::Record(record) => self.lower_record(record, named)?,
            Schema::Ref { name } => {
                let undefined = || Error::invalid(format!("the type {name} is not defined"));
                return named.get(name).cloned().ok_or_else(undefined);
            }
        };
        if let Some(name) = schema.name() {
            named.insert(name.clone(), ty.clone());
        }
        Ok(ty)
    }

    fn lower_record(
        &mut self,
        record: &RecordSchema,
        named: &mut HashMap<Name, Type>,
    ) -> Result<Type> {
        let index = self.records.len();
        let aliases = record.aliases.iter().flatten();
        let mut names = vec![record.name.fullname(None)];
        names.extend(aliases.map(|alias| alias.fullname(record.name.namespace())));
        self.records.push(Record { names, ..Record::default() });
        named.insert(record.name.clone(), Type::Record(index));
        for field in &record.fields {
            let field = Field {
                name: field.name.clone(),
                aliases: field.aliases.clone(),
                ty: self.lower(&field.schema, named)?,
                default: field.default.as_ref().map(ToString::to_string),
            };
            self.records[index].fields.push(field);
        }
        Ok(Type::Record(index))
    }

    /// Gives every record the field names and the added fields of its newest version.
    pub(super) fn resolve(&mut self) {
        for index in 0..self.records.len() {
            let name = &self.records[index].names[0];
            let newest = self.records[..index].iter().position(|r| r.names.contains(name));
            let Some(newest) = newest else { continue };
            for at in 0..self.records[newest].fields.len() {
                let current = &self.records[newest].fields[at];
                let fields = &self.records[index].fields;
                if fields.iter().any(|field| field.name == current.name) {
                    continue;
                }
                let name = current.name.clone();
                if let Some(old) = fields.iter().position(|f| current.aliases.contains(&f.name)) {
                    self.records[index].fields[old].name = name;
                } else if let Some(json) = self.default_as_json(current) {
                    self.records[index].added.push((name, json));
                }
            }
        }
    }

    fn default_as_json(&self, field: &Field) -> Option<Vec<u8>> {
        let (mut datum, mut json) = (Vec::new(), Vec::new());
        encode::from_default(self, &field.ty, field.default.as_ref()?, &mut datum).ok()?;
        decode::to_json(self, &field.ty, &datum, &mut json).then_some(json)
    }

    pub(super) fn columns<'a>(&self, roots: impl Iterator<Item = &'a Type>) -> String {
        let mut fields: Vec<&Field> = Vec::new();
        for root in roots {
            let root = if let Type::Union(union) = root { union.sole() } else { Some(root) };
            let Some(&Type::Record(index)) = root else { continue };
            for field in &self.records[index].fields {
                if !fields.iter().any(|known| known.name == field.name) {
                    fields.push(field);
                }
            }
        }
        self.column_list(fields, &[])
    }

    /// Avro's names are letters, digits and underscores, so quoting them needs no escapes.
    fn column_list<'a>(
        &self,
        fields: impl IntoIterator<Item = &'a Field>,
        path: &[usize],
    ) -> String {
        let column = |field: &Field| format!("\"{}\" {}", field.name, self.sql(&field.ty, path));
        fields.into_iter().map(column).collect::<Vec<_>>().join(", ")
    }

    /// The SQL type of a field that lies inside the records of `path`.
    fn sql(&self, ty: &Type, path: &[usize]) -> String {
        let name = match ty {
            Type::Boolean => "BOOLEAN",
            Type::Int => "INT",
            Type::Long => "BIGINT",
            Type::Float => "REAL",
            Type::Double => "DOUBLE",
            Type::String | Type::Enum(_) | Type::Bytes(_, Content::Uuid) => "TEXT",
            Type::Bytes(_, Content::Opaque) => "BYTEA",
            Type::Bytes(_, Content::Decimal { precision: p @ ..=MAX_SQL_PRECISION, scale }) => {
                return format!("DECIMAL({p},{scale})");
            }
            Type::Date => "DATE",
            Type::Time(_) => "TIME",
            Type::Timestamp(_) => "TIMESTAMP",
            Type::Array(item) => return format!("{}[]", self.sql(item, path)),
            Type::Union(union) if let Some(sole) = union.sole() => return self.sql(sole, path),
            Type::Record(index) if path.len() < MAX_COLUMN_DEPTH && !path.contains(index) => {
                match self.column_list(&self.records[*index].fields, &[path, &[*index]].concat()) {
                    none if none.is_empty() => "JSON",
                    fields => return format!("STRUCT<{fields}>"),
                }
            }
            Type::Null | Type::Bytes(..) | Type::Map(_) | Type::Union(_) | Type::Record(_) => {
                "JSON"
            }
        };
        name.to_owned()
    }
}

/// What a branch without a name of its own is called in a union: its underlying type.
fn tag(ty: &Type) -> &'static str {
    match ty {
        Type::Null => "null",
        Type::Boolean => "boolean",
        Type::Int | Type::Date | Type::Time(1_000) => "int",
        Type::Long | Type::Time(_) | Type::Timestamp(_) => "long",
        Type::Float => "float",
        Type::Double => "double",
        Type::String => "string",
        Type::Bytes(..) => "bytes",
        Type::Enum(_) => "enum",
        Type::Array(_) => "array",
        Type::Map(_) => "map",
        Type::Union(_) => "union",
        Type::Record(_) => "record",
    }
}
