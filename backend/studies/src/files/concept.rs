//! Concepts to steer by: built in, or the user's own file. `docs/steering.md` describes the form.

use std::path::Path;

use engine::Checkpoint;
use serde::{Deserialize, Serialize};
use shared::study::ChatSettings;

use super::{parse_toml, read_text, require_file};
use crate::{Error, Result};

const BUILT_IN: [(&str, &str); 6] = [
    ("sentiment", include_str!("../../data/concepts/sentiment.toml")),
    ("tense", include_str!("../../data/concepts/tense.toml")),
    ("number", include_str!("../../data/concepts/number.toml")),
    ("category", include_str!("../../data/concepts/category.toml")),
    ("yes-no", include_str!("../../data/concepts/yes-no.toml")),
    ("digits", include_str!("../../data/concepts/digits.toml")),
];
const PAIRS_PER_PREFIX: usize = 8;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct ConceptFile {
    positive: Vec<String>,
    negative: Vec<String>,
    subjects: Vec<String>,
    frames: Vec<String>,
    test_frames: Vec<String>,
    pairs: Vec<[String; 2]>,
}

/// A concept in one model's tokens. Of each two, the positive side is first.
#[derive(Clone, Serialize)]
pub struct Concept {
    pub name: String,
    pub pairs: Vec<[Vec<u32>; 2]>,
    /// The words that are single tokens, whose probabilities measure a push.
    pub readout: [Vec<u32>; 2],
    pub split_words: Vec<String>,
    pub test_prompts: Vec<Vec<u32>>,
}

pub fn is_built_in(source: &str) -> bool {
    BUILT_IN.iter().any(|(name, _)| *name == source)
}

impl Concept {
    pub fn read(source: &str, checkpoint: &Checkpoint) -> Result<Self> {
        let path = Path::new(source);
        let text = BUILT_IN.iter().find(|(name, _)| *name == source).map_or_else(
            || require_file(path, BUILT_IN.map(|(name, _)| name)).and_then(|()| read_text(path)),
            |(_, text)| Ok((*text).into()),
        )?;
        let file: ConceptFile = parse_toml(path, &text)?;
        let needs_words = file.pairs.is_empty() || !file.test_frames.is_empty();
        for (name, list) in [("positive", &file.positive), ("negative", &file.negative)] {
            if needs_words && list.is_empty() || list.iter().any(|word| word.trim().is_empty()) {
                return Err(Error::file(
                    path,
                    format!("the word list `{name}` is empty, or holds an empty word"),
                ));
            }
        }
        if let Some(word) = file.positive.iter().find(|word| file.negative.contains(word)) {
            return Err(Error::file(path, format!("`{word}` is in both word lists")));
        }
        if file.pairs.is_empty() && file.frames.is_empty()
            || file.pairs.iter().flatten().any(String::is_empty)
        {
            return Err(Error::file(
                path,
                "it needs `frames` for its words to complete, or `pairs` of whole texts",
            ));
        }
        if file.subjects.is_empty()
            && file.frames.iter().chain(&file.test_frames).any(|frame| frame.contains("{}"))
        {
            return Err(Error::file(path, "a frame holds {}, but the list `subjects` is empty"));
        }

        let encode = |text: &str| checkpoint.prompt(text, &ChatSettings::raw());
        let (prefixes, test_prompts) = (file.fill(&file.frames), file.fill(&file.test_frames));
        // Whether a word is one token is seen in place, after a prompt that it will follow.
        let context = test_prompts.first().or(prefixes.first()).map_or("The", String::as_str);
        let (before, mut split_words) = (encode(context)?, Vec::new());
        let (mut readout, mut words) = ([Vec::new(), Vec::new()], [Vec::new(), Vec::new()]);
        for (side, list) in [&file.positive, &file.negative].into_iter().enumerate() {
            for word in list {
                match encode(&complete(context, word))?.strip_prefix(&before[..]) {
                    Some(&[token]) if readout[side].contains(&token) => {}
                    Some(&[token]) => {
                        readout[side].push(token);
                        words[side].push(word);
                    }
                    _ => split_words.push(word.clone()),
                }
            }
        }
        // A vector needs only a last token, so a tokenizer that splits a whole list still gives one.
        if words.iter().any(Vec::is_empty) {
            words = [file.positive.iter().collect(), file.negative.iter().collect()];
        }

        let mut texts = file.pairs.clone();
        let per_prefix = words[0].len().min(words[1].len()).min(PAIRS_PER_PREFIX);
        for (index, prefix) in prefixes.iter().enumerate() {
            let word = |list: &Vec<&String>, pair: usize| {
                complete(prefix, list[(index * per_prefix + pair) % list.len()])
            };
            texts.extend((0..per_prefix).map(|pair| words.each_ref().map(|list| word(list, pair))));
        }
        Ok(Self {
            name: path.file_stem().unwrap_or_default().display().to_string(),
            pairs: texts
                .iter()
                .map(|[a, b]| Ok([encode(a)?, encode(b)?]))
                .collect::<Result<_>>()?,
            readout,
            split_words,
            test_prompts: test_prompts.iter().map(|text| encode(text)).collect::<Result<_, _>>()?,
        })
    }

    /// Whether a push can be measured.
    pub fn has_readout(&self) -> bool {
        !self.test_prompts.is_empty() && self.readout.iter().all(|tokens| !tokens.is_empty())
    }
}

impl ConceptFile {
    /// Each frame with each subject, in an order whose every start has all the frames.
    fn fill(&self, frames: &[String]) -> Vec<String> {
        let (open, whole): (Vec<_>, Vec<_>) =
            frames.iter().cloned().partition(|frame| frame.contains("{}"));
        let count = self.subjects.len();
        let filled = (0..count).flat_map(|round| {
            open.iter()
                .enumerate()
                .map(move |(i, frame)| frame.replace("{}", &self.subjects[(round + i) % count]))
        });
        whole.into_iter().chain(filled).collect()
    }
}

fn complete(prefix: &str, word: &str) -> String {
    format!(
        "{prefix}{}{}",
        if prefix.ends_with(char::is_whitespace) { "" } else { " " },
        word.trim()
    )
}
