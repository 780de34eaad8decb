//! Replays a run's token ids, and compares what this engine computes with what the run stored.

use std::path::Path;

use engine::Engine;

use serde::Serialize;
use shared::{
    npy::Array,
    probe::Probe,
    request::{Read, Request, Spans, Tap},
    results::probes::weights_path,
    site::Site,
    tokens::{META, Token, array_path},
    vector,
};

use crate::{Error, Result, error::At, files::arrays, folder::RunFolder};

/// The most that the median may be. Correct ports differ by less than this in f16.
pub const TOLERANCE: f32 = 0.05;
/// The most that the 99th percentile may be, so that a fault in a few positions shows too.
pub const TAIL_TOLERANCE: f32 = 0.5;

#[derive(Serialize)]
pub struct SiteComparison {
    pub site: Site,
    /// Of ‖ours - stored‖ / ‖stored‖, over tokens, in the loop where it is largest.
    pub median: f32,
    pub percentile_99: f32,
    /// Of the run's probe on its held-out sequences: on the stored activations, and on ours.
    pub probe_accuracy: Option<[f64; 2]>,
}

impl SiteComparison {
    pub fn agrees(&self) -> bool {
        self.median <= TOLERANCE && self.percentile_99 <= TAIL_TOLERANCE
    }
}

struct Stored<'a> {
    site: Site,
    array: Array<'a>,
    probe: Option<Probe>,
    /// Per loop.
    differences: Vec<Vec<f32>>,
    /// Right on the stored activations, right on ours, and tried.
    counts: [usize; 3],
}

/// `progress` is told the share that is done, and the tokens since it was last told.
pub fn compare(
    run: &RunFolder,
    engine: &mut Engine,
    mut progress: impl FnMut(f64, usize),
) -> Result<Vec<SiteComparison>> {
    let meta = run.root.join(META);
    let tokens = arrays::read_tokens(&meta)?;
    let sequences: Vec<_> = tokens.chunk_by(|a, b| a.seq_id == b.seq_id).collect();
    let ids = |sequence: &&[Token]| {
        (0..)
            .zip(*sequence)
            .map(|(pos, token)| u32::try_from(token.id.filter(|_| token.pos == pos)?).ok())
            .collect()
    };
    let ids: Vec<Vec<u32>> = sequences.iter().map(ids).collect::<Option<_>>().ok_or_else(|| {
        Error::file(&meta, "a replay needs every token id of each sequence, from position 0")
    })?;

    let sites = run.manifest.recorded_sites().into_iter();
    let files = sites
        .map(|site| Ok((site, arrays::map(&run.root.join(array_path(site)))?)))
        .collect::<Result<Vec<_>>>()?;
    let mut stored = Vec::new();
    for &(site, ref file) in &files {
        let (path, model) = (run.root.join(array_path(site)), &engine.geometry);
        let (array, shape) = (
            Array::parse(file).at(&path)?,
            [tokens.len(), model.entries(site), model.width(site.point)],
        );
        if array.shape() != shape {
            return Err(Error::file(
                path,
                format!("its shape is {:?}, and this model gives {shape:?}", array.shape()),
            ));
        }
        let weights = weights_path(site);
        let probe = run
            .manifest
            .file(&weights)
            .map(|_| read_probe(&run.root.join(&weights), shape[2]))
            .transpose()?;
        let differences = vec![Vec::new(); shape[1]];
        stored.push(Stored { site, array, probe, differences, counts: [0; 3] });
    }
    if stored.is_empty() {
        return Err(Error::file(&run.root, "it has no activations to compare with"));
    }

    let taps: Vec<_> = stored
        .iter()
        .map(|s| Tap { site: s.site, positions: Spans::all(), read: Read::Values })
        .collect();
    let starts: Vec<_> = sequences
        .iter()
        .scan(0, |row, sequence| Some(std::mem::replace(row, *row + sequence.len())))
        .collect();
    let mut done = 0;
    engine.stream(
        ids.into_iter().map(|tokens| Request { tokens, taps: taps.clone(), ..Request::default() }),
        |update| {
            for reading in &update.readings {
                let (Stored { site, array, probe, differences, counts }, ours) =
                    (&mut stored[reading.tap], reading.numbers());
                let (entry, mut theirs) = (
                    reading.in_loop.filter(|_| site.only.is_none()).map_or(0, |each| each.index()),
                    vec![0.0; ours.len()],
                );
                array.read(
                    ((starts[update.id] + reading.position) * array.shape()[1] + entry)
                        * ours.len(),
                    &mut theirs,
                );
                if let Some(probe) =
                    probe.as_ref().filter(|_| sequences[update.id][0].seq_id % 4 == 0)
                {
                    let is_right = |values| usize::from(probe.classify(values) == entry);
                    *counts =
                        [counts[0] + is_right(&theirs), counts[1] + is_right(ours), counts[2] + 1];
                }
                let size = vector::norm(&theirs).max(f32::MIN_POSITIVE);
                differences[entry].push(vector::distance(&theirs, ours) / size);
            }
            done += update.positions;
            progress(done as f64 / tokens.len() as f64, update.positions);
            Ok::<_, Error>(())
        },
    )?;
    let summarise = |Stored { site, mut differences, counts, .. }: Stored| {
        // Without its sign, a NaN sorts last.
        let order = |a: &f32, b: &f32| a.abs().total_cmp(&b.abs());
        differences.iter_mut().for_each(|of_loop| of_loop.sort_by(order));
        let quantile = |percent: usize| {
            let each = differences.iter().filter_map(|own| own.get(own.len() * percent / 100));
            each.copied().max_by(order).unwrap_or(f32::NAN)
        };
        let probe_accuracy =
            (counts[2] > 0).then(|| [0, 1].map(|side| counts[side] as f64 / counts[2] as f64));
        SiteComparison { site, median: quantile(50), percentile_99: quantile(99), probe_accuracy }
    };
    Ok(stored.into_iter().map(summarise).collect())
}

fn read_probe(path: &Path, width: usize) -> Result<Probe> {
    Probe::from_safetensors(&arrays::map(path)?, width).at(path)
}
