//! The first of two passes over a table: which readings hold for every cell of each column.
//!
//! A sample would not do. One `007` in the last row makes a column text, and one 31/01 in it
//! settles what 01/02 meant in the first.

use super::column::{Convention, boolean, is_missing};
use super::layout::Layout;
use super::number;
use super::split::Cell;
use crate::Result;
use crate::formats::digits::Digits;
use crate::formats::infer::Shape;
use crate::formats::read::frame::Chunk;
use crate::formats::read::options::{DateOrder, Mark, ReadOptions};
use crate::formats::read::time::Readings;
use crate::formats::token::quoted_start;

/// The cells of one column that can be numbers under one decimal mark.
#[derive(Clone, Copy, Default)]
struct Numbers {
    count: u64,
    digits: Digits,
}

#[derive(Clone, Default)]
pub(super) struct Tally {
    /// Cells with anything in them; of those, markers like `NA`; and all the others.
    pub filled: u64,
    pub markers: u64,
    values: u64,
    booleans: u64,
    point: Numbers,
    comma: Numbers,
    /// Numbers like `007`.
    pub codes: u64,
    commas: bool,
    dates: u64,
    times: bool,
    nanoseconds: bool,
    /// Some date proves that the day is first; that the month is; some date depends on it.
    orders: [bool; 3],
    /// The first cell that is nothing but text.
    text: Option<String>,
}

impl Tally {
    fn observe(&mut self, cell: &Cell, options: &ReadOptions) {
        let text = cell.plain();
        self.filled += u64::from(!text.is_empty());
        if is_missing(text, &options.null, false) {
            self.markers += u64::from(
                !text.is_empty() && !cell.quoted && is_missing(text, &options.null, true),
            );
            return;
        }
        self.values += 1;
        let (point, comma) =
            (number::as_json(text, Mark::Point), number::as_json(text, Mark::Comma));
        if point.is_none() && comma.is_none() {
            return self.observe_word(text);
        }
        self.point.observe(point.as_deref());
        self.comma.observe(comma.as_deref());
        self.codes += u64::from(number::is_code(text));
        self.commas |= point != comma && text.contains(',');
    }

    fn observe_word(&mut self, text: &str) {
        if boolean(text).is_some() {
            self.booleans += 1;
            return;
        }
        // Parsing dates is slow, and pointless in a column that has shown text and no date.
        let readings = (self.text.is_none() || self.dates > 0).then(|| Readings::of(text));
        let Some((readings, moment)) = readings.and_then(|r| Some((r, r.dmy.or(r.mdy)?))) else {
            self.text.get_or_insert_with(|| quoted_start(text.as_bytes()));
            return;
        };
        self.dates += 1;
        self.times |= moment.has_time;
        self.nanoseconds |= moment.utc.and_utc().timestamp_subsec_nanos() % 1000 != 0;
        match readings.proof() {
            Some(order) => self.orders[order as usize] = true,
            None => self.orders[2] |= readings.dmy != readings.mdy,
        }
    }

    fn merge(&mut self, other: Self) {
        self.filled += other.filled;
        self.markers += other.markers;
        self.values += other.values;
        self.booleans += other.booleans;
        self.point.merge(other.point);
        self.comma.merge(other.comma);
        self.codes += other.codes;
        self.commas |= other.commas;
        self.dates += other.dates;
        self.times |= other.times;
        self.nanoseconds |= other.nanoseconds;
        self.orders = [0, 1, 2].map(|i| self.orders[i] || other.orders[i]);
        self.text = self.text.take().or(other.text);
    }

    fn proven_mark(&self) -> Option<Mark> {
        match self.point.count.cmp(&self.comma.count) {
            _ if self.point.count.max(self.comma.count) * 2 <= self.values => None,
            std::cmp::Ordering::Greater => Some(Mark::Point),
            std::cmp::Ordering::Less => Some(Mark::Comma),
            std::cmp::Ordering::Equal => None,
        }
    }

    fn proven_order(&self) -> Option<DateOrder> {
        match self.orders {
            [true, false, _] => Some(DateOrder::Dmy),
            [false, true, _] => Some(DateOrder::Mdy),
            _ => None,
        }
    }

    /// The column's type, and why it is text where that would surprise.
    pub fn shape(&self, convention: Convention) -> (Shape, Option<String>) {
        let numbers = if convention.mark == Some(Mark::Comma) { self.comma } else { self.point };
        let text = |reason: &str| (Shape::Text, Some(reason.to_owned()));
        if self.values == 0 {
            (Shape::Unknown, None)
        } else if self.booleans == self.values {
            (Shape::Boolean, None)
        } else if self.codes > 0 {
            (Shape::Text, None)
        } else if numbers.count == self.values {
            match convention.mark {
                None => text(
                    "a comma in its numbers can mark fractions or thousands; pass --decimal-mark comma or --decimal-mark point",
                ),
                Some(_) if numbers.digits.data_type().is_none() => {
                    text("no numeric type holds all of its digits")
                }
                Some(_) => (Shape::Number(numbers.digits), None),
            }
        } else if self.dates == self.values {
            match (convention.order, self.orders) {
                (None, [true, true, _]) => {
                    text("some of its dates have the day first, and some the month")
                }
                (None, [.., true]) => text(
                    "its dates can have the day or the month first; pass --date-order dmy or --date-order mdy",
                ),
                _ if self.nanoseconds => text("its times are finer than microseconds"),
                _ => (if self.times { Shape::Timestamp } else { Shape::Date }, None),
            }
        } else if self.comma.count == self.values {
            text(
                "its numbers have decimal commas, or are lists; --decimal-mark comma reads them as numbers",
            )
        } else if let Some(odd) =
            self.text.as_ref().filter(|_| 2 * numbers.count.max(self.dates) >= self.values)
        {
            text(&format!("it holds {odd}; if that means a missing value, pass it with --null"))
        } else {
            (Shape::Text, None)
        }
    }
}

impl Numbers {
    fn observe(&mut self, number: Option<&str>) {
        let Some(number) = number else { return };
        self.count += 1;
        self.digits.observe(number.as_bytes());
    }

    fn merge(&mut self, other: Self) {
        self.count += other.count;
        self.digits.merge(other.digits);
    }
}

/// A tally for each column.
pub(in crate::formats::read) struct Survey(pub(super) Vec<Tally>);

impl Survey {
    pub fn new(layout: &Layout) -> Self {
        Self(vec![Tally::default(); layout.names.len()])
    }

    pub fn of(chunk: Chunk, layout: &Layout, options: &ReadOptions) -> Result<Self> {
        let mut survey = Self::new(layout);
        layout.each_row(chunk, |cells| {
            survey.0.iter_mut().zip(cells).for_each(|(tally, cell)| tally.observe(cell, options));
            Ok(())
        })?;
        Ok(survey)
    }

    pub fn merge(&mut self, other: Self) {
        self.0.iter_mut().zip(other.0).for_each(|(tally, more)| tally.merge(more));
    }

    /// The order that the user gave, or that all of the table's dates agree on.
    pub(super) fn order(&self, options: &ReadOptions) -> Option<DateOrder> {
        options.date_order.or_else(|| unanimous(self.0.iter().filter_map(Tally::proven_order)))
    }

    /// How each column spells numbers and dates: as the user says, else as its own cells prove,
    /// else as the other columns do.
    pub(super) fn conventions(&self, layout: &Layout, options: &ReadOptions) -> Vec<Convention> {
        let table_mark = unanimous(self.0.iter().filter_map(Tally::proven_mark));
        let table_order = self.order(options);
        let convention = |tally: &Tally| Convention {
            mark: (options.decimal_mark.or((layout.delimiter == b',').then_some(Mark::Point)))
                .or(tally.proven_mark())
                .or(table_mark)
                .or((!tally.commas).then_some(Mark::Point)),
            order: match tally.orders {
                [true, true, _] => options.date_order,
                _ => options.date_order.or(tally.proven_order()).or(table_order),
            },
            epoch: options.epoch,
        };
        self.0.iter().map(convention).collect()
    }
}

fn unanimous<T: PartialEq>(mut votes: impl Iterator<Item = T>) -> Option<T> {
    let first = votes.next()?;
    votes.all(|vote| vote == first).then_some(first)
}
