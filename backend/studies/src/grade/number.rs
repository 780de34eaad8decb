//! Numbers as people and models write them.

use std::{ops::Range, sync::LazyLock};

use regex::{Captures, Regex};

use super::pattern;

const WORDS: &str = "zero one two three four five six seven eight nine ten eleven twelve thirteen \
                     fourteen fifteen sixteen seventeen eighteen nineteen twenty thirty forty fifty \
                     sixty seventy eighty ninety";

/// Rewrites that leave plain numbers, in order.
static PLAIN: LazyLock<Vec<(Regex, &str)>> = LazyLock::new(|| {
    let rewrites = [
        (r"<<[^<>\n]*>>|\\!|\*\*|__|`|\\(?:left|right|displaystyle)\b", ""),
        (r"\\(?:text|math)(?:bf|rm|it)?\s*\{([^{}]*)\}|\\mbox\{([^{}]*)\}", "$1$2"),
        (r"\{,\}", ","),
        (r"(\d)(?:\\,|[\u{a0}\u{2009}\u{202f}]|,\\ )(\d{3})", "$1,$2"),
        // Again, as a digit cannot end one match and start the next.
        (r"(\d)(?:\\,|[\u{a0}\u{2009}\u{202f}])(\d{3})", "$1,$2"),
        (r"(\d)\s*(\\[dt]?frac)", "$1 $2"),
        (r"\\[dt]?frac\s*\{\s*([^{}]*?)\s*\}\s*\{\s*([^{}]*?)\s*\}", "$1/$2"),
        (r"\\[dt]?frac\s*(\d)(\d)", "$1/$2"),
        (r"[−–—]|(?i:\bnegative +)", "-"),
        (r"(\d) ?½", "$1.5"),
        ("½", "0.5"),
        (r"\b(Mrs?|Ms|Dr|St|approx)\.", "$1"),
        (r"\\?[$€£¥₹]|\\[()\[\]]", ""),
        (r"\\[,;: %]|~", " "),
        // The exponent of a unit.
        (r"(\p{L})\s*\^\s*(?:\{-?\d\}|-?\d)", "$1"),
    ];
    rewrites.map(|(from, to)| (pattern(from), to)).into()
});

/// A minus is a sign only if nothing that it could subtract from touches it.
static NUMBER: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r"(?xi) (?: (?:^|[^\w)]) (?<minus>-) )?
        (?: (?<whole>[0-9]+) \x20 (?<part>[0-9]+) / (?<parts>[0-9]+)
          | (?<value> (?: [1-9][0-9]{0,2}(?:,[0-9]{3})+\b | [0-9]+ ) (?:\.[0-9]+)? | \B\.[0-9]+ )
            (?: (?: e | \s*(?:\\times|\\cdot|[×x*])\s*10\^\{? ) (?<exponent>[-+]?[0-9]+) \}?
              | \^\{? (?<power>-?[0-9]+) \}?
              | \x20?/\x20? (?<over>[0-9]+(?:\.[0-9]+)?) )? )
        (?: \s (?<scale>thousand|million|billion) \b )?",
    )
});

/// A bank's answer: a number, alone or after `####` as in GSM8K.
pub fn gold(text: &str) -> Result<f64, String> {
    let text = text.rsplit("####").next().unwrap_or_default().trim();
    let plain = plain(text);
    let whole = NUMBER.captures(plain.trim_end_matches(['%', ' ', '.'])).filter(|number| {
        number.get_match().as_str().trim() == plain.trim_end_matches(['%', ' ', '.']).trim()
    });
    whole
        .as_ref()
        .and_then(value)
        .ok_or(format!("the answer `{text}` is not a number such as 1,250.5 or 3/4"))
}

fn value(number: &Captures) -> Option<f64> {
    let field = |name: &str| number.name(name)?.as_str().replace(',', "").parse::<f64>().ok();
    let size = match field("value") {
        Some(value) => {
            value.powf(field("power").unwrap_or(1.0)) * 10f64.powf(field("exponent").unwrap_or(0.0))
                / field("over").unwrap_or(1.0)
        }
        None => field("whole")? + field("part")? / field("parts")?,
    };
    let scale = match number.name("scale").map(|word| word.as_str().to_lowercase()).as_deref() {
        Some("thousand") => 1e3,
        Some("million") => 1e6,
        Some(_) => 1e9,
        None => 1.0,
    };
    Some(if number.name("minus").is_some() { -size * scale } else { size * scale })
        .filter(|x| x.is_finite())
}

/// Without the markup and symbols that stand in and around numbers.
pub fn plain(text: &str) -> String {
    PLAIN
        .iter()
        .fold(text.replace("\r\n", "\n"), |text, (from, to)| from.replace_all(&text, *to).into())
}

/// Each number in a plain text, with where it stands.
pub fn all(text: &str) -> impl Iterator<Item = (f64, Range<usize>)> {
    NUMBER.captures_iter(text).filter_map(|number| {
        let start = number.name("minus").map_or(number.get_match().start(), |minus| minus.start());
        Some((value(&number)?, start..number.get_match().end()))
    })
}

/// The number that a plain text starts with, in digits or in words, and what follows it.
pub fn leading(text: &str) -> Option<(f64, &str)> {
    if let Some((value, place)) = all(text).next().filter(|(_, place)| place.start == 0) {
        return Some((value, &text[place.end..]));
    }
    let (first, rest) = word(text)?;
    let units = rest
        .strip_prefix([' ', '-'])
        .and_then(word)
        .filter(|(units, _)| first >= 20.0 && *units < 10.0);
    let (value, rest) = units.map_or((first, rest), |(units, rest)| (first + units, rest));
    let goes_on = ["hundred", "thousand", "million", "half", "third", "of "]
        .iter()
        .any(|more| rest.trim_start_matches([' ', '-']).starts_with(more));
    (!goes_on && !NUMBER.is_match(rest)).then_some((value, rest))
}

fn word(text: &str) -> Option<(f64, &str)> {
    let (word, rest) = text.split_at(text.find(|c: char| !c.is_alphabetic()).unwrap_or(text.len()));
    let place = WORDS.split_whitespace().position(|each| each.eq_ignore_ascii_case(word))?;
    Some((if place <= 20 { place } else { 10 * (place - 18) } as f64, rest))
}
