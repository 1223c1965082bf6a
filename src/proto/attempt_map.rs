//! An ordered map for keys that arrive in ascending order, as attempts do.

use std::collections::VecDeque;
use std::fmt;
use std::hash::{Hash, Hasher};

use super::Attempt;

/// The map may have this many vacant slots, and one more for each entry.
const SLACK: usize = 32;

/// Keeps neighbouring attempts side by side. Requests mostly advance in the order of their
/// submission, so this misses the cache far less than a tree or a hash table.
///
/// An attempt that comes out of order moves the slots between it and the nearer end, unless it
/// was removed since the last new one came. Equality and hashes depend on the entries alone.
#[derive(Clone)]
pub struct AttemptMap<V> {
    /// Ascending, with one for each slot.
    keys: VecDeque<Attempt>,
    slots: VecDeque<Option<V>>,
    len: usize,
}

impl<V> AttemptMap<V> {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The place of an attempt's slot, or else where that belongs.
    fn find(&self, attempt: Attempt) -> Result<usize, usize> {
        let end = self.keys.len();
        let Some(behind) = self.keys.back().and_then(|last| last.0.checked_sub(attempt.0)) else {
            return Err(end);
        };
        // It is right unless a later attempt has no slot.
        match (end as u64 - 1).checked_sub(behind) {
            Some(guess) if self.keys[guess as usize] == attempt => Ok(guess as usize),
            _ => self.keys.binary_search(&attempt),
        }
    }

    pub fn get(&self, attempt: &Attempt) -> Option<&V> {
        self.slots[self.find(*attempt).ok()?].as_ref()
    }

    pub fn get_mut(&mut self, attempt: &Attempt) -> Option<&mut V> {
        let place = self.find(*attempt).ok()?;
        self.slots[place].as_mut()
    }

    /// The attempt's slot, which is made if there is none.
    fn slot(&mut self, attempt: Attempt) -> &mut Option<V> {
        let place = self.find(attempt).unwrap_or_else(|mut place| {
            if self.slots.len() > SLACK + 2 * self.len {
                self.compact();
                place = self.keys.partition_point(|&it| it < attempt);
            }
            self.keys.insert(place, attempt);
            self.slots.insert(place, None);
            place
        });
        self.len += usize::from(self.slots[place].is_none());
        &mut self.slots[place]
    }

    fn compact(&mut self) {
        let mut slots = self.slots.iter();
        self.keys.retain(|_| slots.next().is_some_and(Option::is_some));
        self.slots.retain(Option::is_some);
    }

    pub fn insert(&mut self, attempt: Attempt, value: V) {
        *self.slot(attempt) = Some(value);
    }

    pub fn get_or_insert(&mut self, attempt: Attempt, value: V) -> &mut V {
        self.slot(attempt).get_or_insert(value)
    }

    pub fn remove(&mut self, attempt: &Attempt) -> Option<V> {
        let place = self.find(*attempt).ok()?;
        let value = self.slots[place].take()?;
        self.len -= 1;
        if self.len == 0 {
            // This also rewinds the rings, so that lone requests all use the same memory.
            self.keys.clear();
            self.slots.clear();
        } else if place == 0 {
            let vacant = self.slots.iter().take_while(|it| it.is_none()).count();
            self.keys.drain(..vacant);
            self.slots.drain(..vacant);
        }
        Some(value)
    }

    /// In ascending order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (Attempt, &V)> {
        let slots = self.keys.iter().zip(&self.slots);
        let mut entries = slots.filter_map(|(&attempt, slot)| Some((attempt, slot.as_ref()?)));
        (0..self.len).map(move |_| entries.next().expect("`len` counts the entries"))
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut V> {
        self.slots.iter_mut().flatten()
    }
}

impl<V> Default for AttemptMap<V> {
    fn default() -> Self {
        Self { keys: VecDeque::new(), slots: VecDeque::new(), len: 0 }
    }
}

impl<V: PartialEq> PartialEq for AttemptMap<V> {
    fn eq(&self, other: &Self) -> bool {
        self.iter().eq(other.iter())
    }
}

impl<V: Eq> Eq for AttemptMap<V> {}

impl<V: Hash> Hash for AttemptMap<V> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.len.hash(state);
        self.iter().for_each(|entry| entry.hash(state));
    }
}

impl<V: fmt::Debug> fmt::Debug for AttemptMap<V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::hash::{BuildHasher, RandomState};

    use super::*;

    #[test]
    fn it_behaves_as_a_tree_does_whatever_its_history() {
        let (mut random, hasher) = (fastrand::Rng::with_seed(1), RandomState::new());
        let (mut map, mut tree, mut newest) = (AttemptMap::default(), BTreeMap::new(), 0);
        for step in 0..20_000 {
            let recent = Attempt(newest - random.u64(..=newest.min(12)));
            let open = random.choice(tree.keys().copied()).unwrap_or(recent);
            match random.u8(..8) {
                0..3 => {
                    newest += random.u64(1..3);
                    map.insert(Attempt(newest), step);
                    tree.insert(Attempt(newest), step);
                }
                3 => {
                    assert_eq!(map.get_or_insert(recent, step), tree.entry(recent).or_insert(step))
                }
                4 => assert_eq!(map.remove(&recent), tree.remove(&recent)),
                // For half of the time, the oldest stays.
                _ if step % 2000 < 1000 && tree.keys().next() == Some(&open) => {}
                _ => assert_eq!(map.remove(&open), tree.remove(&open)),
            }
            for probe in [recent, open, Attempt(0), Attempt(u64::MAX)] {
                assert_eq!(map.get(&probe), tree.get(&probe));
            }
            assert!(map.iter().eq(tree.iter().map(|(&attempt, value)| (attempt, value))));
            let mut fresh = AttemptMap::default();
            tree.iter().for_each(|(&attempt, &value)| fresh.insert(attempt, value));
            assert_eq!((&map, hasher.hash_one(&map)), (&fresh, hasher.hash_one(&fresh)));
        }
    }

    #[test]
    fn a_straggler_does_not_keep_the_slots_behind_it() {
        let mut map = AttemptMap::default();
        map.insert(Attempt(0), ());
        for attempt in (1..1000).map(Attempt) {
            map.insert(attempt, ());
            map.remove(&attempt);
        }
        assert!(map.slots.len() < 2 * SLACK);
    }
}
