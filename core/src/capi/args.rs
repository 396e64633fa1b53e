//! Checked reads and writes of what C passes.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::{ptr, slice};

use super::status::{Error, Result, enter, seqfeed_status, seqfeed_status::*};
use crate::{MAX_PARTITIONS, PartitionId};

/// Borrowed bytes. `data` may be null if `len` is zero. This struct alone will never grow.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct seqfeed_bytes {
    pub data: *const c_void,
    pub len: usize,
}

impl seqfeed_bytes {
    pub(super) fn new(bytes: &[u8]) -> Self {
        Self {
            data: bytes.as_ptr().cast(),
            len: bytes.len(),
        }
    }

    /// # Safety
    ///
    /// Rule 1 must hold for `'a`.
    pub(super) unsafe fn get<'a>(self, name: &str, max_len: usize) -> Result<&'a [u8]> {
        // SAFETY: by the contract.
        unsafe { array(self.data.cast(), self.len, name, max_len) }
    }
}

/// # Safety
///
/// Rule 1 must hold for `'a`.
pub(super) unsafe fn array<'a, T>(
    first: *const T,
    len: usize,
    name: &str,
    max_len: usize,
) -> Result<&'a [T]> {
    let max_len = max_len.min(isize::MAX as usize / size_of::<T>());
    if len > max_len {
        let message = format_args!("`{name}` has a length of {len}; the limit is {max_len}");
        return Err(Error::new(SEQFEED_ERR_TOO_LARGE, message));
    }
    if len == 0 {
        return Ok(&[]);
    }
    if first.is_null() {
        return Err(Error::null(name));
    }
    // SAFETY: by the contract. It is not null, nor too long for a slice.
    Ok(unsafe { slice::from_raw_parts(first, len) })
}

pub(super) fn required<T>(pointer: Option<T>, name: &str) -> Result<T> {
    pointer.ok_or_else(|| Error::null(name))
}

/// Where a new handle goes. It is null unless the call succeeds.
pub(super) fn handle_slot<'a, T>(
    slot: Option<&'a mut MaybeUninit<*mut T>>,
    name: &str,
) -> Result<&'a mut *mut T> {
    Ok(required(slot, name)?.write(ptr::null_mut()))
}

pub(super) fn into_handle<T>(value: T) -> *mut T {
    Box::into_raw(Box::new(value))
}

pub(super) fn free<T>(handle: Option<Box<T>>, name: &str) -> seqfeed_status {
    enter(|| {
        drop(required(handle, name)?);
        Ok(SEQFEED_OK)
    })
}

/// The header's numbers are wider than the engine's, so that C does not cut one down to size.
pub(super) fn partition_id(partition: u32) -> Result<PartitionId> {
    let id = PartitionId::try_from(partition).ok();
    id.filter(|&id| id < MAX_PARTITIONS).ok_or_else(|| {
        let message = format_args!("there is no partition {partition} in any engine");
        Error::new(SEQFEED_ERR_NO_PARTITION, message)
    })
}

/// The number in an enum from C.
///
/// # Safety
///
/// `T` must be `repr(i32)`, and the bytes initialised.
pub(super) unsafe fn number_in<T>(value: MaybeUninit<T>) -> i32 {
    const { assert!(size_of::<T>() == size_of::<i32>()) };
    // SAFETY: by the contract.
    unsafe { value.as_ptr().cast::<i32>().read() }
}

/// A struct that can grow. A new field starts at the old size, and is zero for older callers.
///
/// # Safety
///
/// It must be `repr(C)`, start with its size as a `usize`, and be valid when zeroed.
pub(super) unsafe trait Growable: Copy {
    /// Where a shorter one may end.
    const SHORTER_SIZES: &[usize];

    /// # Safety
    ///
    /// Rule 1.
    unsafe fn checked_size(pointer: *const Self, name: &str) -> Result<usize> {
        if pointer.is_null() {
            return Err(Error::null(name));
        }
        // SAFETY: it is not null, and every version of the struct starts with its size.
        let size = unsafe { pointer.cast::<usize>().read() };
        let ours = size_of::<Self>();
        if size != ours && !Self::SHORTER_SIZES.contains(&size) {
            return Err(Error::invalid(format_args!(
                "`{name}` has size {size}, and this release's has {ours}; set `size` with sizeof, \
                 from a header no newer than the library"
            )));
        }
        Ok(size)
    }

    /// # Safety
    ///
    /// Rule 1.
    #[inline]
    unsafe fn read(pointer: *const Self, name: &str) -> Result<Self> {
        let mut whole = MaybeUninit::<Self>::zeroed();
        // SAFETY: both have `size` bytes, which end between fields. Zeros are valid for the rest.
        unsafe {
            let size = Self::checked_size(pointer, name)?;
            ptr::copy_nonoverlapping(pointer.cast::<u8>(), whole.as_mut_ptr().cast(), size);
            Ok(whole.assume_init())
        }
    }
}

/// A caller's struct to fill in. It is checked first, so that no result is made and then lost.
pub(super) struct Output<T> {
    pointer: *mut T,
    size: usize,
}

impl<T: Growable> Output<T> {
    /// # Safety
    ///
    /// Rule 1 must hold for as long as the result is kept. Only `size` need be initialised.
    pub(super) unsafe fn new(pointer: *mut T, name: &str) -> Result<Self> {
        // SAFETY: by the contract.
        let size = unsafe { T::checked_size(pointer, name) }?;
        Ok(Self { pointer, size })
    }

    /// Writes the fields that the caller has, but for `size`.
    #[inline]
    pub(super) fn write(&mut self, value: T) {
        let skipped = size_of::<usize>();
        // SAFETY: `new` found that both have `size` bytes, which include the size itself.
        unsafe {
            ptr::copy_nonoverlapping(
                (&raw const value).cast::<u8>().add(skipped),
                self.pointer.cast::<u8>().add(skipped),
                self.size - skipped,
            );
        }
    }
}
