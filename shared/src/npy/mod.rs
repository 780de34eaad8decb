//! NumPy's array files: `.npy`, and `.npz`, which is a zip of them.

mod layout;
mod widen;
mod write;

use std::{
    borrow::Cow,
    io::{self, Cursor, Read},
};

use bytemuck::pod_read_unaligned;
use half::f16;
use npyz::{DType, Endianness, NpyHeader, Order, TypeChar};
pub use zip::CompressionMethod;
use zip::{ZipArchive, result::ZipError};

pub use layout::Layout;
use write::header_of;
pub use write::{Item, archive, file, header};

/// NumPy's own limit.
const MAX_HEADER: usize = 10_000;
/// The most that one array of an archive may take unpacked.
const MAX_MEMBER: u64 = 128 << 20;

#[derive(Debug, thiserror::Error)]
pub enum NpyError {
    #[error("not a .npy array ({0})")]
    Header(io::Error),
    #[error("not a .npz archive ({0})")]
    Archive(ZipError),
    #[error("the array holds {0}, not real numbers")]
    NotReal(String),
    #[error("the array is cut short: its shape {shape:?} needs more than its {bytes} bytes")]
    Short { shape: Vec<usize>, bytes: usize },
    #[error("it is in Fortran order, where a token is no one piece")]
    FortranOrder,
    #[error("{0}")]
    Layout(&'static str),
}

/// An array of real numbers. It borrows the file's bytes if they are little-endian in C order.
pub struct Array<'a> {
    shape: Vec<usize>,
    kind: TypeChar,
    item_size: usize,
    data: Cow<'a, [u8]>,
}

impl<'a> Array<'a> {
    pub fn parse(mut file: &'a [u8]) -> Result<Self, NpyError> {
        let header = read_header(&mut file)?;
        let not_real = || NpyError::NotReal(header.dtype().descr());
        let DType::Plain(item) = header.dtype() else { return Err(not_real()) };
        let (kind, item_size) = (item.type_char(), item.size_field() as usize);
        match (kind, item_size) {
            (TypeChar::Float, 2 | 4 | 8 | 16) | (TypeChar::Bool, 1) => {}
            (TypeChar::Int | TypeChar::Uint, 1 | 2 | 4 | 8) => {}
            _ => return Err(not_real()),
        }
        let shape: Vec<_> = header.shape().iter().map(|&n| n as usize).collect();
        let size = header.shape().iter().try_fold(item_size as u64, |size, &n| size.checked_mul(n));
        let Some(data) = size.and_then(|size| file.get(..usize::try_from(size).ok()?)) else {
            return Err(NpyError::Short { shape, bytes: file.len() });
        };
        let mut data = Cow::Borrowed(data);
        if header.order() == Order::Fortran {
            data = to_c_order(&data, &shape, item_size).into();
        }
        if item.endianness() == Endianness::Big {
            data.to_mut().chunks_exact_mut(item_size).for_each(<[u8]>::reverse);
        }
        Ok(Self { shape, kind, item_size, data })
    }

    /// The array of this name in a `.npz` file, if there is one.
    pub fn in_archive(file: &[u8], name: &str) -> Result<Option<Array<'static>>, NpyError> {
        let mut bytes = Vec::new();
        match ZipArchive::new(Cursor::new(file))
            .map_err(NpyError::Archive)?
            .by_name(&format!("{name}.npy"))
        {
            Err(ZipError::FileNotFound) => return Ok(None),
            Err(error) => return Err(NpyError::Archive(error)),
            Ok(member) if member.size() > MAX_MEMBER => {
                return Err(NpyError::Layout("it holds an array of over 128 MiB"));
            }
            Ok(member) => {
                member.take(MAX_MEMBER).read_to_end(&mut bytes).map_err(NpyError::Header)?
            }
        };
        let Array { shape, kind, item_size, data } = Array::parse(&bytes)?;
        Ok(Some(Array { shape, kind, item_size, data: data.into_owned().into() }))
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Fills `out` with the values from the flat index `start` on.
    pub fn read(&self, start: usize, out: &mut [f32]) {
        let bytes = &self.data[start * self.item_size..][..out.len() * self.item_size];
        match (self.kind, self.item_size, bytemuck::try_cast_slice::<u8, f16>(bytes)) {
            (TypeChar::Float, 2, Ok(halves)) => widen::halves(halves, out),
            (TypeChar::Float, 4, _) => bytemuck::cast_slice_mut(out).copy_from_slice(bytes),
            _ => {
                let items = bytes.chunks_exact(self.item_size);
                out.iter_mut().zip(items).for_each(|(x, item)| *x = self.value(item) as f32);
            }
        }
    }

    /// Every value, in C order.
    pub fn values(&self) -> impl Iterator<Item = f64> {
        self.data.chunks_exact(self.item_size).map(|item| self.value(item))
    }

    fn value(&self, item: &[u8]) -> f64 {
        let bits = || item.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
        let spare = 64usize.saturating_sub(8 * item.len());
        match (self.kind, item.len()) {
            (TypeChar::Float, 2) => pod_read_unaligned::<f16>(item).into(),
            (TypeChar::Float, 4) => pod_read_unaligned::<f32>(item).into(),
            (TypeChar::Float, 8) => pod_read_unaligned(item),
            (TypeChar::Float, _) => widen::long_double(item),
            (TypeChar::Int, _) => ((bits() << spare) as i64 >> spare) as f64,
            _ => bits() as f64,
        }
    }
}

/// A `.npy` file of the same values, little-endian and in C order.
pub fn in_c_order(file: &[u8]) -> Result<Vec<u8>, NpyError> {
    let Array { shape, kind, item_size, data } = Array::parse(file)?;
    Ok([&header_of(&format!("<{kind}{item_size}"), &shape)[..], &data].concat())
}

fn to_c_order(data: &[u8], shape: &[usize], item_size: usize) -> Vec<u8> {
    let mut out = Vec::with_capacity(data.len());
    for mut flat in 0..data.len() / item_size {
        // The last axis varies fastest in C order, and slowest in Fortran's.
        let mut from = 0;
        for &length in shape.iter().rev() {
            from = from * length + flat % length;
            flat /= length;
        }
        out.extend_from_slice(&data[from * item_size..][..item_size]);
    }
    out
}

/// The parser allocates what a header claims, and takes exponential time on nested brackets.
fn read_header(file: &mut &[u8]) -> Result<NpyHeader, NpyError> {
    let (length, text) = match **file {
        [0x93, b'N', b'U', b'M', b'P', b'Y', 1, _, a, b, ref text @ ..] => {
            (u32::from_le_bytes([a, b, 0, 0]), text)
        }
        [0x93, b'N', b'U', b'M', b'P', b'Y', _, _, a, b, c, d, ref text @ ..] => {
            (u32::from_le_bytes([a, b, c, d]), text)
        }
        _ => return Err(NpyError::Layout("not a .npy array")),
    };
    let brackets =
        text.iter().take(MAX_HEADER.min(length as usize)).filter(|byte| b"{[(".contains(byte));
    if length as usize > MAX_HEADER || brackets.count() > 4 {
        return Err(NpyError::Layout(
            "its header is over 10,000 bytes, or is not that of a plain array of numbers",
        ));
    }
    NpyHeader::from_reader(file).map_err(NpyError::Header)
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn what_is_written_reads_back() {
        let file =
            archive([("pos".into(), file(&[3], &[-3, 0, i32::MAX]))], CompressionMethod::Deflated)
                .unwrap();
        let array = Array::in_archive(&file, "pos").unwrap().unwrap();
        assert_eq!(array.values().collect::<Vec<_>>(), [-3.0, 0.0, i32::MAX.into()]);
        assert!(Array::in_archive(&file, "other").unwrap().is_none());
    }

    #[test]
    fn a_shape_larger_than_the_file_is_refused() {
        let file = header::<f32>(&[1 << 20, 1 << 20]);
        assert!(matches!(Array::parse(&file), Err(NpyError::Short { .. })));
    }

    #[test]
    fn an_array_without_tokens_cannot_claim_rows_of_any_size() {
        for file in
            [header_of("|S4444444404444444444", &[0, 2, 3]), header::<f32>(&[0, 1 << 31, 1 << 31])]
        {
            assert!(Layout::parse(&file, file.len() as u64, None).is_err());
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 256, rng_seed: RngSeed::Fixed(0), ..ProptestConfig::default() })]

        #[test]
        fn any_shape_reads_back_and_no_damage_panics(shape in prop::collection::vec(0..5usize, 0..5), at in 0..200usize, byte: u8) {
            let values = Vec::from_iter((0..shape.iter().product::<usize>()).map(|n| n as f32 - 2.5));
            let mut bytes = file(&shape, &values);
            let array = Array::parse(&bytes).unwrap();
            prop_assert!(array.shape() == shape && array.values().eq(values.into_iter().map(f64::from)));
            bytes.get_mut(at).into_iter().for_each(|old| *old = byte);
            for damaged in [&bytes, &bytes[..at.min(bytes.len())]].into_iter().flat_map(Array::parse) {
                prop_assert_eq!(damaged.values().count(), damaged.shape().iter().product::<usize>());
            }
        }
    }
}
