//! What the lab works on: a run's arrays or dropped ones, and the labels of their tokens.

use std::collections::{BTreeMap, BTreeSet};

use shared::{
    manifest::Manifest,
    results::{
        evals::{GIVEN, REPLIES, Sequence},
        lens::TokenKind,
    },
    tokens::{self, META, Token, VOCABULARY},
};

use super::rows::{ArrayFile, Problem};
use crate::source::Source;

/// With no metadata, an array is cut into this many blocks, which stand for sequences.
const BLOCKS: usize = 40;
/// A column with more values than this is no class.
const MAX_CLASSES: usize = 16;

#[derive(Default)]
pub struct Data {
    pub arrays: Vec<ArrayFile>,
    pub tokens: Vec<Token>,
    pub sequences: Vec<Sequence>,
    pub banks: Vec<String>,
    pub vocabulary: BTreeMap<i64, String>,
    /// What a user should know about where this came from.
    pub caveat: Option<String>,
}

impl Data {
    pub async fn of_run(source: Source, manifest: Manifest) -> Result<Self, String> {
        let array = |site| {
            Some(ArrayFile {
                source: source.clone(),
                name: format!("{site}"),
                path: tokens::array_path(site),
                size: manifest.file(&tokens::array_path(site))?.bytes,
            })
        };
        let mut data = Self {
            arrays: manifest.recorded_sites().into_iter().filter_map(array).collect(),
            ..Self::default()
        };
        data.tokens = tokens::parse(&source.bytes(META).await?)
            .map_err(|error| format!("{META}: {error}."))?;
        if let Some(file) = manifest.file(REPLIES).or(manifest.file(GIVEN)) {
            data.sequences = source.json(&file.path).await?;
        }
        if manifest.file(VOCABULARY).is_some() {
            data.vocabulary = source.json(VOCABULARY).await?;
        }
        data.banks = manifest
            .study
            .evals
            .iter()
            .flat_map(|evals| &evals.banks)
            .map(|bank| bank.name.clone())
            .collect();
        data.caveat = manifest.sample.filter(|sample| sample.tokens < sample.of).map(|sample| {
            format!(
                "This copy of the run carries {} of its {} tokens, a stretch of each sequence.",
                sample.tokens, sample.of
            )
        });
        Ok(data)
    }

    pub async fn of_files(source: Source) -> Result<Self, String> {
        let Source::Files(files) = &source else { return Ok(Self::default()) };
        let array = |(path, (_, size)): (&String, &(String, u64))| {
            Some(ArrayFile {
                source: source.clone(),
                name: path.strip_suffix(".npy")?.into(),
                path: path.clone(),
                size: *size,
            })
        };
        let mut data = Self { arrays: files.iter().filter_map(array).collect(), ..Self::default() };
        let first = data.arrays.first().ok_or("None of these files is a .npy array.")?;
        let count = first.layout(None, true).await.map_err(Problem::into_text)?.shape[0];
        match files.keys().find(|path| path.ends_with(".npz")) {
            Some(meta) => {
                data.tokens = tokens::parse(&source.bytes(meta).await?)
                    .map_err(|error| format!("{meta}: {error}."))?
            }
            None => {
                let block = |row: usize| Token {
                    seq_id: (row as u64 * BLOCKS as u64 / count as u64) as i64,
                    pos: 1 + row as i64,
                    ..Token::default()
                };
                data.tokens = (0..count).map(block).collect();
                data.caveat = Some(format!(
                    "With no meta.npz, the split is by {BLOCKS} blocks of rows. If those cut through sequences, accuracy is overstated."
                ));
            }
        }
        Ok(data)
    }

    pub fn sequence(&self, token: &Token) -> Option<&Sequence> {
        self.sequences.get(usize::try_from(token.seq_id).ok()?)
    }

    pub fn bank(&self, bank: i64) -> String {
        self.banks.get(bank as usize).cloned().unwrap_or(format!("bank {bank}"))
    }

    pub fn piece(&self, token: &Token) -> String {
        token.id.map_or("·".into(), |id| {
            self.vocabulary.get(&id).cloned().unwrap_or(format!("#{id} "))
        })
    }

    /// The labels, other than the loop, that have from two to `MAX_CLASSES` classes here.
    pub fn labels(&self) -> Vec<String> {
        let columns = BTreeSet::from_iter(
            self.sequences
                .iter()
                .flat_map(|sequence| sequence.question.labels.keys())
                .map(|name| format!("column {name}")),
        );
        let all = ["bank", "kind of token", "position", "reply was right"]
            .map(String::from)
            .into_iter()
            .chain(columns);
        let rows = Vec::from_iter(0..self.tokens.len());
        all.filter(|label| {
            (2..=MAX_CLASSES).contains(
                &BTreeSet::from_iter(self.classes(label, &rows).into_iter().flatten()).len(),
            )
        })
        .collect()
    }

    /// The name of each of these rows' class, if it has one.
    pub fn classes(&self, label: &str, rows: &[usize]) -> Vec<Option<String>> {
        let mut positions: Vec<_> =
            self.tokens.iter().filter(|_| label == "position").map(|token| token.pos).collect();
        positions.sort_unstable();
        let quartiles =
            [1, 2, 3].map(|n| positions.get(n * positions.len() / 4).copied().unwrap_or(0));
        let piece = |id: i64| self.vocabulary.get(&id).map(String::as_str);
        let neighbour = |token: &Token, step: i64| {
            let Sequence { prompt_ids, ids, .. } = self.sequence(token)?;
            piece(
                (*prompt_ids.iter().chain(ids).nth(usize::try_from(token.pos + step).ok()?)?)
                    .into(),
            )
        };
        let class = |&row: &usize| {
            let token = &self.tokens[row];
            match label {
                "bank" => Some(self.bank(token.bank?)),
                "kind of token" => Some(
                    TokenKind::of(
                        neighbour(token, -1).unwrap_or(""),
                        piece(token.id?)?,
                        neighbour(token, 1).unwrap_or(""),
                    )
                    .to_string(),
                ),
                "position" => Some(format!(
                    "quarter {}",
                    1 + quartiles.partition_point(|&start| start <= token.pos)
                )),
                "reply was right" => self.sequence(token)?.as_label(),
                _ => {
                    let value = self
                        .sequence(token)?
                        .question
                        .labels
                        .get(label.strip_prefix("column ")?)?;
                    Some(value.as_str().map_or(value.to_string(), String::from))
                        .filter(|text| !text.is_empty() && !value.is_null())
                }
            }
        };
        rows.iter().map(class).collect()
    }
}
