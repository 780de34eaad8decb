//! What each row of an activation array is: `meta.npz`, and the choice of rows from it.

use std::{collections::HashMap, ops::Range};

use serde::{Deserialize, Serialize};

use crate::{
    npy::{self, Array, NpyError},
    site::Site,
    vector,
};

pub const META: &str = "activations/meta.npz";
/// The text of each token id that was recorded.
pub const VOCABULARY: &str = "activations/vocabulary.json";

pub fn array_path(site: Site) -> String {
    format!("activations/{site}.npy")
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Token {
    pub seq_id: i64,
    pub pos: i64,
    pub id: Option<i64>,
    pub bank: Option<i64>,
    /// 0 in the prompt, 1 in the reply.
    pub role: Option<i64>,
}

#[derive(Debug, thiserror::Error)]
pub enum MetaError {
    #[error(transparent)]
    Array(#[from] NpyError),
    #[error("it has no seq_id")]
    NoSequences,
    #[error("{0} must hold a whole number for each seq_id")]
    Column(&'static str),
}

/// Only `seq_id` is needed. Without `pos`, each sequence counts from 0 in file order.
pub fn parse(file: &[u8]) -> Result<Vec<Token>, MetaError> {
    let column =
        |name: &'static str, length: Option<usize>| -> Result<Option<Vec<i64>>, MetaError> {
            let Some(array) = Array::in_archive(file, name)? else { return Ok(None) };
            let whole: Option<Vec<_>> =
                array.values().map(|x| (x.fract() == 0.0).then_some(x as i64)).collect();
            whole
                .filter(|values| length.is_none_or(|length| length == values.len()))
                .map(Some)
                .ok_or(MetaError::Column(name))
        };
    let seq_ids = column("seq_id", None)?.ok_or(MetaError::NoSequences)?;
    let [positions, ids, banks, roles] =
        ["pos", "token_id", "bank", "role"].map(|name| column(name, Some(seq_ids.len())));
    // The probe needs neither of the last two, so they may hold anything.
    let (positions, ids, banks, roles, mut counts) =
        (positions?, ids?, banks.ok().flatten(), roles.ok().flatten(), HashMap::new());
    let token = |(row, seq_id)| {
        let counted = *counts.entry(seq_id).and_modify(|count| *count += 1).or_insert(0);
        let at = |column: &Option<Vec<i64>>| column.as_ref().map(|column| column[row]);
        Token {
            seq_id,
            pos: at(&positions).unwrap_or(counted),
            id: at(&ids),
            bank: at(&banks),
            role: at(&roles),
        }
    };
    Ok(seq_ids.into_iter().enumerate().map(token).collect())
}

/// The columns that every token has. A sequence that is recorded is its question's first.
pub fn to_archive(tokens: &[Token]) -> std::io::Result<Vec<u8>> {
    type Column = fn(&Token) -> Option<i64>;
    let columns: [(&str, Column); 6] = [
        ("seq_id", |t| Some(t.seq_id)),
        ("pos", |t| Some(t.pos)),
        ("token_id", |t| t.id),
        ("bank", |t| t.bank),
        ("role", |t| t.role),
        ("question_id", |t| Some(t.seq_id)),
    ];
    let filled = |(name, column): (&str, Column)| {
        let values =
            tokens.iter().map(|t| column(t).map(|x| x as i32)).collect::<Option<Vec<_>>>()?;
        Some((name.into(), npy::file(&[values.len()], &values)))
    };
    npy::archive(columns.into_iter().filter_map(filled), npy::CompressionMethod::Deflated)
}

/// The rows that are neither at position 0, an attention sink, nor in an opening that two
/// sequences share. Such a token has the same activations in both, on either side of a split.
///
/// Token ids show that only in a sequence that is whole from position 0. Elsewhere `fingerprint`,
/// a hash of a row's activations, shows it.
pub fn past_the_opening(tokens: &[Token], fingerprint: impl Fn(usize) -> u64) -> Vec<usize> {
    let mut order: Vec<_> = (0..tokens.len()).collect();
    order.sort_by_key(|&t| (tokens[t].seq_id, tokens[t].pos));
    let sequences: Vec<_> = order.chunk_by(|&a, &b| tokens[a].seq_id == tokens[b].seq_id).collect();
    let id = |t: usize, depth: usize| tokens[t].id.filter(|_| tokens[t].pos == depth as i64);

    // Sequences stay in a group for as long as they are equal.
    let (mut shared, mut groups) =
        (vec![0; sequences.len()], vec![Vec::from_iter(0..sequences.len())]);
    for depth in 0.. {
        let mut next: HashMap<_, Vec<usize>> = HashMap::new();
        for (group, members) in groups.iter().enumerate() {
            for (member, &t) in members.iter().filter_map(|&m| Some((m, sequences[m].get(depth)?)))
            {
                next.entry((group, tokens[t].pos, id(t, depth).ok_or_else(|| fingerprint(t))))
                    .or_default()
                    .push(member);
            }
        }
        groups = next.into_values().filter(|members| members.len() > 1).collect();
        groups.iter().flatten().for_each(|&member| shared[member] += 1);
        if groups.is_empty() {
            break;
        }
    }
    let own = sequences.into_iter().zip(shared).flat_map(|(sequence, shared)| {
        // Activations that never differ are a property of the site, not an opening.
        let is_constant = shared == sequence.len() && id(sequence[0], 0).is_none();
        &sequence[if is_constant { 0 } else { shared }..]
    });
    let mut kept: Vec<_> = own.copied().filter(|&t| tokens[t].pos != 0).collect();
    kept.sort_unstable();
    kept
}

/// At most `budget` of the `eligible` rows, as runs of consecutive ones, so that few reads fetch
/// them. They come in equal shares from `most_sequences` sequences, or from more if those are short.
/// Each share starts at a place of its own, so that all positions are there.
pub fn slice(
    tokens: &[Token],
    eligible: &[usize],
    budget: usize,
    most_sequences: usize,
) -> Vec<Range<usize>> {
    let all: Vec<_> = eligible.chunk_by(|&a, &b| tokens[a].seq_id == tokens[b].seq_id).collect();
    // Spread evenly, in fours, so that every fold of a split by seq_id is there.
    let (fours, mut wanted) =
        (all.len().div_ceil(4), most_sequences.min(budget).div_ceil(4).max(1));
    let mut sequences = loop {
        let chosen = all
            .chunks(4)
            .enumerate()
            .filter(|(index, _)| fours <= wanted || index * wanted % fours < wanted);
        let sequences: Vec<_> = chosen.flat_map(|(_, four)| four).collect();
        if fours <= wanted || sequences.iter().map(|rows| rows.len()).sum::<usize>() >= budget {
            break sequences;
        }
        wanted *= 2;
    };
    // What a short sequence leaves of its share goes to the longer ones.
    sequences.sort_by_key(|rows| rows.len());
    let (mut left, mut rows) = (budget, Vec::<usize>::new());
    for (index, sequence) in sequences.iter().enumerate() {
        let count = sequence.len().min(left / (sequences.len() - index));
        // Drawn as if a share could hang over either end, so that the ends are not rarely seen.
        let drawn = vector::rng(tokens[sequence[0]].seq_id as u64, &[])
            .u64(..(sequence.len() + count / 2) as u64) as usize;
        rows.extend(
            &sequence[drawn.saturating_sub(3 * count / 4).min(sequence.len() - count)..][..count],
        );
        left -= count;
    }
    rows.sort_unstable();
    rows.chunk_by(|a, b| a + 1 == *b).map(|run| run[0]..run[0] + run.len()).collect()
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn each_bank_s_shared_opening_is_left_out() {
        let sequences = [[1, 5, 6, 7], [1, 5, 8, 7], [1, 9, 9, 2], [1, 9, 9, 3]];
        let tokens = (0..).zip(sequences).flat_map(|(seq_id, ids)| {
            (0..).zip(ids).map(move |(pos, id)| Token {
                seq_id,
                pos,
                id: Some(id),
                ..Token::default()
            })
        });
        assert_eq!(
            past_the_opening(&tokens.collect::<Vec<_>>(), |_| unreachable!()),
            [2, 3, 6, 7, 11, 15]
        );
    }

    #[test]
    fn a_slice_takes_in_all_positions_and_as_many_sequences_as_it_needs() {
        let taken = |sequences: i64, length: i64| {
            let token = |row| Token { seq_id: row / length, pos: row % length, ..Token::default() };
            let tokens: Vec<_> = (0..sequences * length).map(token).collect();
            let runs = slice(&tokens, &Vec::from_iter(0..tokens.len()), 2000, 64);
            Vec::from_iter(runs.into_iter().flatten().map(|row| tokens[row].pos))
        };
        assert_eq!(taken(3000, 1).len(), 2000);
        let positions = taken(64, 400);
        for quarter in 0..4 {
            assert!(positions.iter().filter(|&pos| pos / 100 == quarter).count() > 250);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(0), ..ProptestConfig::default() })]

        #[test]
        fn a_slice_fills_its_budget_from_every_sequence(lengths in prop::collection::vec(1..50usize, 1..30), budget in 30..900usize) {
            let tokens: Vec<_> = (0..).zip(&lengths).flat_map(|(seq_id, &n)| vec![Token { seq_id, ..Token::default() }; n]).collect();
            let runs = slice(&tokens, &Vec::from_iter(0..tokens.len()), budget, usize::MAX);
            let mut sequences: Vec<_> = runs.iter().cloned().flatten().map(|row| tokens[row].seq_id).collect();
            prop_assert_eq!(sequences.len(), budget.min(tokens.len()));
            sequences.dedup();
            prop_assert!(sequences.len() == lengths.len() && runs.len() <= lengths.len());
        }
    }
}
