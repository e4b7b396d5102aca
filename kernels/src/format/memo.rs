//! Keeps what products learn about a weight, so that each thing is worked out once.

use core::any::Any;
use core::fmt;
use std::collections::HashMap;
use std::sync::{Arc, PoisonError, RwLock};

use super::Layout;

/// The most views of one buffer that are kept. A program may make new ones without end.
const MOST_VIEWS: usize = 1024;

type Entries = HashMap<Layout, [Option<Arc<dyn Any + Send + Sync>>; 2]>;

/// It belongs to one buffer on one device. Clones share it.
#[derive(Clone, Default)]
pub struct Memo(Arc<RwLock<Entries>>);

impl Memo {
    /// What `make` gave for this view and direction.
    pub fn get<V: Any + Send + Sync>(
        &self,
        layout: &Layout,
        sums_rows: bool,
        make: impl FnOnce() -> V,
    ) -> Arc<V> {
        let direction = usize::from(sums_rows);
        let entries = self.0.read().unwrap_or_else(PoisonError::into_inner);
        if let Some(Some(value)) = entries.get(layout).map(|both| both[direction].clone()) {
            return value.downcast().expect("a device keeps one kind of value");
        }
        drop(entries);
        let value = Arc::new(make());
        let mut entries = self.0.write().unwrap_or_else(PoisonError::into_inner);
        if entries.len() >= MOST_VIEWS {
            entries.clear();
        }
        entries.entry(layout.clone()).or_default()[direction] = Some(value.clone());
        value
    }
}

impl fmt::Debug for Memo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Memo")
    }
}
