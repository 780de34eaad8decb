//! Readers for the files that users bring.

pub mod arrays;
pub mod bank;
pub(crate) mod concept;
pub(crate) mod labels;
mod spelling;
pub mod study;
pub mod table;

use std::path::Path;

use crate::{Error, Result, error::At};

/// Refuses a source that is no file, with the built-in name that it resembles.
fn require_file<'a>(path: &Path, built_in: impl IntoIterator<Item = &'a str>) -> Result<()> {
    let hint =
        || spelling::suggestion(&path.file_name().unwrap_or_default().to_string_lossy(), built_in);
    path.metadata().map(drop).map_err(|error| Error::file(path, format!("{error}{}", hint())))
}

/// UTF-8, or what a byte-order mark says, with every kind of line end made `\n`.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes = std::fs::read(path).at(path)?;
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    if let Some(first) = text.find(|c| c == '\0' || malformed && c == char::REPLACEMENT_CHARACTER) {
        let line = 1 + text[..first].matches('\n').count();
        return Err(Error::line(path, line, "this is not UTF-8 text. Save the file as UTF-8"));
    }
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

fn parse_toml<T: serde::de::DeserializeOwned>(path: &Path, text: &str) -> Result<T> {
    toml::from_str(text).map_err(|error| {
        let line = text[..error.span().map_or(0, |span| span.start)].matches('\n').count();
        // serde words a misspelling as: unknown field `a`, expected one of `b`, `c`.
        let mut names = error.message().split('`').skip(1).step_by(2);
        let hint = match names.next().filter(|_| error.message().starts_with("unknown")) {
            Some(wrong) => spelling::suggestion(wrong, names),
            None if text.parse::<toml::Table>().is_ok() => String::new(),
            None => spelling::cause(text.lines().nth(line).unwrap_or_default()).into(),
        };
        Error::line(path, line + 1, format!("{}{hint}", error.message()))
    })
}
