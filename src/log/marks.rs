//! A short history of when a rising number reached each of its values.
//!
//! The list is thinned so that its error grows with age, and always errs later: whatever waits for
//! a mark to be old enough then waits a little longer, never less.

use serde::{Deserialize, Serialize};

const MAX_MARKS: usize = 96;

/// Pairs of a value and an instant by which it had been reached, in ascending order of value.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Marks(Vec<(i64, i64)>);

impl Marks {
    pub fn as_slice(&self) -> &[(i64, i64)] {
        &self.0
    }

    /// The greatest value, or 0.
    pub fn last(&self) -> i64 {
        self.0.last().map_or(0, |&(value, _)| value)
    }

    /// The greatest value that had been reached by `instant`, or 0.
    pub fn reached_by(&self, instant: i64) -> i64 {
        self.0.iter().rfind(|&&(_, at)| at <= instant).map_or(0, |&(value, _)| value)
    }

    /// Adds a mark, if `value` is above the last.
    pub fn push(&mut self, value: i64, now: i64) {
        if value <= self.last() {
            return;
        }
        self.0.push((value, now));
        if self.0.len() <= MAX_MARKS {
            return;
        }
        // Folding a mark into the next widens that one's span: take the least, for its age.
        let error = |index: usize| {
            let (before, after) = (self.0[index - 1].1, self.0[index + 1].1);
            before.abs_diff(after) as f64 / (now.abs_diff(after) as f64 + 1.0)
        };
        if let Some(index) = (1..MAX_MARKS).min_by(|&a, &b| error(a).total_cmp(&error(b))) {
            let (_, at) = self.0.remove(index);
            self.0[index].1 = self.0[index].1.max(at);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn thinning_rounds_later_by_a_share_of_the_age() {
        let (mut marks, last) = (Marks::default(), 20_000);
        (1..=last).for_each(|second| marks.push(second, second * 1000));
        assert_eq!(marks.as_slice().len(), MAX_MARKS);
        for second in 1..=last {
            let &(_, at) = marks.as_slice().iter().find(|mark| mark.0 >= second).unwrap();
            let (late, age) = (at / 1000 - second, last - second);
            assert!((0..=age / 4).contains(&late), "{late} s late at an age of {age} s");
        }
    }
}
