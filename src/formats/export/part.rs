//! The Parquet files of an export. All get their footers at the end, so that they share one schema.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use parquet::arrow::arrow_writer::{ArrowColumnChunk, ArrowRowGroupWriterFactory, compute_leaves};
use parquet::arrow::{ARROW_SCHEMA_META_KEY, ArrowSchemaConverter, encode_arrow_schema};
use parquet::basic::{Compression, LogicalType, ZstdLevel};
use parquet::errors::ParquetError;
use parquet::file::metadata::{
    FileMetaData, KeyValue, ParquetMetaData, ParquetMetaDataWriter, RowGroupMetaData,
};
use parquet::file::properties::{EnabledStatistics, WriterProperties, WriterPropertiesPtr};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::types::{SchemaDescriptor, Type, TypePtr};

use super::columns::{Columns, Content};
use crate::formats::token::quoted_start;
use crate::{Error, ErrorKind, Result};

/// More than a column chunk's entry in the footer takes, its name aside: statistics are cut short.
const CHUNK_FOOTER_BYTES: u64 = 256;

type ParquetResult<T> = Result<T, ParquetError>;

fn unwritable(error: ParquetError) -> Error {
    Error::new(ErrorKind::Io, format!("cannot write the export: {error}"))
}

/// An encoded row group, and what its leaves turned out to hold.
pub(super) struct Group {
    chunks: Vec<ArrowColumnChunk>,
    found: Vec<Content>,
}

pub(super) struct Encoder {
    columns: Columns,
    /// Marked as hoped, so that statistics of text are cut between characters.
    schema: SchemaDescriptor,
    properties: WriterPropertiesPtr,
    factory: ArrowRowGroupWriterFactory,
}

impl Encoder {
    pub fn new(columns: Columns) -> Result<Self> {
        let properties = WriterProperties::builder()
            .set_compression(Compression::ZSTD(ZstdLevel::default()))
            .set_statistics_enabled(EnabledStatistics::Chunk)
            .set_offset_index_disabled(true)
            .set_dictionary_page_size_limit(256 * 1024);
        let properties = Arc::new(properties.build());
        let plain = ArrowSchemaConverter::new().convert(&columns.schema).map_err(unwritable)?;
        let root =
            marked(&plain.root_schema_ptr(), &mut columns.hopes.iter()).map_err(unwritable)?;
        let model = SerializedFileWriter::new(std::io::sink(), root.clone(), properties.clone());
        let factory =
            ArrowRowGroupWriterFactory::new(&model.map_err(unwritable)?, columns.schema.clone());
        Ok(Self { columns, schema: SchemaDescriptor::new(root), properties, factory })
    }

    pub fn encode(&self, batches: &[RecordBatch]) -> Result<Group> {
        let mut found = self.columns.hopes.clone();
        let mut writers = self.factory.create_column_writers(0).map_err(unwritable)?;
        for batch in batches {
            let mut writers = writers.iter_mut();
            for (array, field) in
                self.columns.conform(batch, &mut found)?.iter().zip(self.columns.schema.fields())
            {
                for (leaf, writer) in
                    compute_leaves(field, array).map_err(unwritable)?.iter().zip(&mut writers)
                {
                    writer.write(leaf).map_err(unwritable)?;
                }
            }
        }
        let chunks = writers.into_iter().map(|writer| writer.close()).collect::<ParquetResult<_>>();
        Ok(Group { chunks: chunks.map_err(unwritable)?, found })
    }

    /// Writes the footer of a file that holds these row groups.
    fn footer(
        &self,
        groups: Vec<RowGroupMetaData>,
        found: &[Content],
        source: &[KeyValue],
    ) -> ParquetResult<Vec<u8>> {
        let plain = ArrowSchemaConverter::new().convert(&self.columns.schema)?;
        let schema = SchemaDescriptor::new(marked(&plain.root_schema_ptr(), &mut found.iter())?);
        let arrow = encode_arrow_schema(&self.columns.published(found));
        let entries = [source, &[KeyValue::new(ARROW_SCHEMA_META_KEY.into(), arrow)]].concat();
        let file = FileMetaData::new(
            self.properties.writer_version().as_num(),
            groups.iter().map(RowGroupMetaData::num_rows).sum(),
            Some(self.properties.created_by().into()),
            Some(entries),
            Arc::new(schema),
            None,
        );
        let mut footer = Vec::new();
        ParquetMetaDataWriter::new(&mut footer, &ParquetMetaData::new(file, groups)).finish()?;
        Ok(footer)
    }
}

/// The type with its leaves marked as text or JSON.
fn marked(node: &TypePtr, leaves: &mut std::slice::Iter<Content>) -> ParquetResult<TypePtr> {
    if let Type::GroupType { basic_info, fields } = node.as_ref() {
        let fields =
            fields.iter().map(|field| marked(field, leaves)).collect::<ParquetResult<_>>()?;
        return Ok(Arc::new(Type::GroupType { basic_info: basic_info.clone(), fields }));
    }
    let mark = match leaves.next() {
        Some(Content::Text) => LogicalType::String,
        Some(Content::Json) => LogicalType::Json,
        _ => return Ok(node.clone()),
    };
    let leaf = Type::primitive_type_builder(node.name(), node.get_physical_type())
        .with_repetition(node.get_basic_info().repetition())
        .with_logical_type(Some(mark));
    leaf.build().map(Arc::new)
}

pub(super) fn name(index: usize) -> String {
    format!("part-{index:05}.parquet")
}

/// Complete, durable files.
pub(super) struct Staged {
    pub files: Vec<PathBuf>,
    pub bytes: u64,
    pub warnings: Vec<String>,
}

/// Files of at most `limit` bytes, unless one row alone is larger.
pub(super) struct Parts {
    encoder: Arc<Encoder>,
    directory: PathBuf,
    limit: u64,
    source: Vec<KeyValue>,
    found: Vec<Content>,
    /// The size of a footer without row groups, and what each group adds.
    footer_bytes: (u64, u64),
    open: Option<SerializedFileWriter<File>>,
    /// The row groups of each file that is full.
    full: Vec<Vec<RowGroupMetaData>>,
}

impl Parts {
    pub fn new(
        encoder: Arc<Encoder>,
        directory: PathBuf,
        limit: u64,
        source: Vec<KeyValue>,
    ) -> Result<Self> {
        let found = encoder.columns.hopes.clone();
        let empty = encoder.footer(Vec::new(), &found, &source).map_err(unwritable)?.len() as u64;
        let leaves = encoder.schema.columns().iter();
        let per_group =
            leaves.map(|leaf| CHUNK_FOOTER_BYTES + leaf.path().string().len() as u64).sum();
        let footer_bytes = (empty, per_group);
        Ok(Self {
            encoder,
            directory,
            limit,
            source,
            found,
            footer_bytes,
            open: None,
            full: Vec::new(),
        })
    }

    pub fn write(&mut self, group: Group) -> Result<()> {
        self.found.iter_mut().zip(group.found).for_each(|(all, one)| *all = one.min(*all));
        let size: u64 = group.chunks.iter().map(|chunk| chunk.close().bytes_written).sum();
        if let Some(open) = &self.open {
            let footer = self.footer_bytes.0
                + self.footer_bytes.1 * (open.flushed_row_groups().len() as u64 + 1);
            if open.bytes_written() as u64 + size + footer > self.limit {
                self.close()?;
            }
        }
        let mut writer = self.open()?.next_row_group().map_err(unwritable)?;
        for chunk in group.chunks {
            chunk.append_to_row_group(&mut writer).map_err(unwritable)?;
        }
        writer.close().map(drop).map_err(unwritable)
    }

    pub fn finish(mut self) -> Result<Staged> {
        self.open()?;
        self.close()?;
        let mut staged = Staged { files: Vec::new(), bytes: 0, warnings: Vec::new() };
        for (index, groups) in std::mem::take(&mut self.full).into_iter().enumerate() {
            let mut file = File::options().append(true).open(self.path(index))?;
            file.write_all(
                &self.encoder.footer(groups, &self.found, &self.source).map_err(unwritable)?,
            )?;
            file.sync_all()?;
            staged.bytes += file.metadata()?.len();
            staged.files.push(self.path(index));
        }
        let leaves =
            self.encoder.schema.columns().iter().zip(&self.encoder.columns.hopes).zip(&self.found);
        for ((leaf, _), _) in
            leaves.filter(|((_, hope), found)| **found == Content::Plain && hope != found)
        {
            let name = quoted_start(leaf.path().parts()[0].as_bytes());
            staged
                .warnings
                .push(format!("column {name} is written as bytes, since not all of it is UTF-8"));
        }
        Ok(staged)
    }

    fn path(&self, index: usize) -> PathBuf {
        self.directory.join(name(index))
    }

    fn open(&mut self) -> Result<&mut SerializedFileWriter<File>> {
        let open = match self.open.take() {
            Some(open) => open,
            None => {
                let (schema, properties) =
                    (self.encoder.schema.root_schema_ptr(), self.encoder.properties.clone());
                SerializedFileWriter::new(
                    File::create_new(self.path(self.full.len()))?,
                    schema,
                    properties,
                )
                .map_err(unwritable)?
            }
        };
        Ok(self.open.insert(open))
    }

    /// Leaves the file without a footer: the writer, once dropped, adds none.
    fn close(&mut self) -> Result<()> {
        if let Some(mut open) = self.open.take() {
            open.flush()?;
            self.full.push(open.flushed_row_groups().to_vec());
        }
        Ok(())
    }
}
