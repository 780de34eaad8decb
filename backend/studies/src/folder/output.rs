//! A file that appears whole or not at all, with a checksum of what was written.

use std::{
    fs::{self, File},
    io::{BufWriter, Read, Write},
    path::{Path, PathBuf},
};

use tempfile::NamedTempFile;
use xxhash_rust::xxh3::Xxh3;

use crate::{Error, Result, error::At};

/// How the name of a file that is still being written starts.
pub const DRAFT: &str = ".tmp";

pub struct Output {
    path: PathBuf,
    file: BufWriter<NamedTempFile>,
    hash: Xxh3,
    bytes: u64,
}

impl Output {
    /// Until it is committed, the file is in `scratch`, which must be on the same file system.
    pub fn create(path: PathBuf, scratch: &Path) -> Result<Self> {
        // Made by hand, so that it gets the user's usual permissions.
        let file = tempfile::Builder::new()
            .prefix(DRAFT)
            .make_in(scratch, |path| File::create_new(path))
            .at(&path)?;
        Ok(Self {
            path,
            file: BufWriter::with_capacity(1 << 18, file),
            hash: Xxh3::new(),
            bytes: 0,
        })
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.hash.update(bytes);
        self.bytes += bytes.len() as u64;
        self.file.write_all(bytes).at(&self.path)
    }

    pub fn checksum(&self) -> u64 {
        self.hash.digest()
    }

    /// For a file that others are deleted in favour of: it must survive a loss of power, and a
    /// network disk may say only now that it is full.
    pub fn commit_to_disk(mut self) -> Result<u64> {
        self.file.flush().and_then(|()| self.file.get_ref().as_file().sync_data()).at(&self.path)?;
        self.commit()
    }

    /// Moves the file into place, and returns its size.
    pub fn commit(self) -> Result<u64> {
        let file = self.file.into_inner().map_err(|error| error.into_error()).at(&self.path)?;
        fs::create_dir_all(self.path.with_file_name("")).at(&self.path)?;
        file.persist(&self.path).map_err(|error| error.error).at(&self.path)?;
        Ok(self.bytes)
    }
}

/// The checksum of all that a reader gives.
pub fn checksum(mut reader: impl Read) -> std::io::Result<u64> {
    let (mut hash, mut piece) = (Xxh3::new(), vec![0; 1 << 18]);
    while let length @ 1.. = reader.read(&mut piece)? {
        hash.update(&piece[..length]);
    }
    Ok(hash.digest())
}

/// Fills a new folder beside its place and then moves it there, so that a failure leaves nothing.
pub fn build_whole<T, E: From<Error>>(
    folder: &Path,
    fill: impl FnOnce(&Path) -> Result<T, E>,
) -> Result<T, E> {
    if folder.read_dir().is_ok_and(|mut entries| entries.next().is_some()) {
        return Err(Error::file(folder, "this folder is not empty. Choose a new --out").into());
    }
    // The name is fixed, so that the next attempt clears what a killed one left.
    let place = std::path::absolute(folder).at(folder)?;
    let scratch = place
        .with_file_name(format!("{DRAFT}-{}", place.file_name().unwrap_or_default().display()));
    let _lock = super::lock(&scratch, false)?;
    scopeguard::defer!(_ = fs::remove_dir_all(&scratch););
    let draft = scratch.join("draft");
    let _ = fs::remove_dir_all(&draft);
    fs::create_dir(&draft).at(&draft)?;
    let result = fill(&draft)?;
    fs::rename(&draft, folder).at(folder)?;
    Ok(result)
}
