//! Stores each distinct value once. A state is then a few addresses, and a function of such values
//! runs once for each input, which makes the search fast enough without optimisation.

use std::any::Any;
use std::cell::RefCell;
use std::fmt;
use std::hash::{Hash, Hasher};

use foldhash::HashMap;

/// A value that is never freed. Two are equal if they have the same address.
pub(super) struct Shared<T: 'static>(&'static T);

impl<T: fmt::Debug> Shared<T> {
    pub(super) fn new(value: T) -> Self {
        type Values = RefCell<HashMap<String, &'static dyn Any>>;
        thread_local!(static VALUES: Values = RefCell::default());
        // Reports and maps have no `Hash`, and their `Debug` text shows every field.
        let text = format!("{value:?}");
        let stored = VALUES.with_borrow_mut(|values| {
            *(values.entry(text)).or_insert_with(|| Box::leak(Box::new(value)))
        });
        Self(stored.downcast_ref().expect("the text names the type"))
    }
}

impl<T> Clone for Shared<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Shared<T> {}

impl<T> std::ops::Deref for Shared<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0
    }
}

impl<T> PartialEq for Shared<T> {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.0, other.0)
    }
}

impl<T> Eq for Shared<T> {}

impl<T> Hash for Shared<T> {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        hasher.write_usize(self.0 as *const T as usize);
    }
}

impl<T> fmt::Debug for Shared<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:p}", self.0)
    }
}

/// Defines a function that remembers its result for each list of arguments.
macro_rules! cached {
    (
        $(#[$doc:meta])*
        $vis:vis fn $name:ident($($arg:ident: $kind:ty),* $(,)?) -> $result:ty $body:block
    ) => {
        $(#[$doc])*
        $vis fn $name($($arg: $kind),*) -> $result {
            type Results = std::cell::RefCell<foldhash::HashMap<($($kind,)*), $result>>;
            thread_local!(static RESULTS: &'static Results = Box::leak(Box::default()));
            fn compute($($arg: $kind),*) -> $result $body
            let (results, key) = (RESULTS.with(|it| *it), ($($arg,)*));
            if let Some(&known) = results.borrow().get(&key) {
                return known;
            }
            let result = compute($($arg),*);
            results.borrow_mut().insert(key, result);
            result
        }
    };
}
pub(super) use cached;
