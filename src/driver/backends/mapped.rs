//! Maps and unmaps peers' pools away from the driver's thread, and knows which links have one.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::{Arc, Mutex};
use std::task::Waker;

use super::provider::Import;
use crate::Layout;
use crate::backend::{Chores, Mapping, Pending, lock};

/// How many mappings each link has, counting those that are being made or undone.
#[derive(Clone)]
pub struct Mappings {
    counts: Arc<Mutex<BTreeMap<u64, usize>>>,
    driver: Waker,
}

/// One of a link's count.
struct MappingCount(Mappings, u64);

struct PeerMapping {
    /// Until it is dropped. The claim goes last.
    held: Option<(Box<dyn Mapping>, MappingCount)>,
    chores: Chores,
}

impl Mappings {
    pub fn new(driver: Waker) -> Self {
        Self { counts: Arc::default(), driver }
    }

    pub fn has(&self, link: u64) -> bool {
        lock(&self.counts).contains_key(&link)
    }

    pub fn map(
        &self,
        link: u64,
        import: Import,
        connect_info: Vec<u8>,
        source: Arc<Layout>,
        chores: &Chores,
    ) -> Pending<Box<dyn Mapping>> {
        *lock(&self.counts).entry(link).or_default() += 1;
        let (claim, for_unmapping) = (MappingCount(self.clone(), link), chores.clone());
        chores.ask(move || {
            let held = Some((import(&connect_info, &source)?, claim));
            Ok(Box::new(PeerMapping { held, chores: for_unmapping }) as _)
        })
    }
}

impl Drop for MappingCount {
    fn drop(&mut self) {
        if let Entry::Occupied(mut count) = lock(&self.0.counts).entry(self.1) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
        self.0.driver.wake_by_ref();
    }
}

impl Mapping for PeerMapping {
    fn bases(&self) -> &[u64] {
        self.held.as_ref().map_or(&[], |(mapping, _)| mapping.bases())
    }

    fn process(&self) -> Option<u32> {
        self.held.as_ref()?.0.process()
    }

    fn describe(&self) -> Option<&'static str> {
        self.held.as_ref()?.0.describe()
    }
}

impl Drop for PeerMapping {
    fn drop(&mut self) {
        let held = self.held.take();
        self.chores.post(move || drop(held));
    }
}

#[test]
fn a_link_has_its_mapping_until_another_thread_has_undone_it() {
    use std::sync::mpsc;

    struct Slow(mpsc::Receiver<()>);
    impl Mapping for Slow {
        fn bases(&self) -> &[u64] {
            &[9]
        }
    }
    impl Drop for Slow {
        fn drop(&mut self) {
            self.0.recv().unwrap();
        }
    }
    let (mappings, chores) = (Mappings::new(Waker::noop().clone()), Chores::default());
    let (unblock, gate) = mpsc::channel();
    let import: Import = Box::new(|_, _| Ok(Box::new(Slow(gate))));
    let model = crate::Geometry::mla(1, 1, crate::Element::U8);
    let source = model.layout(crate::Shard::WHOLE, crate::Paging::new(1, 1)).unwrap().into();
    let mapping = pollster::block_on(mappings.map(7, import, Vec::new(), source, &chores)).unwrap();
    assert_eq!(mapping.bases(), [9]);
    drop(mapping);
    assert!(mappings.has(7) && !mappings.has(8));
    unblock.send(()).unwrap();
    chores.finish();
    assert!(!mappings.has(7));
}
