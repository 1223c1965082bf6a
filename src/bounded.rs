//! Refuses a list by its announced length. An empty item is one byte on the wire and many in memory.

use std::fmt;
use std::marker::PhantomData;

use serde::de::{Deserialize, Deserializer, Error, SeqAccess, Visitor};

struct AtMost<T>(usize, PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for AtMost<T> {
    type Value = Vec<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "at most {} items", self.0)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Vec<T>, A::Error> {
        let mut list = Vec::new();
        while list.len() + items.size_hint().unwrap_or(0) <= self.0 {
            match items.next_element()? {
                Some(item) => list.push(item),
                None => return Ok(list),
            }
        }
        Err(A::Error::invalid_length(self.0 + 1, &self))
    }
}

/// For `#[serde(deserialize_with)]`, on a `Vec` or an `Arc` of one.
pub fn at_most<
    'de,
    const LIMIT: usize,
    D: Deserializer<'de>,
    T: Deserialize<'de>,
    L: From<Vec<T>>,
>(
    from: D,
) -> Result<L, D::Error> {
    from.deserialize_seq(AtMost(LIMIT, PhantomData)).map(L::from)
}
