//! JSON numbers, read exactly.

/// `±0.digits × 10^exponent`, with no zero at either end of the digits. Zero has no digits.
pub(super) struct Number {
    pub negative: bool,
    pub digits: Vec<u8>,
    pub exponent: i64,
}

impl Number {
    pub fn parse(text: &[u8]) -> Option<Self> {
        if !matches!(text.first()?, b'-' | b'0'..=b'9') || !super::validate(text) {
            return None;
        }
        let text = str::from_utf8(text).ok()?.trim_end();
        let unsigned = text.trim_start_matches('-');
        let (mantissa, power) = unsigned.split_once(['e', 'E']).unwrap_or((unsigned, "0"));
        let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
        let all = format!("{whole}{fraction}");
        let significant = all.trim_start_matches('0');
        let point = significant.len() as i64 - fraction.len() as i64;
        Some(Self {
            negative: unsigned.len() < text.len(),
            digits: significant.trim_end_matches('0').into(),
            exponent: point + i64::from(power.parse::<i32>().ok()?),
        })
    }
}

/// The number times `10^scale`, if that is a whole number that fits.
#[inline]
pub(super) fn scaled(text: &[u8], scale: i8) -> Option<i128> {
    let digits = text.strip_prefix(b"-").unwrap_or(text);
    if scale == 0 && (1..=18).contains(&digits.len()) && digits.iter().all(u8::is_ascii_digit) {
        let value = digits.iter().fold(0, |sum, digit| sum * 10 + i64::from(digit - b'0'));
        return Some(if digits.len() < text.len() { -value } else { value }.into());
    }
    let Number { negative, digits, exponent } = Number::parse(text)?;
    if digits.is_empty() {
        return Some(0);
    }
    let zeros = u32::try_from(exponent + i64::from(scale) - digits.len() as i64).ok()?;
    let value = str::from_utf8(&digits).ok()?.parse::<i128>().ok()?;
    let value = value.checked_mul(10_i128.checked_pow(zeros)?)?;
    Some(if negative { -value } else { value })
}
