//! Rows as they wait on disk.
//!
//! A word is mostly like the same word of the row before: an offset, an instant, a small sum. So
//! only the low bytes in which it differs are written, after their number. A row is its key's
//! length and its lanes as such words, and then the key.

/// Words are written and read eight bytes at a time, so this many follow the last row.
const PADDING: usize = 8;

#[derive(Clone, Default)]
pub(super) struct Packed {
    bytes: Vec<u8>,
    previous: Vec<u64>,
}

impl Packed {
    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    #[inline(always)]
    pub fn push(&mut self, key: Option<&[u8]>, lanes: &[u64]) {
        self.previous.resize(1 + lanes.len(), 0);
        let length = key.map_or(0, |key| key.len() as u64 + 1);
        for (&word, previous) in [length].iter().chain(lanes).zip(&mut self.previous) {
            let change = word ^ std::mem::replace(previous, word);
            let unchanged = change.leading_zeros() as usize / 8;
            self.bytes.push(8 - unchanged as u8);
            self.bytes.extend_from_slice(&change.to_le_bytes());
            self.bytes.truncate(self.bytes.len() - unchanged);
        }
        self.bytes.extend_from_slice(key.unwrap_or_default());
    }

    /// Hands the rows to `write`, as a piece that can be unpacked alone, and starts another.
    pub fn flush<T>(&mut self, write: impl FnOnce(&[u8]) -> T) -> T {
        self.bytes.extend([0; PADDING]);
        let written = write(&self.bytes);
        self.bytes.clear();
        self.previous.clear();
        written
    }
}

/// The keys of a piece, whose rows have `width` words of lanes each. Those are put in `lanes`.
pub(super) fn unpack<'a>(
    mut piece: &'a [u8],
    width: usize,
    lanes: &mut Vec<u64>,
) -> Option<Vec<Option<&'a [u8]>>> {
    let (mut keys, mut row) = (Vec::new(), vec![0; 1 + width]);
    lanes.clear();
    while piece.len() > PADDING {
        for word in &mut row {
            let changed = usize::from(*piece.split_off_first()?).min(8);
            let mask = (1_u128 << (8 * changed)) - 1;
            *word ^= u64::from_le_bytes(*piece.first_chunk()?) & mask as u64;
            piece = &piece[changed..];
        }
        lanes.extend(row[1..].iter().copied());
        keys.push(match row[0].checked_sub(1) {
            Some(length) => Some(piece.split_off(..length as usize)?),
            None => None,
        });
    }
    Some(keys)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_come_back_as_they_were() {
        let (mut random, mut packed) = (fastrand::Rng::with_seed(1), Packed::default());
        for rows in 0..200 {
            let mut key =
                || (random.u8(..5) > 0).then(|| vec![random.u8(..); random.usize(..3) * 150]);
            let keys: Vec<_> = (0..rows).map(|_| key()).collect();
            let word = |_| random.u64(..).checked_shr(random.u32(..80)).unwrap_or(0);
            let lanes: Vec<_> = (0..3 * rows).map(word).collect();
            keys.iter()
                .zip(lanes.chunks(3))
                .for_each(|(key, lanes)| packed.push(key.as_deref(), lanes));
            let (piece, mut unpacked) = (packed.flush(<[u8]>::to_vec), vec![7]);
            let found = unpack(&piece, 3, &mut unpacked).unwrap();
            assert!(found.into_iter().eq(keys.iter().map(Option::as_deref)));
            assert_eq!(unpacked, lanes);
        }
    }
}
