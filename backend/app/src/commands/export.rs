use std::{fs, path::PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use serde_json::json;
use shared::{site::Site, tiers::size_text};
use studies::{export::export, folder::RunFolder};

use crate::{server::site::SITE, terminal};

#[derive(Args)]
pub struct Export {
    run: PathBuf,
    /// A new folder for the site
    #[arg(long, value_name = "SITE")]
    out: PathBuf,
    /// The most that the whole site may take, such as 50MB or 1GB. A bare number is in MB
    #[arg(long, value_name = "SIZE", default_value = "200MB", value_parser = bytes)]
    max_size: u64,
    /// Carry only these sites' activations, and so more tokens of each
    #[arg(long, value_delimiter = ',')]
    sites: Vec<Site>,
    /// Also publish these columns of the questions, for the probe lab
    #[arg(long, value_delimiter = ',', value_parser = |name: &str| anyhow::Ok(name.trim().to_lowercase()))]
    labels: Vec<String>,
}

fn bytes(text: &str) -> Result<u64, &'static str> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = [("kb", 1e3), ("mb", 1e6), ("", 1e6), ("gb", 1e9)]
        .into_iter()
        .find(|(name, _)| name.eq_ignore_ascii_case(unit));
    number
        .trim()
        .parse::<f64>()
        .ok()
        .zip(unit)
        .map(|(number, (_, unit))| (number * unit) as u64)
        .ok_or("expected a size such as 200MB")
}

impl Export {
    pub fn run(self, json: bool) -> Result<()> {
        let (run, out) = (RunFolder::open(&self.run)?, self.out.display());
        let viewer: u64 = SITE.files().map(|file| file.contents().len() as u64 + 64).sum();
        ensure!(
            self.max_size > viewer,
            "the viewer alone takes {}. Raise --max-size",
            size_text(viewer)
        );
        let copy = studies::folder::build_whole(&self.out, |site| {
            let copy =
                export(&run, &site.join("run"), self.max_size - viewer, &self.sites, &self.labels)?;
            SITE.extract(site).with_context(|| out.to_string())?;
            let page = fs::read_to_string(site.join("index.html"))?;
            fs::write(
                site.join("index.html"),
                page.replace("</head>", r#"<meta name="looplens-run" content="run"></head>"#),
            )?;
            // GitHub Pages would otherwise treat the folder as a Jekyll site.
            fs::write(site.join(".nojekyll"), "")?;
            anyhow::Ok(copy.manifest)
        })?;

        let size = viewer + copy.files.iter().map(|file| file.bytes).sum::<u64>();
        eprintln!(
            "Once this is hosted, all of its prompts, gold answers and replies will be public"
        );
        if json {
            return Ok(terminal::json(
                &json!({"site": self.out, "bytes": size, "sample": copy.sample}),
            )?);
        }
        let sample = copy.sample.map(|sample| {
            format!(", with activations for {} of {} tokens", sample.tokens, sample.of)
        });
        Ok(terminal::line(format!(
            "The site is in {out}: {}{}",
            size_text(size),
            sample.unwrap_or_default()
        ))?)
    }
}
