//! Draws that cannot fail. Once the bytes run out, each gives its plainest value.

use std::ops::RangeInclusive;

use libfuzzer_sys::arbitrary::{Arbitrary, Unstructured};

pub struct Dice<'a>(Unstructured<'a>);

impl<'a> Dice<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self(Unstructured::new(bytes))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn any<T: Arbitrary<'a> + Default>(&mut self) -> T {
        self.0.arbitrary().unwrap_or_default()
    }

    pub fn within(&mut self, range: RangeInclusive<u32>) -> u32 {
        self.0.int_in_range(range).expect("the range is not empty")
    }

    /// True for one byte in 16.
    pub fn rarely(&mut self) -> bool {
        self.any::<u8>() >= 240
    }

    pub fn pick<T: Clone>(&mut self, options: &[T]) -> T {
        options[self.within(0..=options.len() as u32 - 1) as usize].clone()
    }

    /// Mostly within `usual`, and otherwise next to a power of two, where limits and overflows lie.
    pub fn wide(&mut self, usual: RangeInclusive<u32>) -> u64 {
        if !self.rarely() {
            return self.within(usual).into();
        }
        let power = 1u64.checked_shl(self.within(0..=64)).unwrap_or(0);
        power.wrapping_add_signed(self.pick(&[0, -1, 1]))
    }

    pub fn number(&mut self, usual: RangeInclusive<u32>) -> u32 {
        self.wide(usual) as u32
    }

    pub fn list<T>(
        &mut self,
        length: RangeInclusive<u32>,
        mut item: impl FnMut(&mut Self) -> T,
    ) -> Vec<T> {
        (0..self.within(length)).map(|_| item(self)).collect()
    }

    pub fn maybe<T>(&mut self, item: impl FnOnce(&mut Self) -> T) -> Option<T> {
        self.any::<bool>().then(|| item(self))
    }

    /// `value`, or rarely another.
    pub fn spoil(&mut self, value: u32) -> u32 {
        if self.rarely() { self.number(0..=8) } else { value }
    }
}
