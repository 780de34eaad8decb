//! A copy of a run that is small enough for a static host, and holds nothing of this machine.

use std::{collections::BTreeSet, path::Path};

use serde_json::Value;
use shared::{
    manifest::{FileRecord, Sample, State},
    npy::Layout,
    results::evals::{GIVEN, REPLIES},
    site::Site,
    study::Study,
    tiers::size_text,
    tokens::{self, META},
};

use crate::{
    Error, Result,
    error::{At, require},
    files::{arrays, study},
    folder::{RunFolder, STUDY_FILE},
};

/// GitHub's limit.
const MAX_FILE: u64 = 100_000_000;
/// Fewer tokens per sequence than this make no probe worth training.
const LEAST_TOKENS: usize = 4;

/// Writes the copy to `root`, within `max_bytes`. If `sites` is not empty, only those keep their arrays.
/// The questions keep only `labels` of their other columns.
pub fn export(
    run: &RunFolder,
    root: &Path,
    max_bytes: u64,
    sites: &[Site],
    labels: &[String],
) -> Result<RunFolder> {
    require!(
        run.manifest.state == State::Finished,
        "{} is not finished. Run its study to the end first",
        run.root.display()
    );
    let recorded = run.manifest.recorded_sites();
    if let Some(site) = sites.iter().find(|site| !recorded.contains(site)) {
        return Err(Error::file(&run.root, format!("it has no activations at {site}")));
    }
    let site_of =
        |file: &FileRecord| recorded.iter().find(|&&site| tokens::array_path(site) == file.path);
    let (arrays, others): (Vec<_>, Vec<_>) =
        run.manifest.files.iter().partition(|file| site_of(file).is_some());
    let arrays: Vec<_> = arrays
        .into_iter()
        .filter(|file| sites.is_empty() || site_of(file).is_some_and(|site| sites.contains(site)))
        .collect();
    for file in arrays.iter().chain(&others) {
        let is_inside = run
            .root
            .join(&file.path)
            .canonicalize()
            .ok()
            .zip(run.root.canonicalize().ok())
            .is_some_and(|(path, root)| path.starts_with(root));
        let is_plain = Path::new(&file.path)
            .components()
            .all(|part| matches!(part, std::path::Component::Normal(_)));
        require!(
            is_inside && is_plain && run.is_intact(file),
            "{} is missing, damaged or outside its run. Run the study again",
            file.path
        );
    }
    let manifest_bytes = serde_json::to_vec_pretty(&run.manifest).at(&run.root)?.len() as u64;
    // The settings stand in the manifest, and again in the study file.
    let fixed = 2 * manifest_bytes + others.iter().map(|file| file.bytes).sum::<u64>();
    require!(fixed <= max_bytes, "the results alone take {}. Raise --max-size", size_text(fixed));
    if let Some(file) = others.iter().find(|file| file.bytes > MAX_FILE) {
        return Err(Error::file(&file.path, "it is over the 100 MB that hosts allow one file"));
    }

    let mut copy = RunFolder { root: root.into(), manifest: run.manifest.clone() };
    (copy.manifest.study, copy.manifest.files) = (without_paths(&run.manifest.study), Vec::new());
    let is_sampled = !arrays.is_empty() && run.manifest.file(META).is_some();
    for file in others.iter().filter(|file| !(is_sampled && file.path == META)) {
        let path = run.root.join(&file.path);
        let bytes = arrays::map(&path)?;
        match &*file.path {
            REPLIES | GIVEN => {
                copy.add_file(file, [with_only(labels, &bytes).at(&path)?.as_bytes()])?
            }
            _ => copy.add_file(file, [&bytes[..]])?,
        }
    }
    if let Some(meta) = run.manifest.file(META).filter(|_| is_sampled) {
        copy.manifest.sample = Some(copy_sample(run, &mut copy, meta, &arrays, max_bytes - fixed)?);
    }
    copy.write(STUDY_FILE, study::to_toml(&copy.manifest.study)?.as_bytes())?;
    copy.save().map(|()| copy)
}

/// Sequences with only these labels. A bank's other columns may hold anything, such as people's names.
fn with_only(labels: &[String], sequences: &[u8]) -> Result<String, String> {
    let (mut lines, mut unseen) = (String::new(), BTreeSet::from_iter(labels));
    for sequence in serde_json::Deserializer::from_slice(sequences).into_iter::<Value>() {
        let mut sequence = sequence.map_err(|error| error.to_string())?;
        if let Some(Value::Object(own)) = sequence.get_mut("labels") {
            own.retain(|name, _| labels.contains(name));
            unseen.retain(|name| !own.contains_key(*name));
        }
        lines += &format!("{sequence}\n");
    }
    unseen.first().map_or(Ok(lines), |name| Err(format!("it has no label `{name}`")))
}

/// The same tokens of every array: all if they fit, or else a stretch of each sequence.
fn copy_sample(
    run: &RunFolder,
    copy: &mut RunFolder,
    meta: &FileRecord,
    arrays: &[&FileRecord],
    room: u64,
) -> Result<Sample> {
    let all = arrays::read_tokens(&run.root.join(META))?;
    let per_token = arrays.iter().map(|file| file.bytes.div_ceil(all.len().max(1) as u64));
    let budget = (room / per_token.clone().sum::<u64>())
        .min(MAX_FILE / per_token.max().unwrap_or(1)) as usize;
    let eligible = if budget >= all.len() {
        (0..all.len()).collect()
    } else {
        tokens::past_the_opening(&all, |row| row as u64)
    };
    let sequences = eligible.chunk_by(|&a, &b| all[a].seq_id == all[b].seq_id).count();
    require!(
        budget >= (LEAST_TOKENS * sequences).min(all.len()),
        "only {budget} tokens of its {sequences} sequences would fit. Raise --max-size, or name fewer --sites"
    );
    let runs = tokens::slice(&all, &eligible, budget, usize::MAX);
    let chosen: Vec<_> = runs.iter().flat_map(|run| &all[run.clone()]).copied().collect();

    copy.add_file(meta, [&tokens::to_archive(&chosen).at(META)?[..]])?;
    for file in arrays {
        let path = run.root.join(&file.path);
        let bytes = arrays::map(&path)?;
        let layout = Layout::parse(&bytes, file.bytes, Some(all.len())).at(&path)?;
        let rows = runs
            .iter()
            .map(|rows| layout.bytes_of(rows))
            .map(|range| &bytes[range.start as usize..range.end as usize]);
        copy.add_file(file, [&layout.header(chosen.len())[..]].into_iter().chain(rows))?;
    }
    Ok(Sample {
        tokens: chosen.len(),
        of: run.manifest.sample.map_or(all.len(), |earlier| earlier.of),
    })
}

/// Each local path is cut to its last name.
fn without_paths(original: &Study) -> Study {
    let mut study = original.clone();

    let last_name = |path: &mut String| {
        *path = Path::new(path).file_name().unwrap_or_default().display().to_string()
    };
    study::paths(&mut study, |id| Path::new(id).is_absolute()).into_iter().for_each(last_name);
    study.evals.iter_mut().for_each(|evals| last_name(&mut evals.python.program));
    study
}
