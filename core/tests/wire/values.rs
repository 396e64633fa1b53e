//! Values are compressed and split from their extended attributes, and malformed ones are refused.

use seqfeed::dcp::wire::{Compressor, Datatype, Status, ValueError, decompress, value_parts};

use crate::util::{hex, split_xattrs};

/// `a` = `1` and `bc` = nothing, then the body `{}`.
pub const WITH_XATTRS: &str = "00000010 00000004 61003100 00000004 62630000 7b7d";

#[test]
fn snappy_is_the_raw_format() {
    // Eight bytes: the literal `ab`, then six copied from two back.
    let compressed = hex("08 04 6162 09 02");
    assert_eq!(
        decompress(&compressed, 8, &mut vec![9; 20]),
        Ok(&b"abababab"[..])
    );
}

#[test]
fn compression_round_trips_even_at_the_highest_ratio() {
    let mut compressor = Compressor::new();
    let (mut packed, mut unpacked) = (Vec::new(), Vec::new());
    for value in [&vec![0; 1 << 20][..], b"", b"short"] {
        let compressed = compressor.compress(value, &mut packed).unwrap();
        assert!(compressed.len() <= 8 + value.len() / 21);
        assert_eq!(
            decompress(compressed, value.len(), &mut unpacked),
            Ok(value)
        );
    }
}

#[test]
fn a_stated_length_is_checked_before_memory_is_reserved() {
    let cases = [
        ("08 04 6162 09 02", 7, ValueError::TooLarge(8)),
        (
            "ffffffff0f 00 61",
            20 << 20,
            ValueError::TooLarge(0xffff_ffff),
        ),
        ("80808008 00 61", 20 << 20, ValueError::Snappy),
        ("ffffffffffffff", usize::MAX, ValueError::Snappy),
    ];
    for (value, limit_bytes, error) in cases {
        let mut scratch = Vec::new();
        assert_eq!(
            decompress(&hex(value), limit_bytes, &mut scratch),
            Err(error)
        );
        assert_eq!(scratch.capacity(), 0);
    }
}

#[test]
fn corrupt_snappy_is_refused() {
    for value in ["", "08 04 6162", "01 04 6162", "08 04 6162 09 03"] {
        assert_eq!(
            decompress(&hex(value), 100, &mut Vec::new()),
            Err(ValueError::Snappy)
        );
    }
}

#[test]
fn attributes_are_split_from_the_body() {
    let value = hex(WITH_XATTRS);
    let (xattrs, body) = split_xattrs(&value).unwrap();
    assert_eq!(xattrs, [(&b"a"[..], &b"1"[..]), (b"bc", b"")]);
    assert_eq!(body, b"{}");

    let (xattrs, body) = split_xattrs(&[0; 4]).unwrap();
    assert_eq!((xattrs.len(), body.len()), (0, 0));
}

#[test]
fn malformed_attributes_are_refused() {
    let cases = [
        ("000000", "no section length"),
        ("ffffffff 00", "the section overruns the value"),
        ("00000002 0000", "no attribute length"),
        (
            "00000007 00000004 610031 00",
            "an attribute overruns the section",
        ),
        ("00000004 00000000", "an empty attribute"),
        ("00000007 00000003 610031", "no final NUL"),
        ("00000006 00000002 6100", "no value"),
        ("00000007 00000003 003100", "no name"),
        ("00000009 00000005 6100310000", "a NUL in the value"),
    ];
    for (value, fault) in cases {
        assert_eq!(
            split_xattrs(&hex(value)),
            Err(ValueError::Xattrs),
            "{fault}"
        );
    }
}

#[test]
fn a_value_is_decompressed_and_split_only_as_its_datatype_says() {
    let (json, snappy, xattr) = (Datatype::JSON, Datatype::SNAPPY, Datatype::XATTR);
    let value = hex(WITH_XATTRS);
    let compressed = Compressor::new()
        .compress(&value, &mut Vec::new())
        .unwrap()
        .to_vec();
    let parts = |datatype, value: &[u8], limit_bytes| {
        let mut scratch = Vec::new();
        let (whole, body) = value_parts(datatype, value, limit_bytes, &mut scratch)?;
        Ok((whole.to_vec(), body.to_vec()))
    };
    let split = Ok((value.clone(), b"{}".to_vec()));
    assert_eq!(parts(json | xattr, &value, 0), split);
    assert_eq!(parts(json | xattr | snappy, &compressed, 22), split);
    assert_eq!(
        parts(snappy, &compressed, 22),
        Ok((value.clone(), value.clone()))
    );
    assert_eq!(
        parts(json, &compressed, 0),
        Ok((compressed.clone(), compressed.clone()))
    );
    assert_eq!(
        parts(xattr | snappy, &compressed, 21),
        Err(ValueError::TooLarge(22))
    );
    assert_eq!(parts(xattr, b"{}", 0), Err(ValueError::Xattrs));
}

#[test]
fn each_error_has_its_status() {
    let errors = [
        ValueError::TooLarge(1),
        ValueError::Snappy,
        ValueError::Xattrs,
    ];
    assert_eq!(
        errors.map(ValueError::status),
        [Status::E2BIG, Status::EINVAL, Status::XATTR_EINVAL]
    );
}
