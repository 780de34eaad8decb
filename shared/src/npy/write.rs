//! Writing arrays.

use std::io::{self, Cursor, Write};

use bytemuck::{Pod, cast_slice};
use half::f16;
use zip::{CompressionMethod, ZipWriter, write::SimpleFileOptions};

/// A number that can be written to an array file.
pub trait Item: Pod {
    const DESCR: &str;
}

impl Item for f16 {
    const DESCR: &str = "<f2";
}

impl Item for f32 {
    const DESCR: &str = "<f4";
}

impl Item for u8 {
    const DESCR: &str = "|u1";
}

impl Item for i32 {
    const DESCR: &str = "<i4";
}

/// The start of a `.npy` file. The values follow in C order, so that they can be streamed.
pub fn header<T: Item>(shape: &[usize]) -> Vec<u8> {
    header_of(T::DESCR, shape)
}

pub(super) fn header_of(descr: &str, shape: &[usize]) -> Vec<u8> {
    const MAGIC: &[u8] = b"\x93NUMPY\x01\x00";
    let shape: String = shape.iter().map(|length| format!("{length},")).collect();
    let dict = format!("{{'descr': '{}', 'fortran_order': False, 'shape': ({shape})}}", descr);
    let preamble = MAGIC.len() + size_of::<u16>();
    let padded = (preamble + dict.len() + 1).next_multiple_of(64) - preamble - 1;
    let dict = format!("{dict:padded$}\n");
    [MAGIC, &(dict.len() as u16).to_le_bytes(), dict.as_bytes()].concat()
}

/// A whole `.npy` file.
pub fn file<T: Item>(shape: &[usize], values: &[T]) -> Vec<u8> {
    [&header::<T>(shape), cast_slice(values)].concat()
}

/// A `.npz` file of named `.npy` files.
pub fn archive(
    files: impl IntoIterator<Item = (String, Vec<u8>)>,
    method: CompressionMethod,
) -> io::Result<Vec<u8>> {
    let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
    for (name, file) in files {
        zip.start_file(
            format!("{name}.npy"),
            SimpleFileOptions::default().compression_method(method),
        )?;
        zip.write_all(&file)?;
    }
    Ok(zip.finish()?.into_inner())
}
