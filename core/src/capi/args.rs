//! Checked reads and writes of the arguments that C passes. Every function of the interface uses
//! these, so a null pointer or a wrong size becomes an error and is never dereferenced.
//!
//! The numbered safety rules are in [the parent module](super).

use std::ffi::{CStr, c_char, c_void};
use std::mem::MaybeUninit;
use std::{ptr, slice};

use super::status::{CallError, Result, ffi_guard, seqfeed_status, seqfeed_status::*};
use crate::{MAX_PARTITIONS, PartitionId};

/// Borrowed bytes. `data` may be null if `len` is zero.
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
    pub(super) unsafe fn as_slice<'a>(self, name: &str, max_len: usize) -> Result<&'a [u8]> {
        // SAFETY: the caller upholds rule 1.
        unsafe { array(self.data.cast(), self.len, name, max_len) }
    }
}

/// Borrows a C array of at most `max_len` elements. `name` is for the error message.
///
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
        return Err(CallError::new(SEQFEED_ERR_TOO_LARGE, message));
    }
    if len == 0 {
        return Ok(&[]);
    }
    if first.is_null() {
        return Err(CallError::null(name));
    }
    // SAFETY: the caller upholds rule 1. The array is neither null nor too long for a slice.
    Ok(unsafe { slice::from_raw_parts(first, len) })
}

/// Borrows a C string, which must be UTF-8.
///
/// # Safety
///
/// Rule 1 must hold for `'a`.
pub(super) unsafe fn text<'a>(string: *const c_char, name: &str) -> Result<&'a str> {
    if string.is_null() {
        return Err(CallError::null(name));
    }
    // SAFETY: the caller upholds rule 1, and `string` is not null.
    let string = unsafe { CStr::from_ptr(string) };
    (string.to_str()).map_err(|_| CallError::invalid(format_args!("`{name}` is not UTF-8")))
}

pub(super) fn required<T>(pointer: Option<T>, name: &str) -> Result<T> {
    pointer.ok_or_else(|| CallError::null(name))
}

/// Returns the place for a new handle, set to null so that it is null if the call fails.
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
    ffi_guard(|| {
        drop(required(handle, name)?);
        Ok(SEQFEED_OK)
    })
}

/// Narrows a partition number. The header uses a wider type than the engine, so that C cannot
/// silently truncate a number that is out of range.
pub(super) fn partition_id(partition: u32) -> Result<PartitionId> {
    let id = PartitionId::try_from(partition).ok();
    id.filter(|&id| id < MAX_PARTITIONS).ok_or_else(|| {
        let message = format_args!("there is no partition {partition} in any engine");
        CallError::new(SEQFEED_ERR_NO_PARTITION, message)
    })
}

/// Reads an enum from C as an integer, since it may match no variant.
///
/// # Safety
///
/// `T` must be `repr(i32)`, and the bytes initialised.
pub(super) unsafe fn enum_value<T>(value: MaybeUninit<T>) -> i32 {
    const { assert!(size_of::<T>() == size_of::<i32>()) };
    // SAFETY: the caller guarantees the layout, and that the bytes are initialised.
    unsafe { value.as_ptr().cast::<i32>().read() }
}

/// A struct that starts with its own size. The size exposes a program that was compiled against
/// the header of another release.
///
/// # Safety
///
/// The struct must be `repr(C)`, and its first field must be a `usize`.
pub(super) unsafe trait SizePrefixed: Copy {}

/// # Safety
///
/// Rule 1 must hold.
#[inline]
unsafe fn check_size<T: SizePrefixed>(pointer: *const T, name: &str) -> Result<()> {
    if pointer.is_null() {
        return Err(CallError::null(name));
    }
    // SAFETY: the pointer is not null, and the struct starts with its size in every release.
    let size = unsafe { pointer.cast::<usize>().read() };
    let expected = size_of::<T>();
    if size != expected {
        return Err(CallError::invalid(format_args!(
            "`{name}` has size {size}, not {expected}; set `size` with sizeof, and recompile \
             against this library's header"
        )));
    }
    Ok(())
}

/// Copies in a struct that the caller has filled in.
///
/// # Safety
///
/// Rule 1 must hold.
#[inline]
pub(super) unsafe fn read_struct<T: SizePrefixed>(pointer: *const T, name: &str) -> Result<T> {
    // SAFETY: by rule 1, a struct that passes the check is a whole, initialised `T`.
    unsafe {
        check_size(pointer, name)?;
        Ok(pointer.read())
    }
}

/// Checks a struct that seqfeed is to fill in. Call this before taking an event or a change, so
/// that a bad argument cannot lose it.
///
/// # Safety
///
/// Rule 1 must hold for `'a`, but only `size` need be initialised.
#[inline]
pub(super) unsafe fn output_struct<'a, T: SizePrefixed>(
    pointer: *mut T,
    name: &str,
) -> Result<&'a mut MaybeUninit<T>> {
    // SAFETY: by rule 1, a struct that passes the check has room for a `T`, and overlaps no other
    // output.
    unsafe {
        check_size(pointer, name)?;
        Ok(&mut *pointer.cast())
    }
}
