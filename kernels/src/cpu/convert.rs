//! Converts between a packed buffer, a file's bytes and floats, on all cores.

use super::family::{CpuFamily, Floats, Move, Rounder, Row, Subject};
use super::isa::AnyIsa;
use crate::format::{Format, Layout, with_family};
use crate::{Error, Result};

/// Encodes a matrix into a buffer of zeros, asking `values` for a few rows at a time.
///
/// The values must be ones that the format can hold. The error is that of the first rows refused.
pub fn encode(isa: AnyIsa, layout: &Layout, values: Floats<'_>, buffer: &mut [u8]) -> Result<()> {
    with_family!(Layout: layout, layout => layout.encode(isa, values, buffer))
}

/// As [`encode`] one column at a time, for a format that is not plain floats.
pub fn rounder<'a>(
    isa: AnyIsa,
    layout: &'a Layout,
    subject: Subject<'_>,
) -> Result<Box<dyn Rounder + 'a>> {
    with_family!(Layout: layout, layout => layout.rounder(isa, subject))
}

/// Moves a file's bytes into a buffer of zeros, unless they would decode to NaN or an infinity.
pub fn from_file(layout: &Layout, file: &[u8], buffer: &mut [u8]) -> Result<()> {
    let (rows, (file, order)) = (layout.matrix()[0], layout.split_order(file));
    place_order(order, buffer)?;
    with_family!(Layout: layout, layout => layout.read_file(rows, file, buffer))
}

/// As [`from_file`] for some rows, of a format that stores rows one by one. Any order is placed apart.
pub fn place_rows(layout: &Layout, mut rows: Vec<Row<'_>>, buffer: &mut [u8]) -> Result<()> {
    rows.sort_unstable_by_key(|&(row, _)| row);
    with_family!(Layout: layout, layout => layout.place_rows(&rows, buffer))
}

/// Copies rows, and any order of their inputs, from a matrix with the same columns, whose format
/// [for other rows](crate::Format::for_other_rows) is this one. No block may cross rows.
///
/// Trellis codes may also go to any row of their own grade.
pub fn copy_rows(
    (source, bytes): (&Layout, &[u8]),
    mut rows: Vec<Move>,
    layout: &Layout,
    buffer: &mut [u8],
) {
    let formats = [source.format(), layout.format()];
    let are_trellis = formats.iter().all(|format| matches!(format, Format::Trellis(_)));
    assert!(are_trellis || formats[0].for_other_rows() == formats[1], "{formats:?} differ");
    assert_eq!(source.matrix()[1], layout.matrix()[1]);
    rows.sort_unstable();
    with_family!(Layout: layout, layout => {
        let source = source.try_into().expect("one format has one family");
        layout.copy_rows((source, bytes), &rows, buffer)
    })
}

/// Ends a buffer with the order of its inputs, unless that gives two of them one place.
pub fn place_order(order: &[u8], buffer: &mut [u8]) -> Result<()> {
    let places = order.as_chunks().0;
    let mut is_free = vec![true; places.len()];
    for (input, &place) in places.iter().enumerate() {
        let place = u32::from_le_bytes(place);
        if !is_free.get_mut(place as usize).is_some_and(core::mem::take) {
            let problem =
                format!("input {input} has the place {place}, which is taken or beyond its row");
            return Err(Error::InvalidData(problem));
        }
    }
    let start = buffer.len() - order.len();
    buffer[start..].copy_from_slice(order);
    Ok(())
}

/// The bytes that a file holds for a buffer.
pub fn to_file(layout: &Layout, buffer: &[u8]) -> Vec<u8> {
    let mut file = vec![0; layout.file_bytes()];
    if !file.is_empty() {
        with_family!(Layout: layout, layout => layout.write_file(buffer, &mut file));
    }
    file
}

/// Decodes everything, or the given positions of the first axis.
pub fn decode(layout: &Layout, buffer: &[u8], rows: Option<&[usize]>, out: &mut [f32]) {
    with_family!(Layout: layout, layout => layout.decode_rows(buffer, rows, out));
}
