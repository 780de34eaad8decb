//! Fetches some tokens' rows of an activation array, with as few bytes as its host allows.

use std::{cell::RefCell, ops::Range, rc::Rc};

use futures_util::{StreamExt, TryStreamExt, stream};
use shared::npy::{self, Layout, NpyError};

use crate::source::Source;

/// A file up to this size is simply downloaded if its host serves no ranges.
const SMALL: u64 = 8 << 20;
/// Enough for any array's header.
const HEAD: u64 = 10_240;
const AT_ONCE: usize = 4;

thread_local!(static LAST_WHOLE: RefCell<Option<(ArrayFile, Rc<Vec<u8>>)>> = const { RefCell::new(None) });

#[derive(Clone, PartialEq)]
pub struct ArrayFile {
    pub source: Source,
    pub name: String,
    pub path: String,
    pub size: u64,
}

pub enum Problem {
    /// The host serves only whole files, and this one has this many bytes.
    NeedsWhole(u64),
    Other(String),
}

impl From<String> for Problem {
    fn from(text: String) -> Self {
        Self::Other(text)
    }
}

impl ArrayFile {
    /// `tokens` is how many rows it must have, if that is known.
    pub async fn layout(
        &self,
        tokens: Option<usize>,
        may_take_whole: bool,
    ) -> Result<Layout, Problem> {
        let head = 0..HEAD.min(self.size).max(1);
        // Ranges over compressed bytes give something else than the file's first bytes.
        let head = match self
            .source
            .range(&self.path, head, self.size)
            .await?
            .filter(|head| head.starts_with(b"\x93NUMPY"))
        {
            Some(head) => Rc::new(head),
            None => self.whole(may_take_whole).await?,
        };
        let explain = |error: NpyError| format!("{}: {error}.", self.path);
        match Layout::parse(&head, self.size, tokens) {
            // No token is one piece of such a file, so it is read whole and kept in the usual order.
            Err(NpyError::FortranOrder) => {
                let bytes =
                    Rc::new(npy::in_c_order(&self.whole(may_take_whole).await?).map_err(explain)?);
                LAST_WHOLE.set(Some((self.clone(), bytes.clone())));
                Ok(Layout::parse(&bytes, bytes.len() as u64, tokens).map_err(explain)?)
            }
            layout => Ok(layout.map_err(explain)?),
        }
    }

    /// A `.npy` file of just these rows.
    pub async fn rows(
        &self,
        runs: &[Range<usize>],
        tokens: usize,
        may_take_whole: bool,
    ) -> Result<Vec<u8>, Problem> {
        let layout = self.layout(Some(tokens), may_take_whole).await?;
        let parts = stream::iter(runs)
            .map(|run| self.part(layout.bytes_of(run), may_take_whole))
            .buffered(AT_ONCE);
        let header = layout.header(runs.iter().map(Range::len).sum());
        parts
            .try_fold(header, async |mut file, part| {
                file.extend(part);
                Ok(file)
            })
            .await
    }

    async fn part(&self, range: Range<u64>, may_take_whole: bool) -> Result<Vec<u8>, Problem> {
        if self.kept().is_none()
            && let Some(part) = self.source.range(&self.path, range.clone(), self.size).await?
        {
            return Ok(part);
        }
        Ok(self.whole(may_take_whole).await?[range.start as usize..range.end as usize].into())
    }

    fn kept(&self) -> Option<Rc<Vec<u8>>> {
        LAST_WHOLE.with_borrow(|last| {
            last.as_ref().filter(|(file, _)| file == self).map(|(_, bytes)| bytes.clone())
        })
    }

    async fn whole(&self, may_take_whole: bool) -> Result<Rc<Vec<u8>>, Problem> {
        if let Some(bytes) = self.kept() {
            return Ok(bytes);
        }
        if self.size > SMALL && !may_take_whole && matches!(self.source, Source::Host { .. }) {
            return Err(Problem::NeedsWhole(self.size));
        }
        let bytes = Rc::new(self.source.bytes(&self.path).await?);
        if bytes.len() as u64 != self.size {
            return Err(format!(
                "{} has {} bytes, and its run lists {}. Upload it again.",
                self.path,
                bytes.len(),
                self.size
            )
            .into());
        }
        LAST_WHOLE.set(Some((self.clone(), bytes.clone())));
        Ok(bytes)
    }
}

impl Problem {
    pub fn into_text(self) -> String {
        match self {
            Self::NeedsWhole(size) => format!(
                "This host does not serve parts of files, so this needs the whole array: {}.",
                shared::tiers::size_text(size)
            ),
            Self::Other(text) => text,
        }
    }
}
