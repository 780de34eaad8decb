//! Banks of questions: built in, from the hub, or the user's own file.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    path::{Path, PathBuf},
    sync::{Arc, LazyLock},
};

use engine::hub::{Dataset, Hub, OnDownload};
use regex::Regex;
use serde_json::Value;
use shared::{
    results::evals::{Question, Task},
    study::BankSettings,
};

use super::table::{self, Record};
use crate::{
    Error, Result,
    error::require,
    grade::{number, pattern},
};

const BUILT_IN: [(&str, &str); 2] = [
    ("demo-math", include_str!("../../data/demo-math.jsonl")),
    ("demo-code", include_str!("../../data/demo-code.jsonl")),
];

/// The name of a published bank, its data set on the hub, and the file of its test split.
const PUBLISHED: [(&str, &str, &str); 2] = [
    ("gsm8k", "openai/gsm8k", "main/test-00000-of-00001.parquet"),
    ("mbpp", "google-research-datasets/mbpp", "sanitized/test-00000-of-00001.parquet"),
];
/// MBPP's own file holds every split. These tasks are its test split.
const MBPP_TEST: std::ops::RangeInclusive<u32> = 11..=510;

const TEXT: &[&str] = &["question", "prompt", "text", "problem"];

pub(super) const ID: &[&str] = &["id", "task_id"];

/// Whether a source is a name, and not a path.
pub fn is_named(source: &str) -> bool {
    BUILT_IN.iter().any(|(name, _)| *name == source)
        || PUBLISHED.iter().any(|(name, ..)| *name == source)
}

/// Fetches data sets, and keeps to the commit of each that it knows or first gets.
#[derive(Clone)]
pub struct Library {
    pub commits: BTreeMap<String, String>,
    pub on_download: Arc<OnDownload>,
}

impl Library {
    /// A bank's chosen questions, with what grades them.
    pub fn read(&mut self, bank: &BankSettings, seed: u64) -> Result<Vec<Question>> {
        let published = PUBLISHED.iter().find(|(name, ..)| *name == bank.source);
        let path = match (published, &bank.path) {
            (Some(&(_, id, file)), None) => self.fetch(id, file)?,
            (Some(_), Some(path)) => path.into(),
            (None, None) => bank.source.clone().into(),
            (None, Some(_)) => {
                return Err(Error::Invalid(
                    "`path` is for gsm8k and mbpp. Name your own file in `source`".into(),
                ));
            }
        };
        let mut questions = questions(&path, true)?;
        if bank.source == "mbpp" {
            questions
                .retain(|question| question.id.parse().is_ok_and(|id| MBPP_TEST.contains(&id)));
        }
        subset(questions, bank, seed)
    }

    fn fetch(&mut self, id: &str, file: &str) -> Result<PathBuf> {
        let opened = Hub::<Dataset>::open(
            id,
            self.commits.get(id).map(String::as_str),
            file,
            self.on_download.clone(),
        );
        let (hub, path) = opened.map_err(|failure| {
            Error::Invalid(format!(
                "cannot get the data set {id}: {failure}. A bank's `path` can name a copy"
            ))
        })?;
        self.commits.insert(id.into(), hub.commit().into());
        Ok(path)
    }
}

/// A file's questions as they stand, with every other field as a label.
pub fn prompts(source: &str) -> Result<Vec<Question>> {
    questions(Path::new(source), false)
}

fn questions(path: &Path, is_graded: bool) -> Result<Vec<Question>> {
    let records = match BUILT_IN.iter().find(|(name, _)| Path::new(name) == path) {
        Some((_, lines)) => table::parse(&path.with_extension("jsonl"), lines, TEXT)?,
        None => {
            super::require_file(
                path,
                BUILT_IN.map(|(name, _)| name).into_iter().chain(PUBLISHED.map(|(name, ..)| name)),
            )?;
            table::read(path, TEXT)?
        }
    };
    let (mut questions, mut ids) = (Vec::<Question>::new(), HashSet::new());
    let mut without_task = None;
    for record in records {
        let line = record.line;
        let question = question(record, questions.len(), is_graded)
            .map_err(|problem| Error::line(path, line, problem))?;
        if is_graded && !ids.insert(question.id.clone()) {
            return Err(Error::line(
                path,
                line,
                format!("the id `{}` was used before", question.id),
            ));
        }
        without_task = without_task.or(question.task.is_none().then_some(line));
        if let Some(line) = without_task.filter(|_| {
            questions.first().into_iter().chain([&question]).any(|each| each.task.is_some())
        }) {
            return Err(Error::line(
                path,
                line,
                "it has no answer or tests, though other questions do",
            ));
        }
        questions.push(question);
    }
    if questions.is_empty() { Err(Error::file(path, "it holds no prompts")) } else { Ok(questions) }
}

fn question(mut record: Record, index: usize, is_graded: bool) -> Result<Question, String> {
    let mut text =
        record.take_text(TEXT).ok_or(format!("it has no text under {}", TEXT.join(" or ")))?;
    let id = record.take_text(ID).unwrap_or(index.to_string());
    let task = if is_graded { task(&mut record)? } else { None };
    if let Some(Task::Code { test_list, .. }) = &task {
        // The asserts also tell the model what to call its function.
        text += &format!("\nIt must pass these tests:\n{}", test_list.join("\n"));
    }
    Ok(Question { id, question: text, task, labels: record.fields })
}

/// Takes the fields that grade a reply: asserts, or else an answer.
pub fn task(record: &mut Record) -> Result<Option<Task>, String> {
    let imports = record.take(&["test_imports"]);
    if let Some(tests) = record.take(&["tests", "test_list"]) {
        let (test_list, test_imports) =
            (statements(tests)?, imports.map_or(Ok(Vec::new()), statements)?);
        return if test_list.is_empty() {
            Err("it has no tests".into())
        } else {
            Ok(Some(Task::Code { test_imports, test_list }))
        };
    }
    let Some(answer) = record.take_text(&["gold", "answer"]) else { return Ok(None) };
    static UNCLEAR: LazyLock<Regex> = LazyLock::new(|| pattern(r",|^\D*[1-9]\d{0,2}\.\d{3}\D*$"));
    if record.may_have_decimal_commas && UNCLEAR.is_match(&answer) {
        return Err(format!(
            "the mark in `{answer}` may stand for decimals or for thousands. Write 1.25, 1.2500 or 1250"
        ));
    }
    number::gold(&answer)?;
    Ok(Some(Task::Math { gold: answer.rsplit("####").next().unwrap_or_default().trim().into() }))
}

/// A list of statements. A spreadsheet's cell holds them as a JSON list, or as Python.
fn statements(value: Value) -> Result<Vec<String>, String> {
    let list = match value {
        Value::String(text) if text.starts_with('[') => serde_json::from_str(&text),
        Value::String(text) => Ok(vec![text]),
        list => serde_json::from_value(list),
    };
    list.map_err(|_| "tests and imports must be Python statements, or a JSON list of them".into())
}

fn subset(mut questions: Vec<Question>, bank: &BankSettings, seed: u64) -> Result<Vec<Question>> {
    let (name, count) = (&bank.name, questions.len());
    require!(
        bank.ids.is_none() || bank.size.is_none(),
        "the bank `{name}` may have ids or a size, not both"
    );
    if let Some(ids) = &bank.ids {
        let mut by_id: HashMap<_, _> =
            questions.into_iter().map(|question| (question.id.clone(), question)).collect();
        let pick = |id: &_| {
            by_id.remove(&ToString::to_string(id)).ok_or_else(|| {
                Error::Invalid(format!("the bank `{name}` has no question {id}, or names it twice"))
            })
        };
        questions = ids.iter().map(pick).collect::<Result<_>>()?;
    }
    if let Some(size) = bank.size {
        require!(
            size <= count,
            "the bank `{name}` has {count} questions, fewer than its size of {size}"
        );
        // One order per seed, so that a larger size holds a smaller one.
        let mut rng = fastrand::Rng::with_seed(bank.seed.unwrap_or(seed));
        questions.sort_by_cached_key(|_| rng.u64(..));
        questions.truncate(size);
    }
    require!(!questions.is_empty(), "the bank `{name}` has no questions");
    Ok(questions)
}
