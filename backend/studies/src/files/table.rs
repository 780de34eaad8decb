//! Records from JSON Lines, a JSON list, CSV, Parquet or plain text, chosen by the file's extension.

use std::{cmp::Reverse, path::Path};

use parquet::{file::reader::SerializedFileReader, record::Row};
use regex::Regex;
use serde_json::{Map, Value, value::RawValue};

use super::{read_text, spelling};
use crate::{Error, Result, error::At};

/// How far down a spreadsheet its header may be.
const TITLE_ROWS: usize = 20;
/// Columns that help to tell a header from a title.
const USUAL: &[&str] = &["id", "task_id", "answer", "gold", "tests", "test_list"];

pub struct Record {
    pub line: usize,
    /// Names are trimmed and in lower case.
    pub fields: Map<String, Value>,
    /// Spreadsheets put semicolons between cells where the comma is the decimal sign.
    pub may_have_decimal_commas: bool,
}

impl Record {
    fn new(
        path: &Path,
        line: usize,
        named: impl IntoIterator<Item = (String, Value)>,
    ) -> Result<Self> {
        let mut fields = Map::new();
        for (name, value) in named {
            let name = name.trim().to_lowercase();
            if fields.insert(name.clone(), value).is_some() {
                return Err(Error::line(path, line, format!("two fields are named `{name}`")));
            }
        }
        Ok(Self { line, fields, may_have_decimal_commas: false })
    }

    pub fn has(&self, name: &str) -> bool {
        self.fields.contains_key(name)
    }

    /// Removes the first of these fields that it has, and returns it unless it is blank.
    pub fn take(&mut self, names: &[&str]) -> Option<Value> {
        let value = names.iter().find_map(|name| self.fields.shift_remove(*name))?;
        (!value.is_null() && value.as_str().is_none_or(|text| !text.trim().is_empty()))
            .then_some(value)
    }

    /// Like [`Self::take`], for a text or a number.
    pub fn take_text(&mut self, names: &[&str]) -> Option<String> {
        match self.take(names)? {
            Value::String(text) => Some(text),
            Value::Number(number) => Some(number.to_string()),
            _ => None,
        }
    }
}

pub fn read(path: &Path, main: &[&str]) -> Result<Vec<Record>> {
    if !path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("parquet")) {
        return parse(path, &read_text(path)?, main);
    }
    let rows = SerializedFileReader::try_from(path).at(path)?.into_iter();
    let record = |(line, row): (usize, parquet::errors::Result<Row>)| {
        let columns = row.at(path)?.into_columns().into_iter();
        Record::new(path, line, columns.map(|(name, field)| (name, field.to_json_value())))
    };
    (1..).zip(rows).map(record).collect()
}

/// `main` lists the names of the one field that every record needs. A bare text is that field.
pub(super) fn parse(path: &Path, text: &str, main: &[&str]) -> Result<Vec<Record>> {
    let lines = (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty());
    let from_json = |(line, json): (usize, &str)| match serde_json::from_str(json) {
        Ok(Value::Object(fields)) => Record::new(path, line, fields),
        Ok(text @ Value::String(_)) => Record::new(path, line, [(main[0].into(), text)]),
        Ok(_) => Err(Error::line(path, line, "expected a JSON object or string")),
        Err(error) => Err(Error::line(
            path,
            line,
            format!("this is not JSON (column {}){}", error.column(), spelling::cause(json)),
        )),
    };
    let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    match extension.as_str() {
        "json" | "jsonl" | "ndjson" if text.trim_start().starts_with('[') => {
            let items: Vec<&RawValue> = serde_json::from_str(text).map_err(|error| {
                let cause = spelling::cause(
                    text.lines().nth(error.line().saturating_sub(1)).unwrap_or_default(),
                );
                Error::line(path, error.line(), format!("{error}{cause}"))
            })?;
            let breaks: Vec<_> =
                text.match_indices('\n').map(|(at, _)| text.as_ptr().addr() + at).collect();
            let line_of = |item: &str| 1 + breaks.partition_point(|&at| at < item.as_ptr().addr());
            items.iter().map(|item| from_json((line_of(item.get()), item.get()))).collect()
        }
        "json" | "jsonl" | "ndjson" => lines.map(from_json).collect(),
        "csv" | "tsv" => spreadsheet(path, text, main),
        // Excel saves a table as text with tabs.
        _ if lines.clone().take(1).any(|(_, first)| {
            first.contains('\t') && first.split('\t').any(|cell| is_named(cell, main))
        }) =>
        {
            spreadsheet(path, text, main)
        }
        _ => lines
            .map(|(line, text)| Record::new(path, line, [(main[0].into(), text.into())]))
            .collect(),
    }
}

fn is_named(cell: &str, names: &[&str]) -> bool {
    names.contains(&&*cell.trim().to_lowercase())
}

/// The header is the first row with a cell named in `main`, under any usual delimiter. A title may
/// have such a cell too, and gives way to a row with more of the usual names.
fn spreadsheet(path: &Path, text: &str, main: &[&str]) -> Result<Vec<Record>> {
    let rows = |delimiter| {
        let mut reader = csv::ReaderBuilder::new();
        reader.has_headers(false).flexible(true).delimiter(delimiter);
        reader.from_reader(text.as_bytes()).into_records().flatten()
    };
    // A row's first byte, and its line. The reader counts from any blank lines before it.
    let place = |row: &csv::StringRecord| {
        let (start, line) =
            row.position().map_or((0, 0), |at| (at.byte() as usize, at.line() as usize));
        (start, line + text[start..].bytes().take_while(|&byte| byte == b'\n').count())
    };
    let headers = b",;\t|".iter().flat_map(|&delimiter| {
        let named = rows(delimiter)
            .take(TITLE_ROWS)
            .enumerate()
            .filter(|(_, row)| row.iter().any(|cell| is_named(cell, main)));
        named.map(move |(index, header)| (index, delimiter, header))
    });
    let headers = Vec::from_iter(headers);
    let known = |row: &csv::StringRecord| {
        row.iter().filter(|cell| is_named(cell, main) || is_named(cell, USUAL)).count()
    };
    let (index, delimiter, header) = headers
        .iter()
        .min_by_key(|(index, _, header)| (Reverse(known(header)), *index, Reverse(header.len())))
        .cloned()
        .ok_or_else(|| {
            Error::file(path, format!("no header row names a column {}", main.join(" or ")))
        })?;
    // A row as wide as the header is no title: the later one may be data that holds columns' names.
    let width = |row: &csv::StringRecord| {
        Vec::from_iter(row).iter().rposition(|cell| !cell.trim().is_empty())
    };
    let mut earlier = headers.into_iter().filter(|(own, by, _)| *own < index && *by == delimiter);
    if let Some((_, _, rival)) = earlier.find(|(_, _, row)| width(row) >= width(&header)) {
        let problem = format!(
            "this row and line {} could both be the header. Remove the one that is not, or use JSON Lines",
            place(&rival).1
        );
        return Err(Error::line(path, place(&header).1, problem));
    }

    // The reader forgives a stray quote by swallowing text, even whole rows.
    let d = regex::escape(&char::from(delimiter).to_string());
    let cell = format!(r#"(?:"(?:[^"]|"")*" *|[^"{d}\n][^{d}\n]*|)"#);
    let well_quoted = Regex::new(&format!(r"^\n*{cell}(?:{d}{cell})*(?:\n|$)")).at(path)?;
    let mut records = Vec::new();
    for row in rows(delimiter).skip(index + 1) {
        let (start, line) = place(&row);
        let Some(raw) = well_quoted.find(&text[start..]) else {
            return Err(Error::line(
                path,
                line,
                r#"a quoted cell is not closed, or goes on after its quote. Inside one, write a quote as """#,
            ));
        };
        if row.iter().all(|cell| cell.trim().is_empty()) || row == header {
            continue;
        }
        if row.iter().skip(header.len()).any(|cell| !cell.trim().is_empty()) {
            let problem = format!(
                "it has more cells than the header. Quote text that holds `{}`",
                delimiter as char
            );
            return Err(Error::line(path, line, problem));
        }
        // Space around a cell is part of it only inside quotes.
        let value = |cell: &str| {
            Value::from(if raw.as_str().contains(&format!("\"{}\"", cell.replace('"', "\"\""))) {
                cell
            } else {
                cell.trim()
            })
        };
        let named = header
            .iter()
            .zip(row.iter().chain(std::iter::repeat("")))
            .filter(|(name, _)| !name.trim().is_empty());
        let record = Record::new(path, line, named.map(|(name, cell)| (name.into(), value(cell))))?;
        records.push(Record { may_have_decimal_commas: delimiter == b';', ..record });
    }
    Ok(records)
}
