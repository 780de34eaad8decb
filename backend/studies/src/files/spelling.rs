//! What a user probably meant to type.

/// A sentence that names the closest of some names, if one is close.
pub fn suggestion<'a>(wrong: &str, names: impl IntoIterator<Item = &'a str>) -> String {
    let wrong = wrong.to_lowercase();
    // Edit distance finds a slip in a short name, and Jaro-Winkler a long one that ends otherwise.
    let likeness = |name: &str| match strsim::damerau_levenshtein(&wrong, &name.to_lowercase()) {
        edits @ 0..=1 => 2.0 - edits as f64 / 2.0,
        _ => strsim::jaro_winkler(&wrong, name),
    };
    let closest =
        names.into_iter().map(|name| (likeness(name), name)).max_by(|a, b| a.0.total_cmp(&b.0));
    closest
        .filter(|(likeness, _)| *likeness > 0.8)
        .map(|(_, name)| format!(". Did you mean `{name}`?"))
        .unwrap_or_default()
}

/// A sentence on why a line of TOML or JSON does not parse, if it shows a usual cause.
pub fn cause(line: &str) -> &'static str {
    let has_decimal_comma = line
        .as_bytes()
        .windows(3)
        .any(|w| w[0].is_ascii_digit() && w[1] == b',' && w[2].is_ascii_digit());
    match () {
        () if line.contains(['“', '”', '‘', '’']) => {
            ". Its quotes are curly: type straight ones"
        }
        () if line.contains('\\') => ". A backslash starts an escape: write / in a path",
        () if line.contains(';') => ". Put commas between values, not semicolons",
        () if has_decimal_comma => ". Write a decimal point, not a comma",
        () => "",
    }
}
