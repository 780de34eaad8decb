//! A run folder and its manifest.

mod desk;
mod output;
mod parts;

use std::{
    fs::{self, File, TryLockError},
    io::{BufReader, ErrorKind},
    path::{Path, PathBuf},
};

use serde::de::DeserializeOwned;
use shared::{
    manifest::{self, FileRecord, Manifest, ManifestError, Stage, StageRecord},
    results::evals::{self, Sequence},
    study::Study,
};

pub use desk::{Desk, Observer};
pub use output::build_whole;
use output::{DRAFT, Output, checksum};
pub use parts::Parts;

use crate::{Error, Result, error::At, files::study};

/// The settings in effect, as a study file that repeats the run.
pub const STUDY_FILE: &str = "study.toml";
/// For a cluster's scripts and logs, which come before the run itself.
pub const JOBS_FOLDER: &str = "slurm";
const LOCK_FILE: &str = ".lock";

pub struct RunFolder {
    pub root: PathBuf,
    pub manifest: Manifest,
}

impl RunFolder {
    pub fn open(root: &Path) -> Result<Self> {
        let missing =
            || Error::file(root, format!("this is not a run folder: it has no {}", manifest::PATH));
        Self::find(root)?.ok_or_else(missing)
    }

    /// None if there is no run here.
    pub fn find(root: &Path) -> Result<Option<Self>> {
        let path = root.join(manifest::PATH);
        match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            json => Ok(Some(Self {
                root: root.into(),
                manifest: Manifest::parse(&json.at(&path)?).at(&path)?,
            })),
        }
    }

    /// Like [`Self::find`], but also None for a run of this study that has lost its manifest.
    pub(crate) fn to_resume(root: &Path, study: &Study) -> Result<Option<Self>> {
        let json = fs::read(root.join(manifest::PATH)).unwrap_or_default();
        let is_own = |saved: Study| saved.name == study.name && saved.model.id == study.model.id;
        let is_lost = matches!(Manifest::parse(&json), Err(ManifestError::Damaged(_)))
            && root.join(LOCK_FILE).exists()
            && study::read(&root.join(STUDY_FILE).to_string_lossy()).is_ok_and(is_own);
        if is_lost {
            return Ok(None);
        }
        // Looked at before the manifest, which a shard that starts beside this one writes first.
        let is_foreign = |entry: fs::DirEntry| {
            entry.file_name() != JOBS_FOLDER
                && !entry.file_name().to_string_lossy().starts_with('.')
        };
        let has_files = fs::read_dir(root).into_iter().flatten().flatten().any(is_foreign);
        match Self::find(root)? {
            None if has_files => Err(Error::file(
                root,
                "this folder holds other files, and no run.json. Choose a new or empty --out",
            )),
            found => Ok(found),
        }
    }

    /// Deletes the drafts and the joined parts that a killed process left. They cost only space.
    pub(crate) fn sweep(&self) {
        let entries = fs::read_dir(&self.root).into_iter().flatten().flatten();
        entries
            .filter(|entry| entry.file_name().to_string_lossy().starts_with(DRAFT))
            .for_each(|draft| _ = fs::remove_file(draft.path()));
        let finished = self.manifest.stages.iter().filter(|record| record.finished);
        finished.for_each(|record| Parts::of(&self.root, record).discard());
    }

    pub fn read_json<T: DeserializeOwned>(&self, file: &str) -> Result<Option<T>> {
        let path = self.root.join(file);
        let read = |_| serde_json::from_slice(&fs::read(&path).at(&path)?).at(&path);
        self.manifest.file(file).map(read).transpose()
    }

    /// Each question's first reply, or the text that was given. None until that stage has finished.
    pub fn sequences(&self) -> Result<Option<Vec<Sequence>>> {
        let file =
            [evals::REPLIES, evals::GIVEN].into_iter().find_map(|file| self.manifest.file(file));
        let Some(file) = file else { return Ok(None) };
        let path = self.root.join(&file.path);
        if !self.is_intact(file) {
            return Err(Error::file(
                path,
                "it is missing or has changed since its run wrote it. Run that study again",
            ));
        }
        let lines = BufReader::new(File::open(&path).at(&path)?);
        let all = serde_json::Deserializer::from_reader(lines).into_iter::<Sequence>();
        let first =
            all.take_while(|read| read.as_ref().map_or(true, |s| s.seq_id == s.question_id));
        first.collect::<Result<_, _>>().map(Some).at(&path)
    }

    /// Adds a stage that is made without a model, unless it writes nothing.
    pub(crate) fn add_stage(
        &mut self,
        stage: Stage,
        observer: &mut dyn Observer,
        fill: impl FnOnce(&mut Desk) -> Result<()>,
    ) -> Result<()> {
        let index = self.manifest.stages.len();
        self.manifest.stages.push(StageRecord::new(stage, None, "imported".into(), 1));
        let mut desk = Desk::new(self, index, observer, false)?;
        fill(&mut desk)?;
        if !desk.written.is_empty() {
            return desk.close();
        }
        desk.parts.discard();
        self.manifest.stages.pop();
        self.save()
    }

    /// Writes a file from its pieces, and lists it as `like` is listed.
    pub(crate) fn add_file<'a>(
        &mut self,
        like: &FileRecord,
        pieces: impl IntoIterator<Item = &'a [u8]>,
    ) -> Result<()> {
        fs::create_dir_all(&self.root).at(&self.root)?;
        let mut output = Output::create(self.root.join(&like.path), &self.root)?;
        pieces.into_iter().try_for_each(|piece| output.write(piece))?;
        let checksum = format!("{:016x}", output.checksum());
        self.manifest.files.push(FileRecord { bytes: output.commit()?, checksum, ..like.clone() });
        Ok(())
    }

    pub(crate) fn save(&self) -> Result<()> {
        self.write(manifest::PATH, &serde_json::to_vec_pretty(&self.manifest).at(&self.root)?)
    }

    pub(crate) fn write(&self, file: &str, bytes: &[u8]) -> Result<()> {
        let mut output = Output::create(self.root.join(file), &self.root)?;
        output.write(bytes)?;
        output.commit_to_disk().map(drop)
    }

    pub(crate) fn files_of(&self, stage: Stage) -> impl Iterator<Item = &FileRecord> {
        self.manifest.files.iter().filter(move |file| file.stage == stage)
    }

    /// The checksums of a stage's files, but for the one that holds a timing.
    pub(crate) fn fingerprint(&self, stage: Stage) -> String {
        self.files_of(stage)
            .filter(|file| file.path != evals::SUMMARY)
            .map(|file| file.checksum.as_str())
            .collect()
    }

    pub(crate) fn has_its_size(&self, file: &FileRecord) -> bool {
        self.root.join(&file.path).metadata().is_ok_and(|found| found.len() == file.bytes)
    }

    /// Synced and network folders lose and truncate files, so nothing is taken on trust.
    pub(crate) fn is_intact(&self, file: &FileRecord) -> bool {
        let actual = File::open(self.root.join(&file.path)).and_then(checksum);
        actual.is_ok_and(|actual| format!("{actual:016x}") == file.checksum)
    }

    /// Moves a folder of results out of the way, with the manifest that describes them.
    pub(crate) fn set_aside(&self, folder: &str, name: &str) -> Result<Option<PathBuf>> {
        // Finished units stay too, and are taken up again if their settings come back.
        let results = self.root.join(folder);
        if !results.exists() {
            return Ok(None);
        }
        let mut places = (1..).map(|n| self.root.join(format!("superseded/{name}-{n}")));
        let place = places.find(|place| !place.exists()).expect("there is no last number");
        fs::create_dir_all(place.with_file_name("")).at(&place)?;
        fs::rename(&results, &place).at(&results)?;
        if let Ok(old) = fs::read(self.root.join(manifest::PATH))
            && !place.join(manifest::PATH).exists()
        {
            fs::write(place.join(manifest::PATH), old).at(&place)?;
        }
        Ok(Some(place))
    }
}

/// Keeps a second writer out, where the file system has locks. Shards share theirs. Without locks,
/// writers of one study still do no harm: their files are equal, and each appears whole.
pub(crate) fn lock(root: &Path, is_shard: bool) -> Result<File> {
    fs::create_dir_all(root).at(root)?;
    let file =
        File::options().read(true).append(true).create(true).open(root.join(LOCK_FILE)).at(root)?;
    match if is_shard { file.try_lock_shared() } else { file.try_lock() } {
        Err(TryLockError::WouldBlock) => {
            Err(Error::file(root, "another looplens is writing to this run"))
        }
        _ => Ok(file),
    }
}
