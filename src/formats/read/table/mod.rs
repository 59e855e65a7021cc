//! CSV and TSV. Each row becomes a record whose value is a JSON object with typed members.
//!
//! A table is read twice: a [`Survey`] of every cell decides each column's type and spelling, and
//! only then does a [`Table`] convert the rows. The topic's schema, where it has one, wins.

mod column;
pub(super) mod layout;
mod number;
pub(super) mod split;
mod survey;

use std::collections::{BTreeMap, BTreeSet};

use datafusion::arrow::datatypes::{DataType, Fields};

use self::column::{Column, is_missing};
pub(super) use self::layout::Layout;
pub(super) use self::survey::Survey;
use super::batch::{Batch, Parsed, Record, Rules};
use super::frame::Chunk;
use super::select::same_name;
use crate::Result;
use crate::formats::infer::{Inference, Shape};
use crate::formats::token::quoted_start;
use crate::sql::{JSON, json};
use crate::words::counted;

/// A surveyed table, ready to convert.
pub(super) struct Table {
    layout: Layout,
    rules: Rules,
    /// Each column, with the text that goes before its value.
    columns: Vec<(Vec<u8>, Column)>,
    pub warnings: Vec<String>,
}

/// The types that the tables of one append give the columns that the topic's schema lacks.
#[derive(Default)]
pub(super) struct Types(BTreeMap<String, Shape>);

impl Types {
    pub fn add(&mut self, layout: &Layout, survey: &Survey, rules: &Rules) {
        let conventions = survey.conventions(layout, &rules.options);
        for (index, name) in names(layout, survey) {
            self.0.entry(name).or_default().merge(survey.0[index].shape(conventions[index]).0);
        }
    }

    fn of(&self, name: &str) -> DataType {
        self.0
            .get(name)
            .map(Shape::data_type)
            .filter(|found| *found != JSON)
            .unwrap_or(DataType::Utf8View)
    }
}

/// The columns that have a name or data, under distinct names.
fn names(layout: &Layout, survey: &Survey) -> Vec<(usize, String)> {
    let given: BTreeSet<_> = layout.names.iter().collect();
    let mut taken = BTreeSet::new();
    let mut names = Vec::new();
    for (index, (name, tally)) in layout.names.iter().zip(&survey.0).enumerate() {
        if name.is_empty() && tally.filled == 0 {
            continue;
        }
        let mut unique = name.clone();
        while unique.is_empty()
            || unique != *name && given.contains(&unique)
            || !taken.insert(unique.clone())
        {
            unique =
                format!("{}_{}", if unique.is_empty() { "column" } else { &unique }, index + 1);
        }
        names.push((index, unique));
    }
    names
}

impl Table {
    pub fn new(
        layout: Layout,
        survey: &Survey,
        types: &Types,
        schema: Option<&Fields>,
        rules: &Rules,
    ) -> Self {
        let conventions = survey.conventions(&layout, &rules.options);
        let (mut columns, mut warnings, mut unknown) = (Vec::new(), Vec::new(), Vec::new());
        let mut free: Vec<_> = schema.into_iter().flatten().collect();
        for (index, name) in names(&layout, survey) {
            let (tally, convention, shown) =
                (&survey.0[index], conventions[index], quoted_start(name.as_bytes()));
            if name != layout.names[index] {
                warnings.push(format!(
                    "column {} has no name of its own, and is called {shown}",
                    index + 1
                ));
            }
            let exact = free.iter().position(|field| field.name().eq_ignore_ascii_case(&name));
            let declared =
                exact.or_else(|| free.iter().position(|field| same_name(field.name(), &name)));
            let (name, data_type) = match declared.map(|position| free.remove(position)) {
                Some(field) => (field.name().clone(), field.data_type().clone()),
                None => {
                    let reason = tally.shape(convention).1;
                    warnings
                        .extend(reason.map(|reason| format!("column {shown} is text: {reason}")));
                    unknown.push(shown.clone());
                    let data_type = types.of(&name);
                    (name, data_type)
                }
            };
            if data_type == DataType::Utf8View && tally.markers > 0 && rules.options.null.is_empty()
            {
                let cells = counted(tally.markers, "cell");
                warnings.push(format!("column {shown}: took NA, NULL or \\N in {cells} for no value; --null '' keeps them as text"));
            }
            if data_type.is_numeric() && tally.codes > 0 {
                let cells = counted(tally.codes, "cell");
                warnings.push(format!(
                    "column {shown} is a number in the topic's schema, so {cells} lost a leading 0 or +"
                ));
            }
            let is_key = rules.key.as_ref().is_some_and(|key| key.names(&name));
            let mut label = vec![if columns.is_empty() { b'{' } else { b',' }];
            json::write_string(&name, &mut label);
            label.push(b':');
            columns.push((label, Column { index, name, data_type, convention, is_key }));
        }
        if schema.is_some() && !unknown.is_empty() {
            warnings.push(format!(
                "the topic's schema lacks {}; the values keep them",
                unknown.join(", ")
            ));
        }
        let mut rules = Rules { infer: false, ..rules.clone() };
        rules.options.date_order = survey.order(&rules.options);
        Self { layout, rules, columns, warnings }
    }

    pub fn inference(&self) -> Inference {
        let declared = |(_, column): &(_, Column)| {
            (column.name.clone(), Shape::Declared(column.data_type.clone()))
        };
        Inference::declared(self.columns.iter().map(declared))
    }

    pub fn parse(&self, chunk: Chunk) -> Result<Parsed> {
        let mut batch = Batch::new(&self.rules, chunk.items().len());
        let mut value = Vec::new();
        self.layout.each_row(chunk, |cells| {
            value.clear();
            for (label, column) in &self.columns {
                let cell = &cells[column.index];
                let is_text = column.data_type == DataType::Utf8View;
                let literal = is_text && cell.quoted && !self.layout.quotes_all;
                value.extend_from_slice(label);
                if !literal && is_missing(cell.plain(), &self.rules.options.null, is_text) {
                    value.extend_from_slice(b"null");
                } else {
                    let place = || format!("column {}", quoted_start(column.name.as_bytes()));
                    column.write(cell, &mut value).map_err(|error| error.at(place()))?;
                }
            }
            value.push(b'}');
            batch.push(Record { value: Some(&value), ..Record::default() })
        })?;
        batch.finish()
    }
}
