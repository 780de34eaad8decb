//! The finished units of a stage: a file each, written once and ending in its checksum.

use std::{
    fs::{self, File},
    io::{Read, Write},
    path::{Path, PathBuf},
};

use serde::{Serialize, de::DeserializeOwned};
use shared::manifest::StageRecord;

use super::output::{Output, checksum};
use crate::{Result, error::At, files::arrays};

const TRAILER: usize = size_of::<u64>();
/// A line for each stretch of time that a shard has spent on the stage.
const SECONDS: &str = "seconds";

#[derive(Clone)]
pub struct Parts {
    pub folder: PathBuf,
}

impl Parts {
    /// The folder is named by the stage's key, so units made under other settings never mix in.
    pub fn of(run: &Path, record: &StageRecord) -> Self {
        Self { folder: run.join("parts").join(format!("{}-{}", record.stage, record.key)) }
    }

    fn path(&self, unit: usize) -> PathBuf {
        self.folder.join(format!("{unit}.part"))
    }

    /// Whether a unit's file is there and intact.
    pub fn has(&self, unit: usize) -> bool {
        let verify = || -> std::io::Result<bool> {
            let (mut file, mut trailer) = (File::open(self.path(unit))?, [0; TRAILER]);
            let length = file.metadata()?.len().saturating_sub(TRAILER as u64);
            let actual = checksum((&mut file).take(length))?;
            file.read_exact(&mut trailer)?;
            Ok(actual == u64::from_le_bytes(trailer))
        };
        verify().unwrap_or(false)
    }

    /// Drops the units that were made from another input than this. Equal settings do not rule that
    /// out, since replies that are written again on another device may differ.
    pub(crate) fn tie_to(&self, input: &str) -> Result<()> {
        let record = self.folder.join("input");
        match fs::read_to_string(&record) {
            Ok(earlier) if earlier == input => return Ok(()),
            Ok(_) => fs::remove_dir_all(&self.folder).at(&self.folder)?,
            Err(_) => {}
        }
        fs::create_dir_all(&self.folder).at(&self.folder)?;
        let mut output = Output::create(record, &self.folder)?;
        output.write(input.as_bytes()).and(output.commit().map(drop))
    }

    pub fn begin(&self, unit: usize) -> Result<Output> {
        Output::create(self.path(unit), &self.folder)
    }

    pub fn seal(mut part: Output) -> Result<()> {
        part.write(&part.checksum().to_le_bytes())?;
        part.commit().map(drop)
    }

    pub fn write_json(&self, unit: usize, value: &impl Serialize) -> Result<()> {
        let mut part = self.begin(unit)?;
        part.write(&serde_json::to_vec(value).at(self.path(unit))?)?;
        Self::seal(part)
    }

    /// Gives `take` what was written.
    pub fn read<T>(&self, unit: usize, take: impl FnOnce(&[u8]) -> Result<T>) -> Result<T> {
        let part = arrays::map(&self.path(unit))?;
        take(&part[..part.len().saturating_sub(TRAILER)])
    }

    pub fn read_json<T: DeserializeOwned>(&self, unit: usize) -> Result<T> {
        self.read(unit, |json| serde_json::from_slice(json).at(self.path(unit)))
    }

    pub(super) fn log_seconds(&self, seconds: f64) -> Result<()> {
        let path = self.folder.join(SECONDS);
        let log = File::options().create(true).append(true).open(&path);
        log.and_then(|mut log| log.write_all(format!("{seconds}\n").as_bytes())).at(path)
    }

    /// The time that shards have logged since this was last called.
    pub(super) fn take_seconds(&self) -> f64 {
        let path = self.folder.join(SECONDS);
        let log = fs::read_to_string(&path).and_then(|log| fs::remove_file(&path).and(Ok(log)));
        log.unwrap_or_default().lines().filter_map(|line| line.parse::<f64>().ok()).sum()
    }

    /// Once they are joined. Leftovers cost only space, so a failure here is no error.
    pub fn discard(&self) {
        let _ = fs::remove_dir_all(&self.folder);
        let _ = fs::remove_dir(self.folder.with_file_name(""));
    }
}
