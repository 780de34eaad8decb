//! The rows of an array of activations, for reading only some of them.

use std::ops::Range;

use npyz::{DType, Order};

use super::{NpyError, read_header, write::header_of};

/// Where a `.npy` file of [tokens, loops, width] keeps each token, known from its first bytes.
pub struct Layout {
    pub shape: [usize; 3],
    descr: String,
    data_start: u64,
    row_bytes: u64,
}

impl Layout {
    /// `size` is the whole file's, and `tokens` what its first axis must be, if that is known.
    pub fn parse(head: &[u8], size: u64, tokens: Option<usize>) -> Result<Self, NpyError> {
        let mut rest = head;
        let header = read_header(&mut rest)?;
        let (DType::Plain(item), &[rows, loops, width]) = (header.dtype(), header.shape()) else {
            return Err(NpyError::Layout("it is not an array of [tokens, loops, width]"));
        };
        let (data_start, row_bytes) = (
            (head.len() - rest.len()) as u64,
            loops.saturating_mul(width).saturating_mul(item.size_field()),
        );
        let problem = match tokens {
            _ if header.order() == Order::Fortran => return Err(NpyError::FortranOrder),
            // With no tokens, the file's size does not bound a row's.
            _ if !(1..1 << 32).contains(&row_bytes)
                || rows.saturating_mul(row_bytes).saturating_add(data_start) > size =>
            {
                "it is empty or cut short"
            }
            Some(tokens) if tokens as u64 != rows => {
                "it and its meta.npz differ in their number of tokens"
            }
            _ => {
                return Ok(Self {
                    shape: [rows, loops, width].map(|n| n as usize),
                    descr: item.to_string(),
                    data_start,
                    row_bytes,
                });
            }
        };
        Err(NpyError::Layout(problem))
    }

    pub fn bytes_of(&self, tokens: &Range<usize>) -> Range<u64> {
        let start = |token: usize| self.data_start + token as u64 * self.row_bytes;
        start(tokens.start)..start(tokens.end)
    }

    /// The start of a file like this one, with another number of tokens.
    pub fn header(&self, tokens: usize) -> Vec<u8> {
        header_of(&self.descr, &[tokens, self.shape[1], self.shape[2]])
    }
}
