//! JSON as values hold it: scanned in place, decoded to Arrow and encoded from it. No number
//! passes through a float on the way, which is why this is not a general JSON library's job.

mod decode;
mod edit;
mod encode;
mod number;
mod piece;
mod scan;
mod shape;

pub(crate) use decode::{Fit, Sink, nanoseconds_in, note_unknown};
pub(crate) use edit::{canonical, fill, get, merge, order_key, set};
pub(crate) use encode::{write_string, write_value};
pub(crate) use scan::{elements, members, trim, unquote, validate};
pub(crate) use shape::{AT_ONCE, Padded, Shape};
