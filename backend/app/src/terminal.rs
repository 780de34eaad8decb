//! Standard output: JSON, tables, and text that cannot act as a terminal command.

use std::io::{self, Write};

use console::{Alignment, measure_text_width, pad_str};
use serde::Serialize;

pub fn print(text: &str) -> io::Result<()> {
    let mut out = io::stdout().lock();
    out.write_all(text.as_bytes()).and(out.flush())
}

pub fn line(text: impl AsRef<str>) -> io::Result<()> {
    print(&format!("{}\n", text.as_ref()))
}

pub fn json(value: &impl Serialize) -> io::Result<()> {
    line(serde_json::to_string(value)?)
}

/// Spells out control characters other than newlines and tabs.
pub fn harmless(text: &str) -> String {
    let is_command = |c: char| c.is_control() && !matches!(c, '\n' | '\t');
    text.chars()
        .map(|c| if is_command(c) { c.escape_default().to_string() } else { c.into() })
        .collect()
}

/// The first row is the header.
pub fn table(rows: &[Vec<String>]) -> io::Result<()> {
    let width = |column: usize| {
        rows.iter().filter_map(|row| row.get(column)).map(|c| measure_text_width(c)).max()
    };
    let widths: Vec<_> = (0..).map_while(width).collect();
    for (index, row) in rows.iter().enumerate() {
        let cells = row
            .iter()
            .zip(&widths)
            .map(|(cell, &width)| pad_str(cell, width, Alignment::Left, None));
        let text = cells.collect::<Vec<_>>().join("  ");
        line(if index == 0 {
            console::style(text.trim_end()).bold().to_string()
        } else {
            text.trim_end().into()
        })?;
    }
    Ok(())
}

/// A row of a table, from anything that displays.
macro_rules! row {
    ($($cell:expr),* $(,)?) => { vec![$($cell.to_string()),*] };
}
pub(crate) use row;

/// A table under a title, unless it has no rows.
pub fn titled(
    title: &str,
    header: Vec<String>,
    rows: impl IntoIterator<Item = Vec<String>>,
) -> io::Result<()> {
    let safe = |row: Vec<String>| row.iter().map(|cell| harmless(cell)).collect();
    let rows: Vec<_> = [header].into_iter().chain(rows).map(safe).collect();
    if rows.len() > 1 {
        line(format!("\n{}", harmless(title)))?;
        table(&rows)?;
    }
    Ok(())
}
