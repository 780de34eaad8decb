//! One stage's files, and its reports of progress.

use std::time::{Duration, Instant};

use serde::{Serialize, de::DeserializeOwned};
use shared::{
    manifest::{FileRecord, StageRecord},
    results::evals::Sequence,
};

use super::{RunFolder, output::Output, parts::Parts};
use crate::{Result, error::At};

/// Follows a study as it runs.
pub trait Observer {
    /// A stage has moved on. It has got through `count` more of `what`, such as tokens.
    fn progress(&mut self, stage: &StageRecord, count: usize, what: &str);
    fn note(&mut self, message: &str);
}

/// One stage's share of the run folder.
pub struct Desk<'a> {
    pub folder: &'a mut RunFolder,
    pub parts: Parts,
    observer: &'a mut dyn Observer,
    /// The stage's place in the manifest.
    index: usize,
    /// A shard leaves the manifest alone.
    is_shard: bool,
    saved: Instant,
    pub(super) written: Vec<FileRecord>,
}

impl<'a> Desk<'a> {
    pub(crate) fn new(
        folder: &'a mut RunFolder,
        index: usize,
        observer: &'a mut dyn Observer,
        is_shard: bool,
    ) -> Result<Self> {
        let parts = Parts::of(&folder.root, &folder.manifest.stages[index]);
        std::fs::create_dir_all(&parts.folder).at(&parts.folder)?;
        if !is_shard {
            folder.manifest.stages[index].seconds += parts.take_seconds();
        }
        Ok(Self {
            folder,
            parts,
            observer,
            index,
            is_shard,
            saved: Instant::now(),
            written: Vec::new(),
        })
    }

    /// Ends the stage: its files join the manifest, and its parts go.
    pub(crate) fn close(mut self) -> Result<()> {
        self.folder.manifest.files.append(&mut self.written);
        let (finished, record) = (!self.is_shard, self.record());
        (record.units_done, record.finished) = (record.units as f64, finished);
        self.save()?;
        self.advance(0.0, 0, "")?;
        if finished {
            self.parts.discard();
        }
        Ok(())
    }

    /// Records a headline figure, if there is one.
    pub fn figure(&mut self, name: String, value: Option<f64>) {
        self.record()
            .figures
            .extend(value.filter(|value| value.is_finite()).map(|value| (name, value)));
    }

    pub(crate) fn record(&mut self) -> &mut StageRecord {
        &mut self.folder.manifest.stages[self.index]
    }

    /// Reports more units done, or a share of one. The manifest follows about once a second.
    pub fn advance(&mut self, units: f64, count: usize, what: &str) -> Result<()> {
        self.record().units_done += units;
        self.observer.progress(&self.folder.manifest.stages[self.index], count, what);
        if self.saved.elapsed() > Duration::from_secs(1) { self.save() } else { Ok(()) }
    }

    /// Reports an iteration. A manifest that cannot be saved fails the stage at its next step.
    pub fn tick(&mut self) {
        let _ = self.advance(0.0, 1, "iterations");
    }

    /// Every unit's part, if they are JSON.
    pub fn read_parts<T: DeserializeOwned>(&self) -> Result<Vec<T>> {
        (0..self.folder.manifest.stages[self.index].units)
            .map(|unit| self.parts.read_json(unit))
            .collect()
    }

    pub fn note(&mut self, message: &str) {
        self.observer.note(message);
    }

    /// The time that this stage has taken so far.
    pub fn seconds(&mut self) -> f64 {
        self.record().seconds + self.saved.elapsed().as_secs_f64()
    }

    fn save(&mut self) -> Result<()> {
        let spent = std::mem::replace(&mut self.saved, Instant::now()).elapsed().as_secs_f64();
        self.record().seconds += spent;
        if self.is_shard { self.parts.log_seconds(spent) } else { self.folder.save() }
    }

    /// The sequences with these ids. A shard has only made its own, which are not joined yet.
    pub fn sequences(&self, ids: &[usize]) -> Result<Vec<Sequence>> {
        match self.folder.sequences()? {
            Some(all) if ids.len() == all.len() && ids.is_sorted() => Ok(all),
            Some(all) => Ok(ids.iter().map(|&id| all[id].clone()).collect()),
            None => {
                let parts = Parts::of(&self.folder.root, &self.folder.manifest.stages[0]);
                ids.iter().map(|&id| parts.read_json(id)).collect()
            }
        }
    }

    /// Makes a result file. It joins the manifest when the stage ends.
    pub fn write_with(
        &mut self,
        path: &str,
        fill: impl FnOnce(&Parts, &mut Output) -> Result<()>,
    ) -> Result<()> {
        let mut output = Output::create(self.folder.root.join(path), &self.parts.folder)?;
        fill(&self.parts, &mut output)?;
        let (checksum, stage) = (format!("{:016x}", output.checksum()), self.record().stage);
        self.written.push(FileRecord {
            path: path.into(),
            stage,
            bytes: output.commit_to_disk()?,
            checksum,
        });
        Ok(())
    }

    pub fn write(&mut self, path: &str, bytes: &[u8]) -> Result<()> {
        self.write_with(path, |_, output| output.write(bytes))
    }

    pub fn write_json(&mut self, path: &str, value: &impl Serialize) -> Result<()> {
        self.write(path, &serde_json::to_vec_pretty(value).at(path)?)
    }

    /// Joins parts that are JSON into a file with a line for each.
    pub fn join_lines(&mut self, path: &str) -> Result<()> {
        let units = self.record().units;
        self.write_with(path, |parts, output| {
            (0..units).try_for_each(|unit| {
                parts.read(unit, |line| output.write(line)).and(output.write(b"\n"))
            })
        })
    }
}
