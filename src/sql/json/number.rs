//! JSON numbers, read exactly.

use super::scan::ONES;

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

/// The number, if it is a whole one that fits.
#[inline(always)]
pub(super) fn long(text: &[u8]) -> Option<i64> {
    // Signs come in no order that a branch could learn.
    let negative = text.first() == Some(&b'-');
    match plain_digits(&text[usize::from(negative)..]) {
        Some(value) => Some(value * (1 - 2 * i64::from(negative))),
        None => scaled(text, 0)?.try_into().ok(),
    }
}

/// Up to 18 digits and nothing else, eight at a time.
#[inline(always)]
fn plain_digits(digits: &[u8]) -> Option<i64> {
    const POWERS: [u64; 8] = [1, 10, 100, 1000, 10_000, 100_000, 1_000_000, 10_000_000];
    (1..=18).contains(&digits.len()).then_some(())?;
    let (mut value, mut valid) = (0_u64, true);
    // Takes in the bytes of a word that `mask` has, which are its last.
    let mut add = |eight: &[u8; 8], mask: u64, power: u64| {
        let word = (u64::from_le_bytes(*eight) ^ (ONES * u64::from(b'0'))) & mask;
        valid &= (word.wrapping_add(ONES * 0x76) | word) & (ONES * 0x80) == 0;
        // Each step joins neighbours: digits into pairs, pairs into fours, fours into the number.
        let pairs = word.wrapping_mul(10).wrapping_add(word >> 8) & 0x00ff_00ff_00ff_00ff;
        let fours = pairs.wrapping_mul(100).wrapping_add(pairs >> 16) & 0x0000_ffff_0000_ffff;
        let number = fours.wrapping_mul(10_000).wrapping_add(fours >> 32) & 0xffff_ffff;
        value = value.wrapping_mul(power).wrapping_add(number);
    };
    let (eights, rest) = digits.as_chunks::<8>();
    eights.iter().for_each(|eight| add(eight, u64::MAX, 100_000_000));
    match digits.last_chunk() {
        Some(last) => add(last, !(u64::MAX >> (8 * rest.len())), POWERS[rest.len()]),
        None => {
            for &digit in rest {
                valid &= digit.is_ascii_digit();
                value = value * 10 + u64::from(digit & 0x0f);
            }
        }
    }
    valid.then_some(value as i64)
}

/// The number times `10^scale`, if that is a whole number that fits.
pub(super) fn scaled(text: &[u8], scale: i8) -> Option<i128> {
    let unsigned = text.strip_prefix(b"-").unwrap_or(text);
    let point = unsigned.iter().position(|&byte| byte == b'.');
    let (whole, fraction) =
        point.map_or((unsigned, &b"0"[..]), |at| (&unsigned[..at], &unsigned[at + 1..]));
    if let (Some(whole), Some(part), 0..=18) = (plain_digits(whole), plain_digits(fraction), scale)
        && let Some(zeros) = (scale as u32).checked_sub(point.map_or(0, |_| fraction.len() as u32))
    {
        let value =
            i128::from(whole) * 10_i128.pow(scale as u32) + i128::from(part) * 10_i128.pow(zeros);
        return Some(if unsigned.len() < text.len() { -value } else { value });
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_exact_or_nothing() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..10_000 {
            let number = random.i64(..) >> random.u32(..64);
            assert_eq!(long(number.to_string().as_bytes()), Some(number));
        }
        for (text, scale, expected) in [
            ("9223372036854775808", 0, Some(1 << 63)),
            ("-12.5", 2, Some(-1250)),
            ("12.500", 1, Some(125)),
            ("12345678e1", 0, Some(123_456_780)),
            ("123456789x", 0, None),
            ("12.55", 1, None),
            ("1.2e3", 0, Some(1200)),
            ("1e999999", 0, None),
            ("1234567x", 0, None),
            ("1.", 2, None),
        ] {
            assert_eq!(scaled(text.as_bytes(), scale), expected, "{text}");
        }
        assert_eq!(
            [long(b"9223372036854775808"), long(b"12345.78"), long(b"2.0")],
            [None, None, Some(2)]
        );
    }
}
