//! Chooses the SQL type that holds every number of a field without losing a digit.

use datafusion::arrow::datatypes::{DECIMAL128_MAX_PRECISION, DataType};

/// Any decimal of this many digits survives a trip through a double.
const DOUBLE_DIGITS: usize = 15;

/// What a set of JSON numbers needs.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Digits {
    /// The most digits before the point, and after it.
    whole: i64,
    scale: i64,
    fractions: bool,
    beyond_bigint: bool,
    beyond_double: bool,
}

impl Digits {
    /// Takes in a valid JSON number.
    pub fn observe(&mut self, number: &[u8]) {
        let unsigned = number.strip_prefix(b"-").unwrap_or(number);
        let whole = unsigned.iter().take_while(|byte| byte.is_ascii_digit()).count();
        let rest = &unsigned[whole..];
        self.fractions |= !rest.is_empty();
        if unsigned.len() <= DOUBLE_DIGITS && !rest.iter().any(|byte| byte | 0x20 == b'e') {
            self.whole = self.whole.max(whole as i64);
            self.scale = self.scale.max(rest.len() as i64 - 1);
            return;
        }
        let text = str::from_utf8(unsigned).unwrap_or_default();
        let decimal = Decimal::new(text);
        self.whole = self.whole.max(decimal.whole);
        self.scale = self.scale.max(decimal.scale());
        self.beyond_bigint |= str::from_utf8(number).is_ok_and(|n| n.parse::<i64>().is_err());
        self.beyond_double = self.beyond_double || !decimal.is_double(text);
    }

    pub fn merge(&mut self, other: Self) {
        self.whole = self.whole.max(other.whole);
        self.scale = self.scale.max(other.scale);
        self.fractions |= other.fractions;
        self.beyond_bigint |= other.beyond_bigint;
        self.beyond_double |= other.beyond_double;
    }

    /// `None` where no numeric type is exact.
    pub fn data_type(&self) -> Option<DataType> {
        match self {
            Self { fractions: false, beyond_bigint: false, .. } => Some(DataType::Int64),
            Self { fractions: true, beyond_double: false, .. } => Some(DataType::Float64),
            _ => (self.whole.saturating_add(self.scale) <= DECIMAL128_MAX_PRECISION.into())
                .then_some(DataType::Decimal128(DECIMAL128_MAX_PRECISION, self.scale as i8)),
        }
    }
}

/// An unsigned number as its significant digits and the place of its point.
#[derive(PartialEq)]
pub(super) struct Decimal {
    digits: String,
    /// How many digits stand before the point; negative where zeros follow it.
    pub whole: i64,
}

impl Decimal {
    pub fn new(unsigned: &str) -> Self {
        let (mantissa, exponent) = unsigned.split_once(['e', 'E']).unwrap_or((unsigned, "0"));
        let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
        let exponent = i64::from(exponent.parse().unwrap_or(i32::MAX));
        let all = [whole, fraction].concat();
        let digits = all.trim_start_matches('0');
        let whole = digits.len() as i64 - fraction.len() as i64 + exponent;
        let whole = if digits.is_empty() { 0 } else { whole };
        Self { digits: digits.trim_end_matches('0').to_owned(), whole }
    }

    /// How many digits stand after the point; negative where zeros precede it.
    pub fn scale(&self) -> i64 {
        self.digits.len() as i64 - self.whole
    }

    /// The value times ten to the `scale`, where that is a whole number that fits.
    pub fn scaled(&self, scale: i64) -> Option<i128> {
        if self.digits.is_empty() {
            return Some(0);
        }
        let zeros = u32::try_from(scale - self.scale()).ok()?;
        self.digits.parse::<i128>().ok()?.checked_mul(10i128.checked_pow(zeros)?)
    }

    /// Whether `text` is how a program prints a double: in its shortest form, or with `%.17g`.
    fn is_double(&self, text: &str) -> bool {
        let Some(double) = text.parse().ok().filter(|double: &f64| double.is_finite()) else {
            return false;
        };
        *self == Self::new(ryu::Buffer::new().format_finite(double))
            || self.scale() > 0 && *self == Self::new(&format!("{double:.16e}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_digit_is_lost() {
        let decimal = |scale| Some(DataType::Decimal128(38, scale));
        for (numbers, expected) in [
            ("1 -9223372036854775808 9223372036854775807", Some(DataType::Int64)),
            ("9223372036854775808", decimal(0)),
            ("1 2.5 1e300 -0.0", Some(DataType::Float64)),
            ("0.30000000000000004 0.10000000000000001", Some(DataType::Float64)),
            ("9007199254740993 0.5", decimal(1)),
            ("12345678901234567.89", decimal(2)),
            ("0.1234567890123456789", decimal(19)),
            ("1e999", None),
            ("1e-999", None),
            ("1e99999999999999999999", None),
        ] {
            let mut digits = Digits::default();
            numbers.split(' ').for_each(|number| digits.observe(number.as_bytes()));
            assert_eq!(digits.data_type(), expected, "{numbers}");
        }
    }
}
