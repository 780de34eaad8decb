//! The ways in which users name token positions and ranges.

use std::{fmt, ops::Range, str::FromStr};

use serde_with::{DeserializeFromStr, SerializeDisplay};

/// `A..B`: from A up to, but not including, B.
#[derive(Clone, Debug, PartialEq, SerializeDisplay, DeserializeFromStr)]
pub struct Interval(pub Range<usize>);

impl FromStr for Interval {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let ends = text.split_once("..");
        let range = ends.and_then(|(a, b)| Some(a.trim().parse().ok()?..b.trim().parse().ok()?));
        let range = range.filter(|range: &Range<usize>| !range.is_empty());
        range.map(Self).ok_or(format!("`{text}` is not a range A..B with A below B"))
    }
}

impl fmt::Display for Interval {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:?}", self.0)
    }
}

/// `all`, `prompt`, `reply`, `last-prompt`, `A..B` or `before:REGEX`.
#[derive(Clone, Debug, Default, PartialEq, SerializeDisplay, DeserializeFromStr)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[cfg_attr(feature = "schema", schemars(with = "String"))]
pub enum Positions {
    #[default]
    All,
    Prompt,
    Reply,
    LastPrompt,
    Within(Interval),
    /// The token just before each match of a regular expression.
    Before(String),
}

impl FromStr for Positions {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Ok(match (text, text.strip_prefix("before:")) {
            (_, Some(pattern)) => Self::Before(pattern.into()),
            ("all", _) => Self::All,
            ("prompt", _) => Self::Prompt,
            ("reply", _) => Self::Reply,
            ("last-prompt", _) => Self::LastPrompt,
            _ if text.contains("..") => Self::Within(text.parse()?),
            _ => Err(format!(
                "`{text}` is not one of all, prompt, reply, last-prompt, A..B or before:REGEX"
            ))?,
        })
    }
}

impl fmt::Display for Positions {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::All => f.write_str("all"),
            Self::Prompt => f.write_str("prompt"),
            Self::Reply => f.write_str("reply"),
            Self::LastPrompt => f.write_str("last-prompt"),
            Self::Within(interval) => interval.fmt(f),
            Self::Before(pattern) => write!(f, "before:{pattern}"),
        }
    }
}
