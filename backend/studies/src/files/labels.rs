//! Labels for a study's questions: the other columns of their own file, and those of a second one.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    path::Path,
};

use icu_normalizer::ComposingNormalizerBorrowed;
use serde_json::Value;
use shared::results::evals::Question;

use super::{bank::ID, table};
use crate::{Error, Result};

/// Each label's value for each question. Values that differ only in letter case or Unicode form are one.
pub fn of(
    questions: &[&Question],
    file: Option<&Path>,
) -> Result<BTreeMap<String, Vec<Option<String>>>> {
    let mut rows = HashMap::new();
    if let Some(path) = file {
        for mut record in table::read(path, ID)? {
            let id = record
                .take_text(ID)
                .ok_or_else(|| Error::line(path, record.line, "it has no id"))?;
            if rows.insert(id.clone(), record.fields).is_some() {
                return Err(Error::line(
                    path,
                    record.line,
                    format!("the id `{id}` was used before"),
                ));
            }
        }
        let mut seen = HashSet::new();
        if let Some(twin) = questions
            .iter()
            .find(|question| rows.contains_key(&question.id) && !seen.insert(&question.id))
        {
            return Err(Error::file(
                path,
                format!("two of the study's questions have the id `{}`", twin.id),
            ));
        }
        if seen.is_empty() {
            return Err(Error::file(
                path,
                format!("it names none of the study's ids, such as `{}`", questions[0].id),
            ));
        }
        // Either alone is usual. Both together are the sign of a file that counts from another start.
        let unknown = rows.keys().filter(|id| !seen.contains(id)).min();
        if let Some((unknown, lacking)) =
            unknown.zip(questions.iter().find(|question| !seen.contains(&question.id)))
        {
            return Err(Error::file(
                path,
                format!(
                    "the study has no id `{unknown}`, and this has no row for `{}`. Prompts without ids count from 0",
                    lacking.id
                ),
            ));
        }
    }

    let mut columns = BTreeMap::new();
    for (index, question) in questions.iter().enumerate() {
        for (name, value) in
            question.labels.iter().chain(rows.get(&question.id).into_iter().flatten())
        {
            let text = match value {
                Value::Null => String::new(),
                Value::String(text) => {
                    ComposingNormalizerBorrowed::new_nfkc().normalize(text).trim().to_lowercase()
                }
                other => other.to_string(),
            };
            columns.entry(name.clone()).or_insert_with(|| vec![None; questions.len()])[index] =
                Some(text).filter(|text| !text.is_empty());
        }
    }
    Ok(columns)
}
